"""Creates, finds and forks OpenCode's sessions."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

import attrs
import trio

from ..._conversation.options import RunOptions
from ..._values.errors import BackendFailed, UnsupportedFeature
from ..._wire.decoding import dig, listed
from ..._wire.failures import describe_failure
from .api import TAG, refusal
from .instances import Instance

_ID = re.compile(r"ses[\w-]+", re.ASCII)  # anything else gets an opaque 500, or another route
_TITLE_CHARS = 60


@attrs.frozen
class Session:
    """Where a turn takes place."""

    id: str
    earlier_rules: list[Any] | None = None
    """The permission rules under which its history ended, or None if it has no history."""


async def open_session(
    instance: Instance, prompt: str, options: RunOptions, on_elsewhere: Callable[[str], None]
) -> Session:
    """The session that the options ask for. Looking one up loads the directory that it is in."""
    if options.resume is None:
        return Session(await create_session(instance, prompt))
    found = await _find(instance, options.resume, on_elsewhere)
    rules = listed(dig(found, "permission"))
    if not options.fork:
        return Session(options.resume, rules)
    return Session(
        _id_of(await instance.call("POST", f"/session/{options.resume}/fork", {})), rules
    )


async def create_session(instance: Instance, subject: str) -> str:
    """A new session's id."""
    title = " ".join(subject.lstrip()[:_TITLE_CHARS].split())  # else the model is asked for one
    return _id_of(await instance.call("POST", "/session", {"title": title}))


async def _find(instance: Instance, id: str, on_elsewhere: Callable[[str], None]) -> Any:
    response = await instance.send("GET", f"/session/{id}") if _ID.fullmatch(id) else None
    if response is None or response.status == 404:
        raise describe_failure(TAG, f"opencode has no session {id!r}", kind="session_not_found")
    if response.status != 200:
        raise refusal(f"GET /session/{id}", response)
    home = str(dig(response.body, "directory"))
    if home != instance.directory and (
        await trio.to_thread.run_sync(os.path.realpath, home) != instance.directory
    ):
        on_elsewhere(home)
        reason = f"OpenCode keeps a session in the directory where it began; pass cwd={home!r}"
        raise UnsupportedFeature("resume", reason)
    return response.body


def _id_of(session: object) -> str:
    if not isinstance(id := dig(session, "id"), str) or not _ID.fullmatch(id):
        raise BackendFailed(TAG, "opencode made a session with no usable id", "protocol")
    return id
