"""Whether approving a call would give the agent more than `access` does.

To Codex, an approval also means "and leave the sandbox if need be". To our callers it does not.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import trio

from ..._conversation.options import RunOptions
from ..._wire.decoding import dig, listed, string
from . import transcript
from .threads import Ask, read_settings

_PROTECTED = frozenset({".git", ".codex", ".agents", ".aws"})
_WIDENING = ("additionalPermissions", "networkApprovalContext")
_TRANSCRIPT_DELAYS = (0, 0.01, 0.05, 0.2, 0.5, 1)  # Codex writes it in the background


async def object_to_command(
    ask: Ask, options: RunOptions, request: Mapping[str, Any]
) -> str | None:
    """Why the command must not be approved, if it must not."""
    if options.access == "full" or request.get("kind") == "writeStdin":
        return None
    outside = f'access="{options.access}" allows no command outside the sandbox'
    if any(request.get(field) for field in _WIDENING):
        return outside
    # A request to run unsandboxed looks like any other. Only the model's own call shows it.
    if (call := await _call_behind(ask, request)) is None:
        return f"{outside}, and this one could not be shown to stay inside"
    return outside if _asks_to_leave(call) else None


async def object_to_edit(ask: Ask, options: RunOptions, changes: list[Any]) -> str | None:
    """Why the edit must not be approved, if it must not."""
    if options.access == "full":
        return None
    if options.access == "read-only":
        return 'access="read-only" allows no edits'
    if not changes:
        return "the edit does not say which files it changes"
    settings = await read_settings(ask, options)
    extra = listed(dig(settings, "sandbox_workspace_write", "writable_roots"))
    roots = [str(options.cwd), *filter(None, map(string, extra))]
    beyond = await trio.to_thread.run_sync(_first_beyond, _paths(changes), roots)
    return None if beyond is None else f'access="write" allows no edit to {beyond}'


async def _call_behind(ask: Ask, request: Mapping[str, Any]) -> dict[str, Any] | None:
    thread = await ask("thread/read", {"threadId": request.get("threadId")})
    path = string(dig(thread, "thread", "path"))
    ids = string(request.get("turnId")), string(request.get("itemId"))
    for delay in _TRANSCRIPT_DELAYS if path else ():
        await trio.sleep(delay)
        if call := await trio.to_thread.run_sync(transcript.call_behind, path, *ids):
            return call
    return None


def _asks_to_leave(call: Mapping[str, Any]) -> bool:
    try:
        arguments = msgspec.json.decode(string(call.get("arguments")), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError):
        return True
    return arguments.get("sandbox_permissions") not in (None, "use_default")


def _paths(changes: list[Any]) -> Iterator[str]:
    for change in changes:
        yield string(dig(change, "path"))
        if destination := string(dig(change, "kind", "move_path")):
            yield destination


def _first_beyond(paths: Iterable[str], roots: list[str]) -> str | None:
    for path in paths:
        if not path or "\0" in path:
            return path
        real = Path(os.path.realpath(os.path.join(roots[0], path)))
        if not any(_writable(real, Path(os.path.realpath(root))) for root in roots):
            return path
    return None


def _writable(path: Path, root: Path) -> bool:
    return root in path.parents and path.relative_to(root).parts[0].lower() not in _PROTECTED
