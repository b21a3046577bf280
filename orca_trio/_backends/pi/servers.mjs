// The caller's MCP servers, on a second copy of Pi's own MCP extension that knows only those.
//
// `pi.registerMcpServer` would not do: a server of the same name in the user's mcp.json beats a
// registered one, nothing tells whether it has connected, and `--no-mcp` turns it off.

import { devNull } from "node:os";

const CALL_SECONDS = 2_000_000; // about the longest that Node can wait; the run's timeouts apply

export class CallersServers {
  #handlers = {};
  #owners = new Map(); // each tool's server; the tools that read resources serve them all
  #names = [];
  #statusCommand;

  // Resolves to `[name, reason]` for the first server that is not connected in time, if any.
  async start(pi, createMcpExtension, ctx, { servers, seconds }) {
    this.#names = Object.keys(servers);
    const entries = this.#names.map((name) => ({ name, config: literally(servers[name]) }));
    const loadConfig = () => ({ servers: entries, errors: [] });
    createMcpExtension({ loadConfig, logPath: devNull })(this.#standInFor(pi));
    const quiet = { cwd: ctx.cwd, ui: { notify() {} } };
    this.#handlers.session_start({}, quiet);
    const failure = await this.#firstFailure(seconds);
    if (failure) await this.stop();
    // This turns on code mode, if a tool has parameters that a provider would refuse.
    else await this.#handlers.before_agent_start({ systemPromptOptions: { sections: {} } }, quiet);
    return failure;
  }

  async stop() {
    await this.#handlers.session_shutdown?.();
  }

  get tools() {
    return [...this.#owners.keys()];
  }

  // The caller's server that a call goes to, if it goes to one.
  serverOf(tool, input) {
    if (!this.#owners.has(tool)) return undefined;
    return this.#owners.get(tool) ?? this.#names.find((n) => n === input?.server) ?? this.#names[0];
  }

  // Whether a tool is one of another server that has the name of one of the caller's.
  displaces(tool) {
    const prefixes = this.#names.map((name) => `mcp__${name.replaceAll("-", "_")}__`);
    return !this.#owners.has(tool) && prefixes.some((prefix) => tool.startsWith(prefix));
  }

  // The copy gets its events from us. Its tools count as our extension's, and so beat namesakes.
  #standInFor(pi) {
    return {
      ...pi,
      on: (event, handler) => (this.#handlers[event] = handler),
      getMcpServers: () => [],
      registerToolRenderer() {},
      registerCommand: (_, { handler }) => (this.#statusCommand = handler),
      registerTool: (tool) => {
        this.#owners.set(tool.name, tool.namespace?.aliases?.[0]);
        pi.registerTool(tool);
      },
    };
  }

  // `/mcp` waits for every attempt to end. It then gives each server a line, and indents the cause.
  async #firstFailure(seconds) {
    let timer;
    const status = await new Promise((notify, reject) => {
      timer = setTimeout(notify, Math.min(seconds, CALL_SECONDS) * 1000);
      this.#statusCommand("", { ui: { notify } }).catch(reject);
    }).finally(() => clearTimeout(timer));
    if (status === undefined) {
      const heardFrom = new Set(this.#owners.values());
      return [this.#names.find((name) => !heardFrom.has(name)) ?? this.#names[0], null];
    }
    const lines = status.split(/\n(?! )/);
    for (const name of this.#names) {
      const state = lines.find((line) => line.startsWith(`${name}: `))?.slice(name.length + 2);
      if (state?.startsWith("connected")) continue;
      if (state?.startsWith("needs sign-in")) return [name, "it asks for authorization"];
      return [name, (state ?? status).replace(/^.*\n +/, "").replaceAll(/\n +/g, "\n")];
    }
    return undefined;
  }
}

// Pi would expand variables in these values, run one that starts with "!", and expand "~" in `args`.
function literally({ command, args, env, url, headers }) {
  const escaped = (values) =>
    Object.fromEntries(Object.entries(values).map(([k, v]) => [k, v.replace(/\$|^!/g, "$$$&")]));
  const common = { exposure: "direct", timeout: CALL_SECONDS };
  if (url) return { ...common, url, headers: escaped(headers) };
  // A "~" has no escape. Pi expands it through `map`, so this list maps to what it was given.
  const unexpanded = Object.assign([...args], { map: () => args });
  return { ...common, command, args: unexpanded, env: escaped(env) };
}
