// What orca_trio needs and Pi's RPC mode lacks: a gate before each call, a confined shell, host
// tools and MCP servers, a cap on model requests, steering, and resuming by id.
//
// The host calls in with `/orca-trio {json}`, and hears back through a status line. We call out
// through an input dialog. So all of it travels over Pi's own stdin and stdout.
//
// This is plain JavaScript that Node can load as it is, so Pi need not compile it at launch.

import { copyFileSync, lstatSync, mkdirSync, readdirSync, realpathSync, statSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { pathToFileURL } from "node:url";

import { CallersServers } from "./servers.mjs";

const CHANNEL = "orca-trio";
const FACTS = "orca-trio-facts"; // the status line that goes to the turn's translator
const STEERING = "orca-trio-steering";
const LAST_CHECKS = Symbol.for("orca-trio.lastChecks");
const SHELLS = ["bash", "powershell"];
// Pi's own tools of these names only lead to other tools, whose calls come to the gate too.
const DISPATCHERS = ["codemode", "tool_search"];

// Pi's own module is imported by its path where that is known. Node cannot import it by name from
// here, and on that failure Pi compiles this file and supplies it, which takes a tenth of a second.
const { ExtensionRunner, createBashToolDefinition, createMcpExtension } =
  await importRunningPi().catch(() => import("@earendil-works/pi-coding-agent"));

// Node has read this by now, and commands should not fill the cache that the host chose for Pi.
if (process.env.NODE_COMPILE_CACHE?.endsWith("/orca-trio-cache")) {
  delete process.env.NODE_COMPILE_CACHE;
}

// Pi makes the extension anew for each session; this outlasts them. A resumed session comes back
// with the tools of its last turn, which may have been a read-only one.
let usualTools;

export default function (pi) {
  // Until the host has spoken, nothing may run.
  let settings = { tools: [], permitted: [] };
  let confinedShell;
  const unsent = [];
  const servers = new CallersServers();

  const actions = {
    resume,
    async connect(request, ctx) {
      report(ctx, { failure: await servers.start(pi, createMcpExtension, ctx, request) });
    },
    async disconnect(_, ctx) {
      await servers.stop();
      report(ctx, {});
    },
    configure(next, ctx) {
      const displaced = next.shell && !confinedShell ? providerOf(pi, "bash") : undefined;
      if (next.shell) confinedShell ??= replaceShell(pi, next.shell, ctx.cwd);
      offerTools(pi, settings, next, servers);
      settings = next;
      report(ctx, { ...describeSession(pi, ctx), displaced, mcpTools: servers.tools });
    },
    // Unlike the `prompt` command, this expands no command, skill or template.
    say({ content }, ctx) {
      pi.sendUserMessage(content);
      report(ctx, {});
    },
    steer(message, ctx) {
      unsent.push(message);
      report(ctx, {});
    },
    withdraw(_, ctx) {
      unsent.length = 0;
      report(ctx, {});
    },
  };

  pi.registerCommand(CHANNEL, {
    description: "Used by the program that runs this agent",
    async handler(text, ctx) {
      usualTools ??= pi.getActiveTools();
      const { action, ...request } = JSON.parse(text);
      await actions[action](request, ctx);
    },
  });
  pi.on("session_shutdown", () => servers.stop());
  pi.on("before_agent_start", async ({ systemPromptOptions: prompt }, ctx) => {
    instruct(prompt, settings);
    if (settings.gated) await dropHiddenFiles(prompt, ctx);
  });
  // Pi looks at its queue right after this. Its own `steer` command would expand templates, and by
  // default gives each request only one message.
  pi.on("turn_end", ({ message }, ctx) => {
    const goesOn = !ctx.signal?.aborted && !["error", "aborted"].includes(message.stopReason);
    if (goesOn && unsent.length > 0) steerWith(pi, unsent.splice(0));
  });
  // This comes just before each model request, and an aborted request is never sent.
  pi.on("context", async (_, ctx) => {
    if (!settings.capped) return;
    const { ok } = await askHost(ctx, { action: "request" }, ctx.signal);
    if (ok !== true) ctx.abort();
  });
  checkLast(pi, (call, tool, verdict, ctx) => {
    if (verdict?.block) return reportRefusal(ctx, call, verdict);
    if (settings.shell && SHELLS.includes(call.toolName) && tool !== confinedShell) {
      const reason = "this shell cannot be confined; sandbox=False would allow it";
      return reportRefusal(ctx, call, refusal(reason));
    }
    if (DISPATCHERS.includes(call.toolName) && !providerOf(pi, call.toolName)) return undefined;
    if (servers.displaces(call.toolName)) {
      return reportRefusal(ctx, call, refusal("a server in mcp_servers has this one's name"));
    }
    return guard(call, servers.serverOf(call.toolName, call.input), settings, ctx);
  });
}

// The model gets a custom message as the user's.
function steerWith(pi, messages) {
  const content = messages.map(({ text }) => text).join("\n\n");
  const details = { ids: messages.map(({ id }) => id) };
  pi.sendMessage({ customType: STEERING, content, details, display: true }, { deliverAs: "steer" });
}

async function importRunningPi() {
  const script = realpathSync(process.argv[1]);
  if (!script.includes("/pi-coding-agent/dist/")) throw new Error("Pi was not started by npm");
  return import(pathToFileURL(join(dirname(script), "index.js")).href);
}

// Pi runs our `tool_call` handler before those of the user's extensions, which may then change the
// call, and it has no way to ask for the last place. So the handler only leaves `check` with the
// call, and a wrapper around Pi's own loop runs it afterwards. Without the wrapper, nothing runs.
function checkLast(pi, check) {
  pi.on("tool_call", (call, ctx) => {
    if (!call[LAST_CHECKS]) return refusal("orca_trio cannot guard this version of Pi");
    call[LAST_CHECKS].push((tool, verdict) => check(call, tool, verdict, ctx));
    return undefined;
  });
  const runner = ExtensionRunner.prototype;
  if (runner[LAST_CHECKS]) return;
  runner[LAST_CHECKS] = true;
  const runHandlers = runner.emitToolCall;
  runner.emitToolCall = async function (call) {
    const { toolName, input } = call;
    const checks = (call[LAST_CHECKS] = []);
    let verdict = await runHandlers.call(this, call);
    // Pi runs these, also if a handler has put others in their place.
    Object.assign(call, { toolName, input });
    for (const check of checks) verdict = await check(this.getToolDefinition(toolName), verdict);
    return verdict;
  };
}

// The first extension to name a tool provides it, and that is this one. It is registered only now,
// because Pi refuses to start if two extensions name the same tool as they load.
function replaceShell(pi, shellPath, cwd) {
  const tool = createBashToolDefinition(cwd, {
    shellPath,
    commandPrefix: pi.getSettings().shellCommandPrefix,
  });
  pi.registerTool(tool);
  return tool;
}

// The file of the extension that a tool comes from, unless it is Pi's own.
function providerOf(pi, name) {
  const path = pi.getAllTools().find((tool) => tool.name === name)?.sourceInfo.path;
  return path?.startsWith("builtin:") ? undefined : path;
}

function report(ctx, facts) {
  ctx.ui.setStatus(CHANNEL, JSON.stringify(facts));
}

// The host knows of the calls that it has refused itself. This is for the others.
function reportRefusal(ctx, { toolName }, verdict) {
  ctx.ui.setStatus(FACTS, JSON.stringify({ refused: toolName, reason: verdict.reason }));
  return verdict;
}

async function askHost(ctx, request, signal) {
  const answer = await ctx.ui.input(CHANNEL, JSON.stringify(request), { signal });
  return answer ? JSON.parse(answer) : { ok: false, text: "the request was not answered" };
}

function describeSession(pi, ctx) {
  const isChoiceOfModel = (entry) => entry.type === "model_change";
  return {
    sessionId: ctx.sessionManager.getSessionId(),
    cwd: ctx.cwd,
    model: ctx.model?.id,
    earlierModel: ctx.sessionManager.getBranch().findLast(isChoiceOfModel)?.modelId,
    unpriced: Boolean(ctx.model) && !ctx.model.cost?.input && !ctx.model.cost?.output,
    inputs: ctx.model?.input,
    blocksImages: pi.getSettings().images?.blockImages,
    effort: pi.getThinkingLevel(),
    tools: pi.getActiveTools(),
    trusted: ctx.isProjectTrusted(),
  };
}

function instruct(prompt, { instructions }) {
  if (!instructions) return;
  const append = (text) => (text ? `${text}\n\n${instructions}` : instructions);
  prompt.appendSystemPrompt = append(prompt.appendSystemPrompt);
  // Another extension has replaced the whole prompt, so the part above would go unused.
  if (prompt.forceSystemPrompt) prompt.forceSystemPrompt = append(prompt.forceSystemPrompt);
}

// A repository's AGENTS.md may be a link to a credential file.
async function dropHiddenFiles(prompt, ctx) {
  const files = prompt.contextFiles;
  prompt.contextFiles = [];
  for (const file of files) {
    const isPlain = lstatSync(file.path, { throwIfNoEntry: false })?.isFile();
    const request = { action: "include", name: "read", input: { path: file.path } };
    if (isPlain || (await askHost(ctx, request)).ok === true) prompt.contextFiles.push(file);
  }
}

// Hiding a tool is not enough: an MCP server or another extension can add one at any time.
async function guard({ toolCallId: id, toolName: name, input }, server, settings, ctx) {
  if (settings.tools.some((tool) => tool.name === name)) return undefined;
  const isWithheld = !server && settings.permitted?.includes(name) === false;
  if (isWithheld) return refusal("this run is read-only");
  if (!settings.gated) return undefined;
  const request = { action: "approve", id, name, input, server };
  const { ok, text: reasonOrPath } = await askHost(ctx, request, ctx.signal);
  if (ok !== true) return refusal(reasonOrPath);
  if (reasonOrPath) input.path = reasonOrPath; // the very file that the host has judged
  return undefined;
}

function refusal(reason) {
  return { block: true, reason };
}

function offerTools(pi, previous, next, servers) {
  for (const tool of next.tools) pi.registerTool(hostTool(pi, tool));
  const retired = previous.tools.map((tool) => tool.name);
  const others = [...usualTools, ...pi.getActiveTools()].filter((name) => !retired.includes(name));
  const isPermitted = (name) => servers.serverOf(name) || (next.permitted?.includes(name) ?? true);
  const kept = others.filter((name) => isPermitted(name) && !servers.displaces(name));
  pi.setActiveTools([...new Set([...kept, ...next.added])]);
}

function hostTool(pi, { name, description, parameters, final }) {
  const says = (text, images = []) => ({
    content: [{ type: "text", text }, ...images],
    details: {},
  });
  async function execute(_id, input, signal, _onUpdate, ctx) {
    if (final) return { ...says("Received."), terminate: true };
    const blocked = pi.getSettings().images?.blockImages;
    const takesImages = !blocked && ctx.model?.input?.includes("image");
    const request = { action: "call", name, input, takesImages };
    const { ok, text, images } = await askHost(ctx, request, signal);
    if (!ok) throw new Error(text);
    return says(text, images);
  }
  return { name, label: name, description, parameters, execute };
}

async function resume({ id, fork, elsewhere }, ctx) {
  const { cwd, sessionManager } = ctx;
  const folder = sessionManager.getSessionDir();
  const original = folder && fetchSession(id, folder, elsewhere); // no folder: sessions are off
  if (!original) return report(ctx, { missing: true });
  const copy = fork && sessionManager.constructor.forkFrom(original, cwd, folder);
  await ctx.switchSession(copy ? copy.getSessionFile() : original, {
    cwdOverride: cwd,
    withSession: async (next) => report(next, {}),
  });
}

// A session from a folder that this run does not use is continued in a copy, so that an untrusted
// project's folder is never written to. Of several copies, the newest has the whole conversation.
function fetchSession(id, folder, elsewhere) {
  const own = findSession(id, folder);
  // A command can leave a link in the project's folder, and the copy would reveal a hidden file.
  const others = elsewhere.map((other) => findSession(id, other));
  const files = [own, ...others.filter((file) => file && lstatSync(file).isFile())].filter(Boolean);
  const [newest] = files.sort((a, b) => statSync(b).mtimeMs - statSync(a).mtimeMs);
  if (newest === own) return own;
  const copy = own ?? join(folder, basename(newest));
  mkdirSync(folder, { recursive: true });
  copyFileSync(newest, copy);
  return copy;
}

// Pi's own look-up takes prefixes and paths, and starts afresh when a path is missing.
function findSession(id, folder) {
  const within = (place) => {
    const file = entries(place).find((name) => name.endsWith(`Z_${id}.jsonl`));
    return file && join(place, file);
  };
  // By default each working directory has a folder, named `--its-path--`, beside the others.
  const root = dirname(folder);
  const projects = entries(root).filter((name) => /^--.*--$/.test(name));
  return within(folder) ?? projects.map((name) => within(join(root, name))).find(Boolean);
}

function entries(folder) {
  try {
    return readdirSync(folder);
  } catch {
    return [];
  }
}
