"""A strict stand-in for `opencode serve`: a shell script as its process, and the test's HTTP."""

import base64
import itertools
import json
import math
import re
import shlex
from urllib.parse import parse_qs

import trio

from orca_trio import opencode
from tests.backends.opencode.wire import Response, event, prompted

SCRIPT = """
[ "$*" = "serve --hostname 127.0.0.1 --port 0" ] || exit 2
echo $$ >> pids; printf %s "$OPENCODE_SERVER_PASSWORD" > password
printf %s "$OPENCODE_CONFIG_CONTENT" > config
printf %s "$npm_config_registry" > registry
{before}
echo "opencode server listening on {url}"
{after}
exec sleep 600
"""
_ANSWERED_PLAINLY = re.compile(
    r"GET/global/health|GET/config|DELETE/session/\w+/message/msg_sent/part/prt"
)


class FakeServer:
    """`on_prompt(session)` acts out a turn, and returns the `info` of its last message."""

    def __init__(self, folder):
        self.folder = folder
        self.url = None
        self.on_prompt = self.answer
        self.requests = []
        self.refuses = set()
        """The methods and last parts of the paths that get an HTTP 500, as in "DELETE prt"."""
        self._ids = itertools.count()
        self._outbox, self._unsent = trio.open_memory_channel(math.inf)
        self._arrival = trio.Event()
        self.home = folder / "home"
        (config := self.home / ".config/opencode/node_modules").mkdir(parents=True)
        lock = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
        config.with_name("package-lock.json").write_text(json.dumps(lock))

    def backend(self, before="", says=None, env=(), **options):
        """`says` is what its plugin prints, once the first directory is being loaded."""
        options.setdefault("sandbox", False)  # a sandbox needs the plugin
        wait = "until [ -e loading ]; do sleep 0.01; done"
        after = f"{wait}; printf '%s\\n' {shlex.quote(json.dumps(says))}" if says else ""
        script = SCRIPT.format(before=before, after=after, url=self.url)
        unset = dict.fromkeys(("XDG_CONFIG_HOME", "npm_config_registry"))
        env = {"HOME": str(self.home), **unset, **dict(env)}
        command = ["sh", "-c", script, "opencode"]
        return opencode(command=command, cwd=self.folder, env=env, **options)

    @property
    def pids(self):
        return [int(pid) for pid in (self.folder / "pids").read_text().split()]

    @property
    def password(self):
        return (self.folder / "password").read_text()

    def publish(self, *events):
        for payload in events:
            envelope = {"directory": str(self.folder), "payload": payload}
            self.write(f"data: {json.dumps(envelope)}\n\n".encode())

    def write(self, data):
        """Send bytes on the event stream, or drop it with None."""
        self._outbox.send_nowait(data)

    async def answer(self, session, text="done"):
        last = Response(f"msg_{next(self._ids)}", session).says(text).ends()
        self.publish(prompted(session), *last.events, event("session.idle", session))
        return last.info

    def bodies(self, ending):
        return [body for path, _, body in self.requests if path.endswith(ending)]

    async def received(self, ending, times=1):
        while len(self.bodies(ending)) < times:
            await self._arrival.wait()
        return self.bodies(ending)[times - 1]

    async def handle(self, request, client):
        credentials = base64.b64encode(f"opencode:{self.password}".encode()).decode()
        assert request.headers["authorization"] == f"Basic {credentials}"
        if request.path == "/global/event":
            return await self._stream(client)
        assert not request.body or request.headers["content-type"] == "application/json"
        [directory] = parse_qs(request.query)["directory"]
        body = json.loads(request.body or "null")
        if (request.method, request.path.rpartition("/")[2]) == ("GET", "message"):
            return await client.send_json(200, [])
        self.requests.append((request.path, directory, body))
        self._arrival.set()
        self._arrival = trio.Event()
        if f"{request.method} {request.path.rpartition('/')[2]}" in self.refuses:
            return await client.send_json(500, {})
        return await client.send_json(200, await self._respond(request, directory, body))

    async def _respond(self, request, directory, body):
        match request.method, *request.path.split("/")[1:]:
            case "POST", "session":
                return {"id": f"ses_{next(self._ids)}", "directory": directory}
            case "POST", "session", _, "message" if body.get("noReply"):
                return {"info": {"id": "msg_sent"}, "parts": [{"id": "prt"}]}
            case "POST", "session", session, "message":
                return {"info": await self.on_prompt(session), "parts": []}
            case "POST", "instance", "dispose":
                disposed = {"directory": directory}
                self.publish({"type": "server.instance.disposed", "properties": disposed})
            case "GET", "mcp":
                return {}
            case "GET", "session", session:
                return {"id": session, "directory": directory}
            case "GET", "experimental", "tool", "ids":
                (self.folder / "loading").touch()
                return []
            case "POST", "mcp":
                return {body["name"]: {"status": "connected"}}
            case "POST", "session" | "permission" | "question" | "mcp", _, verb:
                assert verb in ("abort", "reply", "reject", "disconnect")
            case route:
                assert _ANSWERED_PLAINLY.fullmatch("/".join(route)), f"no such route: {route}"
        return True

    async def _stream(self, client):
        await client.start_events(b'data: {"payload":{"type":"server.connected"}}\n\n')
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._pass_on, client, nursery.cancel_scope)
            await client.wait_until_gone()  # or it would take the events of the next server
            nursery.cancel_scope.cancel()

    async def _pass_on(self, client, stream):
        while (data := await self._unsent.receive()) is not None:
            await client.send_events(data)
        stream.cancel()
