// An OpenCode plugin that does for its host what OpenCode's HTTP interface cannot.
//
// It marks every command with the conversation that runs it, so that the host can kill what one
// conversation leaves behind on a shared server.
//
// If the host asks, it also holds each tool call until the host, on stdin and stdout, lets it go.
// OpenCode's own "ask" rules cannot do that: subagents do not inherit them from their session,
// and in the configuration they would replace the user's "deny" rules.
//
// Before the host loads a further directory, it may ask for npm's install there to be skipped.
// launch.py says why.

// An OpenCode that one of the server's helpers starts inherits the plugin, but has no host.
const settings = JSON.parse(process.env.ORCA_TRIO_PLUGIN ?? "null");
delete process.env.ORCA_TRIO_PLUGIN;

const callers = new Map(); // from a subagent's session to the mark of the one that called it
const waiting = new Map();
let lastId = 0;
let skipping = null; // the directory whose install is being skipped, and the variables to put back

function send(type, properties) {
  // The first newline ends whatever else was being printed.
  process.stdout.write(`\n${JSON.stringify({ type, properties })}\n`);
}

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

function receive({ skipInstallIn, id, refusal }) {
  if (skipInstallIn !== undefined) {
    stopSkipping();
    if (skipInstallIn !== null) skipInstall(skipInstallIn);
  } else {
    waiting.get(id)?.(refusal);
    waiting.delete(id);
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

async function hold({ tool, sessionID, callID }, { args }) {
  const id = ++lastId;
  const refusal = await new Promise((resolve) => {
    waiting.set(id, resolve);
    send("orca.held", { id, sessionID, callID, tool, input: args });
  });
  if (refusal !== null) throw new Error(refusal);
}

// A session's own id, and then the ids of the sessions that it works for.
function markOf(sessionID) {
  return callers.has(sessionID) ? `${sessionID} ${callers.get(sessionID)}` : sessionID;
}

// A session's parent would not do: a fork can wake the subagents of the session that it copied.
function noteSubagent({ event }) {
  const part = event.properties?.part;
  const subagent = part?.tool === "task" && part.state?.metadata?.sessionId;
  if (subagent && part.state.status === "running") callers.set(subagent, markOf(part.sessionID));
}

async function prepareShell({ sessionID }, { env }) {
  for (const [name, value] of Object.entries(settings.commandEnv)) env[name] = value ?? undefined;
  if (sessionID) env[settings.markVariable] = markOf(sessionID);
}

if (settings !== null) {
  setEnv(settings.loadedEnv);
  if (process.argv.includes("serve")) listen(); // stdin is the host's only in a server
}

export const orcaTrio = async ({ directory }) => {
  if (settings === null) return {};
  if (skipping?.directory === directory) stopSkipping(); // plugins load after the install
  return {
    config: async ({ plugin }) => send("orca.loaded", { directory, plugins: plugin?.length }),
    event: noteSubagent,
    "shell.env": prepareShell,
    ...(settings.approvals && { "tool.execute.before": hold }),
  };
};
