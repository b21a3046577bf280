"""Events and outcomes as `--json` prints them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, get_args

import attrs

from .._values.events import Event
from .._values.outcomes import Cancelled, Failed, Outcome
from .._values.shapes import encode_json


def _opening(kind: type) -> bytes:
    name = re.sub(r"\B([A-Z])", r"_\1", kind.__name__).lower()
    return b'{"type":"%s",' % name.encode()


_OPENINGS = {kind: _opening(kind) for kind in get_args(Event)}


def event_lines(events: Sequence[Event]) -> bytes:
    """A line for each event: its `type`, then its fields."""
    # Splicing the type in spares making a dict of every delta.
    return b"".join([b"%s%s\n" % (_OPENINGS[type(e)], encode_json(e)[1:]) for e in events])


def outcome_line(backend: str, outcome: Outcome[Any]) -> bytes:
    """The last line."""
    known = {"backend": backend, "session_id": outcome.session_id, "usage": outcome.usage}
    return encode_json({"type": outcome.type, **known, **_particulars(outcome)}) + b"\n"


def _particulars(outcome: Outcome[Any]) -> dict[str, Any]:
    if isinstance(outcome, Cancelled):
        return {"reason": outcome.reason}
    if isinstance(outcome, Failed):
        error = outcome.error
        return {"error": {"tag": error.tag, "message": str(error), **attrs.asdict(error)}}
    return {"output": outcome.result.output, "denials": outcome.result.denials}
