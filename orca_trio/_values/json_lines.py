"""Events and outcomes as lines of JSON, for the command line and for whatever serves a UI."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import deque
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from pathlib import PurePath
from typing import Any, get_args

import attrs
import msgspec

from .errors import BackendFailed
from .events import Event
from .outcomes import Cancelled, Failed, Outcome, Success
from .reading.encoding import ENCODER, as_json_data
from .shapes import encodable

_DEEPEST = 100
_LEFT_OUT = "..."
# JSON allows these in a string, but `str.splitlines` and some readers of streams end a line there.
_LINE_SEPARATORS = {each.encode(): b"\\u%04x" % ord(each) for each in "\x85\u2028\u2029"}


def to_json(event_or_outcome: Event | Outcome[Any], /) -> str:
    """Write an event or an outcome as one line of JSON, as `orca-trio run --json` does.

    The line is an object with a `type`, such as `"text_delta"` or `"success"`, and has no newline
    at its end. An event has its own fields. An outcome has `backend`, `session_id` and `usage`,
    each null if it does not hold them, and then `output`, `structured` and `denials`, or `reason`,
    or `error`.

    Whatever a run gives can be written. A lone surrogate becomes `?`, NaN and the infinities become
    null, and an object that JSON has no form for becomes its `repr`.

    Raises:
        TypeError: If the argument is neither an event nor an outcome.

    Example:
        async for event in convo.events():
            await websocket.send(to_json(event))
        await websocket.send(to_json(await convo.await_result()))
    """
    if isinstance(event_or_outcome, Success | Cancelled | Failed):
        return outcome_line(event_or_outcome)[:-1].decode()
    return event_lines([event_or_outcome])[:-1].decode()


def event_lines(events: Sequence[Event]) -> bytes:
    """A line for each event: its `type`, then its fields."""
    # Splicing the type in spares making a dict of every delta.
    lines = [b"%s%s\n" % (_opening(type(e)), _encode(e)[1:]) for e in events]  # type: ignore[arg-type]
    return _with_separators_escaped(b"".join(lines))


def outcome_line(outcome: Outcome[Any], backend: str | None = None) -> bytes:
    """The line for an outcome. `backend` is its conversation's, which not every outcome holds."""
    fields = {
        "type": outcome.type,
        "backend": backend or _backend_of(outcome),
        "session_id": outcome.session_id,
        "usage": outcome.usage,
        **_particulars(outcome),
    }
    return value_line(fields)


def value_line(value: object) -> bytes:
    """The line for any value, such as a typed answer."""
    return _with_separators_escaped(_encode(value)) + b"\n"


@functools.cache
def _opening(kind: type) -> bytes:
    for base in kind.__mro__:
        if base in get_args(Event):
            return b'{"type":"%s",' % re.sub(r"\B([A-Z])", r"_\1", base.__name__).lower().encode()
    raise TypeError(f"expected an event or an outcome, not {kind.__name__}")


def _backend_of(outcome: Outcome[Any]) -> str | None:
    match outcome:
        case Success(result):
            return result.backend
        case Failed(BackendFailed(backend)):
            return backend
    return None


def _particulars(outcome: Outcome[Any]) -> dict[str, Any]:
    if isinstance(outcome, Cancelled):
        return {"reason": outcome.reason}
    if isinstance(outcome, Failed):
        error = outcome.error
        return {"error": {"tag": error.tag, "message": str(error), **(_fields(error) or {})}}
    result = outcome.result
    return {"output": result.output, "structured": result.structured, "denials": result.denials}


def _with_separators_escaped(data: bytes) -> bytes:
    if not data.isascii():
        for separator, escape in _LINE_SEPARATORS.items():
            if separator[0] in data and separator[-1] in data:  # one byte is far quicker to find
                data = data.replace(separator, escape)
    return data


def _encode(value: object) -> bytes:
    try:
        data = ENCODER.encode(value)
    except Exception:  # a user's own class may raise anything as it is read
        return ENCODER.encode(_writable(value, ()))
    # A `msgspec.Raw` is copied as it was written, which may be on several lines.
    return data.replace(b"\r", b"").replace(b"\n", b"")


def _writable(value: Any, holders: tuple[int, ...]) -> Any:
    """The value with only its unwritable parts replaced. `holders` has the ids of those around."""
    if isinstance(value, str | PurePath):
        return encodable(value if isinstance(value, str) else str(value))
    if id(value) in holders or len(holders) > _DEEPEST:
        return _LEFT_OUT
    holders = (*holders, id(value))
    with suppress(Exception):
        if isinstance(value, list | tuple | Set | deque):
            return [_writable(item, holders) for item in value]
        if (fields := _fields(value)) is not None:
            return {_key(key): _writable(item, holders) for key, item in fields.items()}
        return as_json_data(value)
    return _description(value)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The parts of a mapping or a record, by the names that JSON gives them."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, msgspec.Struct):
        names = zip(value.__struct_encode_fields__, value.__struct_fields__, strict=True)
        return {written: getattr(value, name) for written, name in names}
    if attrs.has(type(value)):
        return attrs.asdict(value, recurse=False)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.model_dump(by_alias=True) if hasattr(value, "model_dump") else None


def _key(key: object) -> str:
    written = _writable(key, ())
    return written if isinstance(written, str) else ENCODER.encode(written).decode()


def _description(value: object) -> str:
    try:
        return encodable(repr(value))
    except Exception:
        return f"<{type(value).__name__}>"
