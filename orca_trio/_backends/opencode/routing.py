"""Finds the turn that each of a shared server's events is for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ...adapter import Feed
from .translator import OpenCodeTranslator

_DELTA = "message.part.delta"


def owner_of(
    session_id: object, feeds: Sequence[Feed[OpenCodeTranslator]]
) -> Feed[OpenCodeTranslator] | None:
    """The turn that a session works for, itself or as a subagent."""
    if isinstance(session_id, str):
        for feed in reversed(feeds):  # a schema repair takes over from the turn before it
            if session_id in feed.translator.sessions:
                return feed
    return None


def route(
    envelopes: Sequence[Any],
    feeds: Sequence[Feed[OpenCodeTranslator]],
    observe: Callable[[Any], None],
) -> None:
    """Push each event to its turn. `observe` then sees it too, unless it is a delta."""
    run: list[Any] = []  # consecutive events of one session, which cost a single push
    current = None
    for envelope in envelopes:
        try:
            event = envelope["payload"]
            kind, session_id = event["type"], event["properties"]["sessionID"]
        except (KeyError, TypeError):
            observe(envelope)
            continue
        if run and session_id != current:
            _push(run, current, feeds)
        current = session_id
        run.append(event)
        if kind != _DELTA:  # it may introduce a subagent, which changes who owns what follows
            _push(run, current, feeds)
            observe(envelope)
    _push(run, current, feeds)


def _push(run: list[Any], session_id: object, feeds: Sequence[Feed[OpenCodeTranslator]]) -> None:
    if run and (feed := owner_of(session_id, feeds)) is not None:
        feed.push_all(run[:])
    run.clear()
