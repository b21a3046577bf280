"""The hook by which Codex holds a call until we have judged it.

Codex's own requests for approval miss a command that an `allow` rule covers, a picture that is
viewed, and an MCP tool that is approved beforehand. A hook sees them all. It is a small program
that passes the call to a `ToolServer` of its thread's own, and whose failure stops the call.

The same program holds each model request of a run that has `Limits.requests`. Codex waits for that
hook and ignores its answer, so a request too many is held until its turn has been interrupted.
"""

from __future__ import annotations

import hashlib
import json
import re
import shlex
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import trio

from ...adapter import ToolOutput, ToolServer, dig, listed, mapping, write_private
from .settings import CodexSettings

FOLDER = "hook"
"""Within the confinement's folder. It holds the server's secret, so it is hidden from commands."""
SHELL = "Bash"
"""What hooks call the shell."""

BEFORE_CALL = "PreToolUse"
BEFORE_REQUEST = "PreModelRequest"

_OF_THE_THREAD = "/<session-flags>/config.toml"
# Codex asks about every edit by itself, and gives its changes in full.
_HELD_TOOLS = f"^({SHELL}|view_image|read_mcp_resource|mcp__.*)$"
_A_YEAR_IN_SECONDS = 365 * 24 * 3600
_DEFAULT_SECONDS = 600
_EVENTS_WITHOUT_MATCHER = ("UserPromptSubmit", "Stop")
_WORD_START = re.compile(r"(?<=.)(?=[A-Z])")
# The answer is the last line of an event stream. Exit code 2 makes stderr the reason for a refusal.
_PROGRAM = r"""import _socket, sys
body = b'{{"id":1,"method":"tools/call","params":{{"arguments":%b}}}}' % sys.stdin.buffer.read()
head = b"POST / HTTP/1.0\r\nauthorization: {authorization}\r\ncontent-length: %d\r\n\r\n"
server = _socket.socket()
server.connect(({host!r}, {port}))
server.sendall(head % len(body) + body)
answer = b"".join(iter(lambda: server.recv(65536), b"")).rstrip().rpartition(b"\ndata: ")[2]
if not answer.endswith(b'"isError":false}}}}'):
    import json
    sys.stderr.buffer.write(json.loads(answer)["result"]["content"][0]["text"].encode())
    sys.exit(2)
"""


async def serve(
    nursery: trio.Nursery, decide: Callable[[Mapping[str, Any]], Awaitable[str | None]]
) -> str:
    """Serve a thread's hook until the nursery is cancelled, and return its program's source.

    Args:
        nursery: The thread's.
        decide: Takes what Codex tells the hook, and gives the reason to refuse the call, or None.
    """

    async def answer(_: str, event: object) -> ToolOutput:
        reason = await decide(mapping(event))
        return ToolOutput(reason or "the call was denied", is_error=reason is not None)

    server = ToolServer((), answer)
    address = urlsplit(await nursery.start(server.run))
    return _PROGRAM.format(host=address.hostname, port=address.port, **server.headers)


def install(folder: Path, python: str, source: str, events: Iterable[str]) -> dict[str, Any]:
    """Write the hook's program into a new folder, and define it for each event. This blocks."""
    file = write_private(folder / "hook.py", source)
    handler = {
        "type": "command",
        "command": f"exec {shlex.join([python, '-IS', file])}",
        "timeout": _A_YEAR_IN_SECONDS,  # the run's own timeouts bound a handler
    }
    groups = {
        BEFORE_CALL: {"matcher": _HELD_TOOLS, "hooks": [{**handler, "onFailure": "block"}]},
        BEFORE_REQUEST: {"hooks": [handler]},
    }
    return {event: groups[event] for event in events}


def is_new_request(event: Mapping[str, Any]) -> bool:
    """Whether a request is a step of the agent's, and neither a repeat nor housekeeping."""
    return (event.get("kind"), event.get("attempt_number")) == ("sampling", 1)


def config_for(
    settings: CodexSettings,
    ours: Mapping[str, Any],
    states: Mapping[str, Any],
    *,
    approvals: bool,
) -> dict[str, Any]:
    """A thread's settings for hooks.

    Args:
        settings: The user's.
        ours: From `install`, or empty if the thread needs no hook.
        states: From `trusting`, for the hooks of a trusted project.
        approvals: Whether there is an `on_approval`. A hook on requests for approval would answer
            in its place, so those are turned off.
    """
    config: dict[str, Any] = {}
    states = {**mapping(dig(settings.of_flags, "hooks", "state")), **states}
    # A hook runs only once it is trusted, so any that could run has a state.
    known = (*mapping(dig(settings.of_user, "hooks", "state")), *states)
    if ours and dig(settings.of_user, "features", "hooks") is False:
        states |= {key: {"enabled": False} for key in known}  # we turn on ours alone
    for event, group in ours.items():
        groups = [*listed(dig(settings.of_flags, "hooks", event)), group]
        states |= trusting(_OF_THE_THREAD, {event: groups})
        config |= {"features.hooks": True, f"hooks.{event}": groups}
    if approvals:
        states |= {key: {"enabled": False} for key in known if ":permission_request:" in key}
    return {**config, "hooks.state": states} if states else config


def are_forbidden(requirements: object) -> bool:
    """Whether an administrator's requirements make Codex skip our hook, as it would in silence."""
    turned_off = dig(requirements, "featureRequirements", "hooks") is False
    return turned_off or dig(requirements, "allowManagedHooksOnly") is True


def trusting(source: str, events: object) -> dict[str, Any]:
    """The states that let the hooks of one file run. Each holds a hash of its hook."""
    states = {}
    for event, groups in mapping(events).items():
        label = _WORD_START.sub("_", event).lower()
        for index, group in enumerate(listed(groups)):
            matcher = None if event in _EVENTS_WITHOUT_MATCHER else dig(group, "matcher")
            for position, handler in enumerate(listed(dig(group, "hooks"))):
                digest = _hash(label, matcher, mapping(handler))
                states[f"{source}:{label}:{index}:{position}"] = {
                    "trusted_hash": f"sha256:{digest}"
                }
    return states


def _hash(event: str, matcher: object, handler: Mapping[str, Any]) -> str:
    """Codex hashes a hook with its defaults filled in, as compact JSON with sorted keys."""
    defaults = {"timeout": 1 if event == "session_end" else _DEFAULT_SECONDS}
    defaults |= {"async": False} if handler.get("type") == "command" else {}
    identity = {"event_name": event, "hooks": [{**defaults, **handler}]}
    identity |= {} if matcher is None else {"matcher": str(matcher)}
    text = json.dumps(identity, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
