// What goes on between Pi and the model's provider, and Pi's RPC events leave out: the status of a
// response, the wait that it asks for, and whether a stream with nothing to show is still alive.
//
// The host reads these from a status line. Like `extension.mjs`, Node loads this as it is.

import { subscribe, unsubscribe } from "node:diagnostics_channel";

const STATUS_LINE = "orca-trio-facts";
const MILLISECONDS_BETWEEN_SIGNS_OF_LIFE = 250;

export default function (pi) {
  let ui;
  let lastSignOfLife = -Infinity;
  const tell = (facts) => ui?.setStatus(STATUS_LINE, JSON.stringify(facts));

  function showLife() {
    if (performance.now() - lastSignOfLife < MILLISECONDS_BETWEEN_SIGNS_OF_LIFE) return;
    lastSignOfLife = performance.now();
    tell({ alive: true });
  }

  let stopWatching;
  pi.on("session_start", (_, ctx) => {
    ui = ctx.ui;
    stopWatching ??= watchStreams(showLife);
  });
  pi.on("session_shutdown", () => {
    stopWatching?.();
    ui = stopWatching = undefined;
  });
  pi.on("provider_stream_event", showLife); // also for providers that are not reached by HTTP
  pi.on("after_provider_response", ({ status, headers }) => {
    tell(status < 400 ? { status } : { status, retryAfter: secondsToWait(status, headers) });
  });
  // Pi pays to keep the provider's cache warm. Between turns, no run would account for that.
  pi.on("cache_warming_decision", (_, ctx) => (ctx.isIdle() ? { action: "stop" } : undefined));
  pi.on("message_end", ({ message }) => {
    if (message.role === "assistant") separateCallIds(message.content);
  });
}

// A model that reasons in secret sends only pings, which Pi drops as it parses the stream. Its HTTP
// client announces each chunk on a diagnostics channel. An MCP server's standing stream has pings
// too, but that one answers a GET.
function watchStreams(onChunk) {
  const streams = new WeakSet();
  const listeners = Object.entries({
    "undici:request:headers"({ request, response }) {
      const isStream = String(response?.headers).includes("text/event-stream");
      if (isStream && request?.method === "POST") streams.add(request);
    },
    "undici:request:bodyChunkReceived"({ request }) {
      if (streams.has(request)) onChunk();
    },
  });
  for (const [channel, listener] of listeners) subscribe(channel, listener);
  return () => listeners.forEach(([channel, listener]) => unsubscribe(channel, listener));
}

function secondsToWait(status, headers) {
  const fromNow = (milliseconds) => Math.ceil((milliseconds - Date.now()) / 1000);
  const plan = (fact) => headers[`anthropic-ratelimit-unified-${fact}`];
  const waits = [
    status === 429 && plan("status") === "rejected" ? fromNow(plan("reset") * 1000) : NaN,
    Number.parseFloat(headers["retry-after-ms"]) / 1000,
    Number(headers["retry-after"] || NaN),
    fromNow(Date.parse(headers["retry-after"])),
  ];
  const wait = waits.find(Number.isFinite);
  return wait === undefined ? undefined : Math.max(0, wait);
}

// Pi runs the calls of one response at once, so only their ids tell their results apart, and some
// providers give them all the same one.
function separateCallIds(content) {
  const taken = new Set();
  for (const call of content.filter((block) => block.type === "toolCall")) {
    const given = call.id;
    for (let n = 2; taken.has(call.id); n++) call.id = `${n}_${given}`;
    taken.add(call.id);
  }
}
