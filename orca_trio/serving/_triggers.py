"""What a source gives, the form in which it is saved, and the name of its job."""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any, final

import attrs

from .._values.arguments import require_string

_LONGEST_NAME = 100
_UNUSUAL = re.compile(r"[^A-Za-z0-9_.:+@=,#*/ -]")


@final
@attrs.frozen
class Trigger:
    """One reason to run the handler of `serve`.

    The payload is copied when the trigger is made, and the handler gets that copy. So a job sees
    the same whether or not there was a restart on the way.

    Raises:
        TypeError: If `key` is not a string, or JSON would not give the payload back as it is, as
            with a tuple, a `Path`, NaN or a dictionary whose keys are numbers.

    Example:
        yield Trigger(f"order-{order.id}", {"customer": order.customer})
    """

    key: str
    """Any text. Triggers with the same key are the same work, which is done once."""
    payload: Any = attrs.field(default=None, hash=False)
    """Dictionaries, lists, strings, numbers, booleans and None."""
    event: str | None = attrs.field(default=None, kw_only=True)
    """What kind of thing happened, if the source says. A webhook gives GitHub's name for it."""
    _content: str = attrs.field(init=False, repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        require_string("key", self.key)
        if self.event is not None:
            require_string("event", self.event)
        object.__setattr__(self, "_content", _as_json([self.payload, self.event]))


def _as_json(value: object) -> str:
    advice = "a payload may hold only dicts with string keys, lists, strings, numbers and None"
    try:
        text = json.dumps(value, allow_nan=False, separators=(",", ":"))
        is_faithful = json.loads(text) == value
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"the payload cannot be saved ({error}); {advice}") from None
    if not is_faithful:
        raise TypeError(f"the payload would come back in another form; {advice}")
    return text


def pack(trigger: Trigger) -> tuple[bytes, str]:
    """The key and the rest, to be saved. JSON would join two lone surrogates of a key into one."""
    return trigger.key.encode(errors="surrogatepass"), trigger._content


def unpack(key: bytes, content: str) -> Trigger:
    """Undo `pack`."""
    payload, event = json.loads(content)
    return Trigger(key.decode(errors="surrogatepass"), payload, event=event)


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
