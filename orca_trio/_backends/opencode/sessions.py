"""A turn in one of OpenCode's sessions: finding the session, choosing a model, and the prompt."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import attrs
import trio

from ..._tasks import in_thread
from ...adapter import (
    BackendFailed,
    Bounds,
    Feed,
    OrcaError,
    RunOptions,
    ToolOutput,
    Turn,
    UnsupportedFeature,
    describe_failure,
    dig,
    listed,
    mapping,
    string,
)
from .instances import Instance, refusal
from .launch import TAG
from .tools import tool_switches
from .translator import OpenCodeTranslator

_ID = re.compile(r"ses[\w-]+", re.ASCII)  # anything else gets an opaque 500, or another route
_TITLE_CHARS = 60
_MODELS_SHOWN = 10
_ABORT_INTERVAL_SECONDS = 0.02
_LAST_EVENTS_SECONDS = 0.1
_REASON_SECONDS = 1.0


@attrs.frozen
class OpenedSession:
    """Where a turn takes place."""

    id: str
    earlier_rules: list[Any] | None = None
    """The permission rules under which its history ended, or None if it has no history."""
    last_copy: str = ""
    """For a fork, the id of the newest message that was copied into it."""


@attrs.define
class PromptRequest:
    """The request blocks for the whole turn, and is the only sure sign of its end."""

    _instance: Instance
    _session_id: str
    _returned: trio.Event = attrs.Factory(trio.Event)
    _queue: trio.CancelScope = attrs.Factory(trio.CancelScope)

    async def submit(self, feed: Feed[OpenCodeTranslator], body: dict[str, Any]) -> None:
        """Run this in the turn's nursery: an interrupt needs it to go on."""
        instance, path = self._instance, f"/session/{self._session_id}/message"
        limit = feed.turn.options.limits.line_bytes
        try:
            response = await instance.api.send(
                "POST", path, instance.directory, body, limit, self._queue
            )
        except BackendFailed as error:
            feed.fail(error)
            return
        finally:
            self._returned.set()
        feed.push({"type": "orca.reply", "status": response.status, "body": response.body})
        if response.status != 200:  # the body is opaque; the reason may follow as an event
            await trio.sleep(_REASON_SECONDS)
            feed.push({"type": "orca.silence"})

    async def restate(self, feed: Feed[OpenCodeTranslator], system_prompt: str) -> None:
        """OpenCode goes on without a prompt's `system` after a compaction, so add it to each.

        A new message would not do: one that came late would be answered.
        """
        compactions = feed.translator.compactions
        text = f"<system-reminder>\n{system_prompt}\n</system-reminder>"
        with suppress(OrcaError):  # the turn hears of a lost server by itself
            while True:
                await feed.until(lambda: compactions)
                message_id, part_id = compactions.pop()
                ids = {"sessionID": self._session_id, "messageID": message_id, "id": f"{part_id}0"}
                path = "/session/{sessionID}/message/{messageID}/part/{id}".format_map(ids)
                part = {**ids, "type": "text", "text": text, "synthetic": True}
                if (await self._instance.send("PATCH", path, part)).status != 200:
                    feed.notice("the system prompt was lost when the context was compacted")

    async def interrupt(self, feed: Feed[OpenCodeTranslator]) -> None:
        """Stop the agent, and count what it was billed for."""
        try:
            await self._abort(feed)
        finally:
            feed.translator.count_unreported_responses()

    async def _abort(self, feed: Feed[OpenCodeTranslator]) -> None:
        """An abort that comes before the work has begun is lost, so it is repeated."""
        self._queue.cancel()  # a prompt that is still waiting for a socket is never sent
        while True:
            await self._instance.call("POST", f"/session/{self._session_id}/abort")
            with trio.move_on_after(_ABORT_INTERVAL_SECONDS):
                await self._returned.wait()
                break
        with trio.move_on_after(_LAST_EVENTS_SECONDS), suppress(OrcaError):
            await feed.until(lambda: feed.translator.ended or feed.translator.result is not None)
        feed.translator.ended = True


async def compose(
    turn: Turn[Any],
    instance: Instance,
    session: OpenedSession,
    bounds: Bounds,
    tool_server: str | None,
    instructions: str,
) -> dict[str, Any]:
    """The body of a prompt, but for its model. Our plugin, if it is there, adds `instructions`."""
    options = turn.options
    images = [{"type": "file", "mime": i.media_type, "url": i.data_url} for i in options.images]
    # OpenCode's own `format` checks nothing, forces a tool call, which rules out thinking on some
    # models, and leaves a session whose messages OpenCode itself can no longer list.
    system = [options.system_prompt, options.schema.instructions if options.schema else None]
    system.insert(0, None if instance.has_plugin.is_set() else instructions)
    return {
        "parts": [{"type": "text", "text": turn.prompt}, *images],
        "tools": await tool_switches(instance, session.earlier_rules, options, bounds, tool_server),
        **({"system": "\n\n".join(filter(None, system))} if any(system) else {}),
    }


async def open_session(
    instance: Instance, prompt: str, options: RunOptions, on_elsewhere: Callable[[str], None]
) -> OpenedSession:
    """The session that the options ask for. Looking one up loads the directory that it is in."""
    if options.resume is None:
        return OpenedSession(await _create_session(instance, prompt))
    found = await _find(instance, options.resume, on_elsewhere)
    rules = listed(dig(found, "permission"))
    if not options.fork:
        return OpenedSession(options.resume, rules)
    id = _id_of(await instance.call("POST", f"/session/{options.resume}/fork", {}))
    return OpenedSession(id, rules, string(dig(await newest_message(instance, id), "info", "id")))


async def newest_message(instance: Instance, session_id: str) -> Any:
    """Its `info` and `parts`, or None if the session is empty."""
    found = listed(await instance.call("GET", f"/session/{session_id}/message?limit=1"))
    return found[-1] if found else None


async def _create_session(instance: Instance, subject: str) -> str:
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
        await in_thread(os.path.realpath, home) != instance.directory
    ):
        on_elsewhere(home)
        reason = f"OpenCode keeps a session in the directory where it began; pass cwd={home!r}"
        raise UnsupportedFeature("resume", reason)
    return response.body


def _id_of(session: object) -> str:
    if not isinstance(id := dig(session, "id"), str) or not _ID.fullmatch(id):
        raise BackendFailed(TAG, "opencode made a session with no usable id", "protocol")
    return id


async def choose_model(instance: Instance, options: RunOptions) -> dict[str, Any]:
    """The `model` and `variant` of a prompt."""
    if (name := options.model or await _default(instance, options)) is None:
        return {}
    provider, id, model = await _look_up(instance, name)
    variants = mapping(dig(model, "variants"))
    if options.effort is not None and options.effort not in variants:
        offered = f"these variants: {', '.join(variants)}" if variants else "no variants"
        raise UnsupportedFeature("effort", f"{name} has {offered}; {options.effort!r} is not one")
    if options.images and dig(model, "capabilities", "input", "image") is False:
        raise UnsupportedFeature("images", f"OpenCode knows {name} as a model that takes none")
    variant = {} if options.effort is None else {"variant": options.effort}
    return {"model": {"providerID": provider, "modelID": id}, **variant}


async def call_tool(
    turn: Turn[Any], instance: Instance, name: str, arguments: object
) -> ToolOutput:
    """Run a Python tool. An image for a model that takes none makes the call fail."""
    output = await turn.call_tool(name, arguments)
    try:
        if output.images:
            await choose_model(instance, attrs.evolve(turn.options, images=output.images))
    except UnsupportedFeature:
        return output.without_images()
    except OrcaError:
        pass  # OpenCode cannot say, so the provider judges
    return output


async def _default(instance: Instance, options: RunOptions) -> str | None:
    needs_checks = options.effort is not None or bool(options.images)
    # Unless it is told otherwise, a session keeps the model that its last turn chose.
    if not needs_checks and options.resume is None:
        return None
    config = await instance.setting("/config")
    agent = str(dig(config, "default_agent") or "build")
    if isinstance(name := dig(config, "agent", agent, "model") or dig(config, "model"), str):
        return name
    return await _opencodes_own_choice(instance) if needs_checks else None


async def _opencodes_own_choice(instance: Instance) -> str:
    # No request names it, but a message is stamped with it even if the model is never called.
    path = f"/session/{await _create_session(instance, 'Which model is the default?')}"
    message = await instance.call("POST", f"{path}/message", {"noReply": True, "parts": []})
    await instance.call("DELETE", path)
    model = dig(message, "info", "model")
    return f"{dig(model, 'providerID')}/{dig(model, 'modelID')}"


async def _look_up(instance: Instance, name: str) -> tuple[str, str, Any]:
    known = [
        (str(dig(provider, "id")), id, model)
        for provider in listed(dig(await instance.setting("/config/providers"), "providers"))
        if isinstance(models := dig(provider, "models"), dict)
        for id, model in models.items()
    ]
    matches = [entry for entry in known if f"{entry[0]}/{entry[1]}" == name]
    matches = matches or [entry for entry in known if entry[1] == name]
    if len(matches) == 1:
        return matches[0]
    provider = name.partition("/")[0]
    if not matches and await _lacks_credentials(instance, provider):
        raise describe_failure(TAG, f"opencode has no credentials for {provider}", kind="auth")
    near = matches or [entry for entry in known if entry[0] == provider] or known
    names = ", ".join(f"{entry[0]}/{entry[1]}" for entry in near[:_MODELS_SHOWN]) or "none"
    problem = "is offered by several providers" if matches else "was not found"
    message = f"the model {name!r} {problem}; `opencode models` lists the choices ({names})"
    raise BackendFailed(TAG, message, "model", status=404, permanent=True)


async def _lacks_credentials(instance: Instance, provider: str) -> bool:
    catalog = await instance.call("GET", "/provider")
    exists = any(dig(entry, "id") == provider for entry in listed(dig(catalog, "all")))
    return exists and provider not in listed(dig(catalog, "connected"))
