// An OpenCode plugin that holds each tool call until the host, on stdin and stdout, lets it go.
// OpenCode's own "ask" rules cannot do that: subagents do not inherit them from their session,
// and in the configuration they would replace the user's "deny" rules.

// An OpenCode that the agent starts inherits the configuration, but has no host to ask.
const hosted = Boolean(process.env.ORCA_TRIO_APPROVALS);
delete process.env.ORCA_TRIO_APPROVALS;

const waiting = new Map();
let lastId = 0;

function send(type, properties) {
  // The first newline ends whatever else was being printed.
  process.stdout.write(`\n${JSON.stringify({ type, properties })}\n`);
}

function listen() {
  let partial = "";
  process.stdin.setEncoding("utf8").on("data", (text) => {
    const lines = (partial + text).split("\n");
    partial = lines.pop();
    for (const { id, refusal } of lines.map((line) => JSON.parse(line))) {
      waiting.get(id)?.(refusal);
      waiting.delete(id);
    }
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

// With it, a command could answer the requests that are meant for the handler.
async function hidePassword(_, { env }) {
  env.OPENCODE_SERVER_PASSWORD = "";
}

if (hosted) listen();

export const approvals = async ({ directory }) => {
  if (!hosted) return {};
  send("orca.guarding", { directory });
  return { "tool.execute.before": hold, "shell.env": hidePassword };
};
