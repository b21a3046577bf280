// An OpenCode plugin that does for its host what OpenCode's HTTP interface cannot. It decides
// nothing itself: it asks the host, on stdout, and waits for the answer on stdin.
//
// - It holds each tool call until the host lets it go. OpenCode's own "ask" rules cannot do that:
//   subagents do not inherit them, and in the configuration they would replace "deny" rules.
// - It gives each command the shell that confines its conversation, and marks it, so that the host
//   can kill what one conversation leaves behind on a shared server.
// - It holds each request to the model, a subagent's too, and adds the host's instructions to it.
// - It reports what OpenCode's events leave out of the model's replies: the status of an error, the
//   signs of life in a stream, and the tokens of a response whose tools have yet to end.
// - It keeps a project that is not trusted from being loaded, and applies its deny rules.
// - Before the host loads a further directory, it may ask for npm's install there to be skipped.
//   launch.py says why.

import { homedir } from "node:os";
import path from "node:path";

// An OpenCode that one of the server's helpers starts inherits the plugin, but has no host.
const settings = JSON.parse(process.env.ORCA_TRIO_PLUGIN ?? "null");
delete process.env.ORCA_TRIO_PLUGIN;

const BEFORE_CALL = "tool.execute.before";
const BUILT_IN_AGENTS = ["build", "plan", "general", "explore"];
const SESSION_HEADER = "x-opencode-session-id";
const HAS_USAGE = /"usage(Metadata)?":\s*\{/;
const LONGEST_ERROR = 4000;
const QUIET_MS = 500; // between two reports that a stream is alive

const callers = new Map(); // from a subagent's session to the mark of the one that called it
const directories = new Set([settings?.decoy]);
const hookedFirst = new Set(); // the directories in which our hook comes before all others
const responses = new Map(); // from a busy session to its newest message, and that one's prices
const realArguments = new WeakMap();
const waiting = new Map();
let lastId = 0;
let skipping = null; // the directory whose install is being skipped, and the variables to put back

// Talking to the host

function send(type, properties) {
  // The first newline ends whatever else was being printed.
  process.stdout.write(`\n${JSON.stringify({ type, properties })}\n`);
}

async function ask(type, properties) {
  const id = ++lastId;
  const answer = await new Promise((resolve) => {
    waiting.set(id, resolve);
    send(type, { id, ...properties });
  });
  if (answer.refusal) throw new Error(answer.refusal);
  return answer;
}

function askAbout(sessionID, type, properties = {}) {
  return ask(type, { sessionID, callers: markOf(sessionID).split(" ").slice(1), ...properties });
}

function receive(message) {
  if (message.skipInstallIn !== undefined) {
    stopSkipping();
    if (message.skipInstallIn !== null) skipInstall(message.skipInstallIn);
  } else {
    waiting.get(message.id)?.(message);
    waiting.delete(message.id);
  }
}

function listen() {
  let partial = "";
  process.stdin.setEncoding("utf8").on("data", (text) => {
    const lines = (partial + text).split("\n");
    partial = lines.pop();
    for (const line of lines) receive(JSON.parse(line));
  });
}

// Skipping npm's install

function setEnv(variables) {
  for (const [name, value] of Object.entries(variables)) {
    if (value === null) delete process.env[name];
    else process.env[name] = value;
  }
}

function skipInstall(directory) {
  const names = Object.keys(settings.skippingEnv);
  const before = Object.fromEntries(names.map((name) => [name, process.env[name] ?? null]));
  skipping = { directory, before };
  setEnv(settings.skippingEnv);
  send("orca.skipping", { directory });
}

function stopSkipping() {
  setEnv(skipping?.before ?? {});
  skipping = null;
}

// Subagents

// A session's own id, and then the ids of the sessions that it works for.
function markOf(sessionID) {
  return callers.has(sessionID) ? `${sessionID} ${callers.get(sessionID)}` : sessionID;
}

// The parent is not enough: a fork can wake the subagents of the session that it copied.
function noteSubagent(event) {
  const { part, info } = event.properties ?? {};
  if (event.type === "session.created" && info?.parentID && !callers.has(info.id)) {
    callers.set(info.id, markOf(info.parentID));
  }
  const subagent = part?.tool === "task" && part.state?.metadata?.sessionId;
  if (subagent && part.state.status === "running") callers.set(subagent, markOf(part.sessionID));
}

// OpenCode attaches each file that a subagent's prompt mentions as `@path`, past every check.
// The mention stays, so the subagent can read the file with a tool. Our images have no file name.
async function dropMentionedFiles(_, { parts }) {
  if (!parts.some((part) => part.type === "file" && part.filename)) return;
  parts.splice(0, parts.length, ...parts.filter((part) => part.type !== "file" && !part.synthetic));
}

// Calls and commands

// Frozen arguments are the ones that run, whatever another plugin tries during or after the wait.
function freeze(value) {
  if (typeof value === "object" && value !== null) Object.values(Object.freeze(value)).map(freeze);
  return value;
}

// If an earlier plugin puts another object in `output.args`, OpenCode still runs the first. Only a
// hook that comes before all others can see that one.
async function noteArguments(_, output) {
  realArguments.set(output, output.args);
}

async function hold({ tool, sessionID, callID }, output) {
  const input = freeze(realArguments.get(output) ?? output.args);
  await askAbout(sessionID, "orca.held", { callID, tool, input });
}

// A command with no session is given no shell, so it does not run.
async function prepareShell(sessionID, env, usersShell) {
  env[settings.shellVariable] = undefined;
  if (!sessionID) return;
  const { shell, unset } = await askAbout(sessionID, "orca.shell");
  for (const [name, value] of Object.entries(settings.commandEnv)) env[name] = value ?? undefined;
  for (const name of unset) env[name] = undefined;
  env[settings.markVariable] = markOf(sessionID);
  env[settings.shellVariable] = shell ?? usersShell;
}

// Requests to the model

function noteResponse({ type, properties }) {
  const { info, sessionID } = properties ?? {};
  if (type === "session.idle") responses.delete(sessionID);
  const isOpen = type === "message.updated" && info?.role === "assistant" && !info.time?.completed;
  if (isOpen && responses.get(sessionID)?.messageID !== info.id) {
    responses.set(sessionID, { messageID: info.id });
  }
}

async function holdRequest({ sessionID, model }, { system }) {
  if (!sessionID) return;
  const response = Object.assign(responses.get(sessionID) ?? {}, { rates: model?.cost });
  const { text } = await askAbout(sessionID, "orca.request", response);
  // Some providers take only one system message.
  if (text) system[0] = [system[0], text].filter(Boolean).join("\n\n");
}

// No hook sees a provider's reply, but every provider gets it through `fetch`.
function watchReplies() {
  const fetch = globalThis.fetch;
  globalThis.fetch = Object.assign(async (resource, options) => {
    const sessionID = new Headers(options?.headers ?? resource?.headers).get(SESSION_HEADER);
    const response = responses.get(sessionID);
    const reply = await fetch(resource, options);
    if (!response || !reply.body) return reply;
    const report = (type, facts) => askAbout(sessionID, type, { ...response, ...facts });
    if (reply.ok) return new Response(reply.body.pipeThrough(watchStream(report)), reply);
    // The host must have this before OpenCode announces a retry.
    await report("orca.rejected", await describeRejection(reply.clone()));
    return reply;
  }, fetch);
}

async function describeRejection(reply) {
  const waits = [...reply.headers].filter(([name]) => name.startsWith("retry-after"));
  const responseBody = (await reply.text().catch(() => "")).slice(0, LONGEST_ERROR);
  return { statusCode: reply.status, responseHeaders: Object.fromEntries(waits), responseBody };
}

function watchStream(report) {
  const decoder = new TextDecoder();
  const usage = {};
  let partial = "";
  let reportedAt = performance.now();
  return new TransformStream({
    transform(chunk, controller) {
      controller.enqueue(chunk);
      const lines = decoder.decode(chunk, { stream: true }).split("\n");
      lines[0] = partial + lines[0];
      partial = lines.pop();
      for (const line of lines) if (HAS_USAGE.test(line)) Object.assign(usage, usageIn(line));
      if (performance.now() - reportedAt < QUIET_MS) return;
      reportedAt = performance.now();
      report("orca.streaming");
    },
    flush: () => void report("orca.billed", { usage }),
  });
}

// The counts in one line of a stream. Anthropic's come in two parts, where null means "as before".
function usageIn(line) {
  try {
    const data = JSON.parse(line.replace(/^data:/, ""));
    const { usage, usageMetadata } = data.message ?? data.response ?? data;
    const counts = Object.entries(usage ?? usageMetadata);
    return Object.fromEntries(counts.filter(([, value]) => value !== null));
  } catch {
    return {};
  }
}

// Configuration

// OpenCode has a second loader of configuration, which ignores OPENCODE_DISABLE_PROJECT_CONFIG and
// imports a project's plugins (https://github.com/anomalyco/opencode/issues/49836). It passes over
// a project only if `path.resolve(directory) === path.resolve(configFolder)`, so that is made true:
// straight after one of our directories, the configuration folder resolves to that directory.
function hideProjectsFromSecondLoader() {
  const { OPENCODE_CONFIG_DIR, XDG_CONFIG_HOME } = process.env;
  const configHome = XDG_CONFIG_HOME || path.join(homedir(), ".config");
  const configFolder = OPENCODE_CONFIG_DIR ?? path.join(configHome, "opencode");
  const resolve = path.resolve;
  let previous;
  path.resolve = (...parts) => {
    const only = parts.length === 1 ? parts[0] : undefined;
    const directory = only === configFolder && directories.has(previous) && previous;
    previous = only;
    if (directory === settings.decoy) send("orca.decoy.passed", {}); // decoy.py says why
    return directory || resolve(...parts);
  };
}

// A plugin that is loaded after this one cannot change the setting back.
function fix(config, name, value) {
  Object.defineProperty(config, name, { enumerable: true, get: () => value, set() {} });
}

// The shell that OpenCode would have used, which commands that are not confined still get.
function shellOf(config) {
  const named = Bun.which(config.shell || process.env.SHELL || "bash");
  const isUsable = named && !["fish", "nu"].includes(path.basename(named));
  return isUsable ? named : (Bun.which("bash") ?? "/bin/sh");
}

// The last rule that matches wins, and an agent's own rules come after the general ones. OpenCode
// takes "bash *" to match "bash", so under that key a rule comes last and displaces no other.
function addDenyRule(config, { permission, pattern, agent }) {
  const agents = (config.agent ??= {});
  if (BUILT_IN_AGENTS.includes(agent)) agents[agent] ??= {};
  const bound = Object.keys(agents).filter((name) => agent === null || name === agent);
  for (const owner of [...(agent === null ? [config] : []), ...bound.map((name) => agents[name])]) {
    const key = `${permission} *`;
    const rules = { ...owner.permission?.[key], [pattern]: "deny" };
    owner.permission = { ...owner.permission, [key]: rules };
  }
}

async function configure(directory, config) {
  fix(config, "shell", settings.shell);
  // Snapshots run git in the project and copy its files, hidden ones too, outside the sandbox.
  fix(config, "snapshot", false);
  // These run programs that the project supplies or configures, outside the sandbox.
  const turnedOff = settings.trustsProjects ? [] : ["formatter", "lsp"].filter((key) => config[key]);
  for (const key of turnedOff) fix(config, key, false);
  const { denyRules } = await ask("orca.loaded", {
    directory,
    turnedOff,
    isFirst: hookedFirst.has(directory),
    plugins: config.plugin?.length,
    mcpServers: Object.keys(config.mcp ?? {}),
    instructions: config.instructions,
  });
  for (const rule of denyRules) addDenyRule(config, rule);
}

const hasHost = settings !== null && process.argv.includes("serve"); // else stdin is not the host's

if (settings !== null) setEnv(settings.loadedEnv);
if (hasHost) {
  listen();
  watchReplies();
  if (!settings.trustsProjects) hideProjectsFromSecondLoader();
}

// OpenCode calls these exports in alphabetical order, each as `hooks.push(await plugin())`, and has
// no way to ask for the front of that list. So for the moment in which it looks up `push` for the
// second export, there is a `push` that puts its hooks in front. The host hears if that worked.
const push = Array.prototype.push;
const firstHooks = new WeakMap(); // from the hooks that belong in front to their directory
let loading = 0; // several directories can be at this point at once

function pushOrPutFirst(...items) {
  if (!firstHooks.has(items[0])) return push.apply(this, items);
  hookedFirst.add(firstHooks.get(items[0]));
  return this.unshift(...items);
}

export const orcaTrio1 = async () => {
  if (loading++ === 0) Array.prototype.push = pushOrPutFirst;
  return {};
};

export const orcaTrio2 = async ({ directory }) => {
  if (--loading === 0) Array.prototype.push = push;
  const hooks = { [BEFORE_CALL]: noteArguments };
  firstHooks.set(hooks, directory);
  return hooks;
};

export const orcaTrio3 = async ({ directory }) => {
  if (!hasHost) return {};
  if (skipping?.directory === directory) stopSkipping(); // plugins load after the install
  directories.add(directory);
  let usersShell;
  return {
    config: (config) => {
      usersShell = shellOf(config);
      return configure(directory, config);
    },
    event: ({ event }) => {
      noteSubagent(event);
      noteResponse(event);
    },
    "chat.message": dropMentionedFiles,
    "experimental.chat.system.transform": holdRequest,
    "shell.env": ({ sessionID }, { env }) => prepareShell(sessionID, env, usersShell),
    [BEFORE_CALL]: hold,
  };
};
