"""Finds the keys of a saved value that its type ignored, such as a misspelt field.

A key that is missing when the loaded value is written again is only a suspect: it may be an alias,
or a default that the class leaves out. So the data is loaded once more, with nonsense under that
key. A type that reads the key either refuses the nonsense or keeps it. Asking the type itself in
this way holds for every kind of class, whatever renaming or migration it does.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._values.errors import Err
from .._values.reading.encoding import DECODER, UNWRITABLE
from .._values.shapes import UNREADABLE, Shape, encode_json

_NONSENSE = [{"orca_trio: is this key read?": None}]
_MOST_TRIALS = 50  # each one loads the whole value


class _Suspect(NamedTuple):
    """A key that the loaded value would not write."""

    holder: dict[str, Any]
    key: str
    above: tuple[str | int, ...]
    """The keys and indexes that lead to `holder`."""


def stray_keys(text: str, value: object, shape: Shape[Any]) -> list[str]:
    """The paths of the keys in `text` that played no part in loading `value` from it.

    A key that recurs in the items of a list is given once.
    """
    try:
        if (written := encode_json(value)) == text.encode():  # the usual case, and a cheap one
            return []
        data = DECODER.decode(text)
        suspects = _once_each(_suspects(data, DECODER.decode(written), ()))
        tried = itertools.islice(suspects, _MOST_TRIALS)
        return [_path_of(each) for each in tried if _is_ignored(each, data, shape, value)]
    except (*UNWRITABLE, *UNREADABLE):
        return []


def _suspects(data: Any, written: Any, above: tuple[str | int, ...]) -> Iterator[_Suspect]:
    if data == written:
        return
    if isinstance(data, dict):
        known = written if isinstance(written, dict) else {}
        yield from (_Suspect(data, key, above) for key in data if key not in known)
        for key, part in data.items():
            yield from _suspects(part, known.get(key), (*above, key))
    elif isinstance(data, list):
        items = itertools.chain(
            written if isinstance(written, list) else (), itertools.repeat(None)
        )
        for index, (part, item) in enumerate(zip(data, items, strict=False)):
            yield from _suspects(part, item, (*above, index))


def _once_each(suspects: Iterator[_Suspect]) -> Iterator[_Suspect]:
    seen = set()
    for each in suspects:
        if (place := (*(step for step in each.above if isinstance(step, str)), each.key)) in seen:
            continue
        seen.add(place)
        yield each


def _is_ignored(suspect: _Suspect, data: object, shape: Shape[Any], value: object) -> bool:
    holder, key, _ = suspect
    original, holder[key] = holder[key], _NONSENSE
    loaded = shape.decode(encode_json(data))
    holder[key] = original
    # Only keys are compared, since a default such as the time differs with each load. They change
    # if the nonsense is kept, or if it makes a union choose another member.
    if isinstance(loaded, Err) or _keys_of(loaded.ok_value) != _keys_of(value):
        return False
    if isinstance(original, dict | list):
        original.clear()  # so that the keys inside it are not named as well
    return True


def _keys_of(value: object) -> Counter[str]:
    """How often each key is written, at any depth."""
    keys, parts = Counter[str](), [DECODER.decode(encode_json(value))]
    while parts:
        if isinstance(part := parts.pop(), dict):
            keys.update(part.keys())
            parts += part.values()
        elif isinstance(part, list):
            parts += part
    return keys


def _path_of(suspect: _Suspect) -> str:
    steps = (*suspect.above, suspect.key)
    return "$" + "".join(f".{s}" if str(s).isidentifier() else f"[{s!r}]" for s in steps)
