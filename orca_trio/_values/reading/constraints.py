"""What `Annotated` says of a type, in the words of pydantic, annotated-types or msgspec."""

from __future__ import annotations

import decimal
import operator
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import msgspec

from ..json_schemas import with_remark
from .encoding import as_json_data
from .readers import Definitions, Misfit, Reader, with_users_checks

_WIDE = decimal.Context(prec=700)  # enough digits for the quotient of any two floats


@attrs.frozen
class _Test:
    """One kind of constraint."""

    passes: Callable[[Any, Any], object]
    """Is given the value and the constraint's argument."""
    wording: str
    keywords: Mapping[str, str] = attrs.field(factory=dict)
    """How a schema says it, for each JSON type that has a way."""


def _plain(value: Any) -> Any:
    return os.fspath(value) if hasattr(value, "__fspath__") else value


def _is_multiple(value: Any, step: Any) -> bool:
    if isinstance(value, float) or isinstance(step, float):  # in binary, 0.3 is no multiple of 0.1
        return not _WIDE.remainder(decimal.Decimal(str(value)), decimal.Decimal(str(step)))
    return not value % step


def _has_zone(value: Any, zone: Any) -> bool:
    if isinstance(zone, bool):
        return (value.tzinfo is not None) is zone
    # JSON carries an offset, and no zone's name.
    return value.tzinfo is not None and (
        isinstance(zone, str) or value.utcoffset() == zone.utcoffset(value)
    )


def _for_numbers(keyword: str) -> dict[str, str]:
    return {"integer": keyword, "number": keyword}


def _for_lengths(end: str) -> dict[str, str]:
    return {"string": f"{end}Length", "array": f"{end}Items", "object": f"{end}Properties"}


# The three libraries happen to agree on these names.
_TESTS = {
    "gt": _Test(operator.gt, "greater than {}", _for_numbers("exclusiveMinimum")),
    "ge": _Test(operator.ge, "at least {}", _for_numbers("minimum")),
    "lt": _Test(operator.lt, "less than {}", _for_numbers("exclusiveMaximum")),
    "le": _Test(operator.le, "at most {}", _for_numbers("maximum")),
    "multiple_of": _Test(_is_multiple, "a multiple of {}", _for_numbers("multipleOf")),
    "min_length": _Test(lambda v, n: len(v) >= n, "of length {} or more", _for_lengths("min")),
    "max_length": _Test(lambda v, n: len(v) <= n, "of length {} or less", _for_lengths("max")),
    "pattern": _Test(lambda v, p: re.search(p, v), "a match for {}", {"string": "pattern"}),
    "tz": _Test(_has_zone, "{}"),
    "func": _Test(lambda value, predicate: predicate(value), "accepted by {}"),
}
_NOTES = ("title", "description", "examples")


def is_field_info(value: object) -> bool:
    """Whether this is what `pydantic.Field` returns."""
    return isinstance(value, getattr(sys.modules.get("pydantic.fields"), "FieldInfo", ()))


def unpacked(metadata: Iterable[Any]) -> Iterator[Any]:
    """The metadata, with each group followed or replaced by the constraints in it."""
    for item in metadata:
        if is_field_info(item):
            yield item
            yield from unpacked(item.metadata)
        elif _library(item) != "pydantic" and hasattr(
            item, "__is_annotated_types_grouped_metadata__"
        ):
            yield from unpacked(item)
        else:
            yield item


def needs_pydantic(item: object) -> bool:
    """Whether only pydantic knows what this piece of metadata demands, as of a validator."""
    if hasattr(item, "__get_pydantic_core_schema__"):
        return True
    if _library(item) != "pydantic" or is_field_info(item):
        return False
    return getattr(item, "__dict__", {}).keys() != {"pattern"}


def is_for_pydantic(item: object) -> bool:
    """Whether to leave this piece to pydantic, when another beside it needs pydantic."""
    return not is_field_info(item) and (
        _library(item) in ("pydantic", "annotated_types") or needs_pydantic(item)
    )


def _library(item: object) -> str:
    return type(item).__module__.partition(".")[0]


class ConstrainedReader(Reader):
    """A type with bounds and descriptions. The bounds do not apply to None."""

    def __init__(self, inner: Reader, metadata: Sequence[Any]) -> None:
        self._inner = inner
        self._metadata = metadata
        self._bounds = [bound for item in metadata for bound in _bounds_in(item)]

    def read(self, data: Any) -> Any:
        value = self._inner.read(data)
        if value is not None:
            with_users_checks(self._check, value)
        return value

    def _check(self, value: Any) -> None:
        for name, argument in self._bounds:
            if not _TESTS[name].passes(value if name == "func" else _plain(value), argument):
                raise Misfit.here(f"must be {_in_words(name, argument)}")

    def describe(self, definitions: Definitions) -> dict[str, Any]:
        schema = self._inner.describe(definitions)
        for item in self._metadata:
            schema |= _notes_in(item)
        for name, argument in self._bounds:
            schema = _with_bound(schema, name, argument)
        return schema


def _bounds_in(item: Any) -> Iterator[tuple[str, Any]]:
    if is_field_info(item) or _library(item) not in ("pydantic", "annotated_types", "msgspec"):
        return
    for name in _TESTS:
        argument = getattr(item, name, None)
        if name == "tz" and type(item).__name__ == "Timezone" and argument in (None, ...):
            argument = argument is ...  # annotated-types' ways to say "without" and "with any"
        if argument is not None:
            yield name, argument


def _notes_in(item: Any) -> dict[str, Any]:
    if isinstance(text := getattr(item, "documentation", item), str):  # `Doc`, or a bare string
        return {"description": text}
    if not (is_field_info(item) or isinstance(item, msgspec.Meta)):
        return {}
    notes = {name: note for name in _NOTES if (note := getattr(item, name)) is not None}
    extra = getattr(item, "extra_json_schema", None) or getattr(item, "json_schema_extra", None)
    return dict(as_json_data({**notes, **extra} if isinstance(extra, dict) else notes))


def _with_bound(schema: dict[str, Any], name: str, argument: Any) -> dict[str, Any]:
    """The schema with a bound: as a keyword where its type has one, and else in words."""
    if "anyOf" in schema:
        return {**schema, "anyOf": [_with_bound(each, name, argument) for each in schema["anyOf"]]}
    if schema.get("type") == "null":
        return schema
    if name == "tz" and argument is False:  # the standard formats demand an offset
        schema = {**schema, "format": "local " + schema.get("format", "time")}
    keyword = _TESTS[name].keywords.get(str(schema.get("type")))
    if keyword is None or keyword in schema or "contentEncoding" in schema:
        return with_remark(schema, f"must be {_in_words(name, argument)}")
    written = argument.pattern if isinstance(argument, re.Pattern) else argument
    return {**schema, keyword: float(written) if isinstance(written, decimal.Decimal) else written}


def _in_words(name: str, argument: Any) -> str:
    if name == "tz":
        zone = "a time zone" if isinstance(argument, bool) else f"the time zone {argument}"
        return f"{'without' if argument is False else 'with'} {zone}"
    if name == "func":
        return _TESTS[name].wording.format(getattr(argument, "__qualname__", "its predicate"))
    return _TESTS[name].wording.format(getattr(argument, "pattern", argument))
