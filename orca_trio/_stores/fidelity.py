"""Turns a value into JSON text only if that text gives the value back."""

from __future__ import annotations

import dataclasses
import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import msgspec

from .._values.errors import Err, Ok, Result
from .._values.shapes import encode_json, shape_of

UNDECLARED: Any = object()
"""In place of a type: the reader will name one, so only what no type could restore is refused."""


def faithful_json(value: object, annotation: Any) -> Result[str, str]:
    """The JSON text of `value`, or what would go wrong in loading it, as `$.path: problem`."""
    try:
        data = encode_json(value)
    except RecursionError:
        return Err("endless recursion: it contains itself, or is nested too deeply")
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        return Err(str(error))
    problem = next(_problems(value, annotation, data), None)
    return Ok(data.decode()) if problem is None else Err(problem)


def _problems(value: object, annotation: Any, data: bytes) -> Iterator[str]:
    loaded = shape_of(Any if annotation is UNDECLARED else annotation).decode(data)
    if isinstance(loaded, Err):
        yield from _non_finite(value, "$")  # clearer than a complaint about the null it became
        yield "; ".join(loaded.err_value)
    elif annotation is not UNDECLARED:
        yield from _changes(value, loaded.ok_value, "$")
    elif b"null" in data:
        yield from _non_finite(value, "$")


def _non_finite(value: object, path: str) -> Iterator[str]:
    if isinstance(value, float) and not math.isfinite(value):
        yield f"{path}: JSON has no {value}"
    for step, part in (_parts(value) or {}).items():
        yield from _non_finite(part, path + step)


def _changes(saved: object, loaded: object, path: str) -> Iterator[str]:
    if saved == loaded:
        return
    # Unequal is not yet changed: a class may compare by identity.
    before, after = _parts(saved), _parts(loaded)
    if (
        before is None
        or after is None
        or before.keys() != after.keys()
        or _changed_type(saved, loaded)
    ):
        yield f"{path}: {reprlib.repr(saved)} would load as {reprlib.repr(loaded)}"
    else:
        for step, part in before.items():
            yield from _changes(part, after[step], path + step)


def _changed_type(saved: object, loaded: object) -> bool:
    # A tuple that comes back as a list has lost nothing worth failing a save for.
    both_sequences = isinstance(saved, list | tuple) and isinstance(loaded, list | tuple)
    return type(saved) is not type(loaded) and not both_sequences


def _parts(value: Any) -> dict[str, object] | None:
    """What a value is made of, by the step of a path that leads there; None for a leaf."""
    if isinstance(value, Mapping):
        return {f"[{key!r}]": part for key, part in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return {f"[{index}]": part for index, part in enumerate(value)}
    names = field_names(type(value))
    return None if names is None else {f".{name}": getattr(value, name, None) for name in names}


def field_names(kind: Any) -> list[str] | None:
    """Those of an attrs class, a dataclass, a Struct or a pydantic model, and else None."""
    if attrs.has(kind):
        return [field.name for field in attrs.fields(kind)]
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if issubclass(kind, msgspec.Struct):
        return list(kind.__struct_fields__)
    return list(kind.model_fields) if hasattr(kind, "model_fields") else None
