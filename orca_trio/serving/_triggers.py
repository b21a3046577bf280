"""What a source gives, the form in which it is saved, and the name of its job."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import math
import re
from typing import Any, final

import attrs

from .._values.arguments import require_string

_DEEPEST = 200  # far below Python's own limit, so that whatever is saved can be loaded
_LONGEST_NAME = 100
_SCALARS = frozenset({str, int, bool, type(None)})
_UNUSUAL = re.compile(r"[^A-Za-z0-9_.:+@=,#*/ -]")


def _plain_copy(value: object, depth: int = 0) -> Any:
    """The value as JSON would give it back."""
    if depth > _DEEPEST:
        raise TypeError(f"the payload holds itself, or is nested over {_DEEPEST} deep")
    if (kind := type(value)) in _SCALARS:
        return value
    if kind in (dict, list):
        pass  # the next two checks cost more than all the rest
    elif dataclasses.is_dataclass(kind):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    elif attrs.has(kind):
        value = {field.name: getattr(value, field.name) for field in attrs.fields(kind)}
    match value:
        case dict() if all(map(isinstance, value, itertools.repeat(str))):
            return {key: _plain_copy(each, depth + 1) for key, each in value.items()}
        case list() | tuple():
            return [_plain_copy(each, depth + 1) for each in value]
        case int() | str():
            return value
        case float() if math.isfinite(value):
            return value
    raise TypeError(
        f"the payload cannot be saved with this {type(value).__name__}; it may hold strings, finite"
        " numbers, None, lists, tuples, dicts with string keys, dataclasses and attrs classes"
    )


@final
@attrs.frozen
class Trigger:
    """One reason to run the handler of `serve`.

    The payload is copied as JSON data when the trigger is made, so a job sees the same whether or
    not there was a restart on the way. A tuple becomes a list, and a dataclass or an attrs class a
    dictionary.

    Raises:
        TypeError: If `key` is not a string, or the payload holds what JSON has no form for, such as
            a `Path`, bytes, NaN or a dictionary whose keys are numbers.

    Example:
        yield Trigger(f"order-{order.id}", {"customer": order.customer})
    """

    key: str
    """Any text. Triggers with the same key are the same work, which is done once."""
    payload: Any = attrs.field(default=None, hash=False, converter=_plain_copy)
    """Dictionaries, lists, strings, numbers, booleans and None."""
    event: str | None = attrs.field(default=None, kw_only=True)
    """What kind of thing happened, if the source says. A webhook gives GitHub's name for it."""

    def __attrs_post_init__(self) -> None:
        require_string("key", self.key)
        if self.event is not None:
            require_string("event", self.event)


def pack(trigger: Trigger) -> tuple[bytes, str]:
    """The key and the rest, to be saved. JSON would join two lone surrogates of a key into one."""
    content = json.dumps([trigger.payload, trigger.event], separators=(",", ":"))
    return trigger.key.encode(errors="surrogatepass"), content


def unpack(key: bytes, content: str) -> Trigger:
    """Undo `pack`."""
    payload, event = json.loads(content)
    trigger = Trigger(key.decode(errors="surrogatepass"), event=event)
    object.__setattr__(trigger, "payload", payload)  # it is a plain copy already, and may be large
    return trigger


def job_name(service: str, key: str, schedule: str | None = None) -> str:
    """A short name that is safe to print, and differs whenever the arguments do."""
    name = f"{_tamed(service).replace('/', '%2F')}/{_tamed(key)}"
    return name if schedule is None else f"{name} ({_tamed(schedule)})"


def _tamed(text: str) -> str:
    start = _UNUSUAL.sub("_", text[:_LONGEST_NAME]).strip()
    if text and start == text:
        return text
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return f"{start[:40]}~{digest[:32]}"
