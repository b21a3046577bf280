// What orca_trio needs and Pi's RPC mode lacks: approvals, host tools, and resuming by id.
//
// The host calls in with `/orca-trio {json}`, and hears back through a status line. We call out
// through an input dialog. So all of it travels over Pi's own stdin and stdout.
//
// This is plain JavaScript that imports only Node's modules, so Pi need not compile it at launch.

import { readdirSync } from "node:fs";
import { dirname, join } from "node:path";

const CHANNEL = "orca-trio";

// Pi makes the extension anew for each session; this outlasts them. A resumed session comes back
// with the tools of its last turn, which may have been a read-only one.
let usualTools;

export default function (pi) {
  // Until the host has spoken, nothing may run.
  let settings = { tools: [], harmless: [], readOnly: true };

  const actions = {
    resume,
    configure(next, ctx) {
      offerTools(pi, settings, next);
      settings = next;
      report(ctx, describeSession(pi, ctx));
    },
    // Unlike the `prompt` command, this expands no command, skill or template.
    say({ content }, ctx) {
      pi.sendUserMessage(content);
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
  pi.on("before_agent_start", (event) => instruct(event.systemPromptOptions, settings));
  pi.on("tool_call", (call, ctx) => guard(call, settings, ctx));
}

function report(ctx, facts) {
  ctx.ui.setStatus(CHANNEL, JSON.stringify(facts));
}

async function askHost(ctx, request, signal) {
  const answer = await ctx.ui.input(CHANNEL, JSON.stringify(request), { signal });
  return answer ? JSON.parse(answer) : { ok: false, text: "the request was not answered" };
}

function describeSession(pi, ctx) {
  return {
    sessionId: ctx.sessionManager.getSessionId(),
    cwd: ctx.cwd,
    model: ctx.model?.id,
    inputs: ctx.model?.input,
    effort: pi.getThinkingLevel(),
    tools: pi.getActiveTools(),
  };
}

function instruct(prompt, { instructions }) {
  if (!instructions) return;
  const append = (text) => (text ? `${text}\n\n${instructions}` : instructions);
  prompt.appendSystemPrompt = append(prompt.appendSystemPrompt);
  // Another extension has replaced the whole prompt, so the part above would go unused.
  if (prompt.forceSystemPrompt) prompt.forceSystemPrompt = append(prompt.forceSystemPrompt);
}

// Hiding a tool is not enough: an MCP server or another extension can add one at any time.
async function guard({ toolName: name, input }, settings, ctx) {
  if (settings.harmless.includes(name)) return undefined;
  if (settings.readOnly) return { block: true, reason: "this run is read-only" };
  if (!settings.approvals) return undefined;
  const { ok, text } = await askHost(ctx, { action: "approve", name, input }, ctx.signal);
  return ok === true ? undefined : { block: true, reason: text };
}

function offerTools(pi, previous, next) {
  for (const tool of next.tools) pi.registerTool(hostTool(tool));
  const retired = previous.tools.map((tool) => tool.name);
  const others = [...usualTools, ...pi.getActiveTools()].filter((name) => !retired.includes(name));
  const wanted = next.readOnly ? next.harmless : [...others, ...next.tools.map((t) => t.name)];
  pi.setActiveTools([...new Set(wanted)]);
}

function hostTool({ name, description, parameters, final }) {
  const says = (text) => ({ content: [{ type: "text", text }], details: {} });
  async function execute(_id, input, signal, _onUpdate, ctx) {
    if (final) return { ...says("Received."), terminate: true };
    const { ok, text } = await askHost(ctx, { action: "call", name, input }, signal);
    if (!ok) throw new Error(text);
    return says(text);
  }
  return { name, label: name, description, parameters, execute };
}

async function resume({ id, fork }, ctx) {
  const { cwd, sessionManager } = ctx;
  const folder = sessionManager.getSessionDir();
  const original = findSession(id, folder);
  if (!original) return report(ctx, { missing: true });
  // Importing the class by name would make Pi compile this file.
  const copy = fork && sessionManager.constructor.forkFrom(original, cwd, folder);
  await ctx.switchSession(copy ? copy.getSessionFile() : original, {
    cwdOverride: cwd,
    withSession: async (next) => report(next, {}),
  });
}

// Pi's own look-up takes prefixes and paths, and starts afresh when a path is missing.
function findSession(id, folder) {
  const within = (place) => {
    const file = entries(place).find((name) => name.endsWith(`Z_${id}.jsonl`));
    return file && join(place, file);
  };
  if (!folder) return undefined; // sessions are turned off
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
