"""The readers of scalars, containers and unions, and of what pydantic reads for us."""

from __future__ import annotations

import abc
import contextlib
import datetime
import enum
import inspect
import itertools
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import msgspec

from ..json_schemas import any_of, map_references, type_of_choices
from .encoding import ENCODER, UNWRITABLE, as_json_data

MAX_ISSUES = 20

# msgspec gives these a format only when it demands a time zone, and nothing else says what to send.
_SCALAR_SCHEMAS: Mapping[Any, Mapping[str, str]] = {
    datetime.datetime: {"format": "date-time"},
    datetime.time: {"format": "time"},
}
_KINDS: Mapping[type, str] = {
    list: "array",
    dict: "object",
    type(None): "null",
    msgspec.Raw: "float",
}
_PLAIN: frozenset[type] = frozenset({str, int, bool, type(None)})


class Misfit(ValueError):
    """The data does not fit. Each issue is a path from the reader's data, and the problem there."""

    def __init__(self, *issues: tuple[str, str]) -> None:
        super().__init__("the data does not fit")
        self.issues = issues[:MAX_ISSUES]

    @classmethod
    def here(cls, problem: str) -> Misfit:
        """A problem with the data as a whole."""
        return cls(("", problem))

    @classmethod
    def missing(cls, key: str) -> Misfit:
        """The data is an object that lacks this key."""
        return cls.here(f"Object missing required field `{key}`")

    def move_under(self, step: int | str) -> None:
        """Have the paths start from the container that has the data at this index or key."""
        start = path_of([step])
        self.issues = tuple([(start + path, why) for path, why in self.issues])


def with_users_checks(function: Callable[[Any], Any], argument: object) -> Any:
    """Call what runs a type's own checks, which may raise anything, as an `assert` does."""
    try:
        return function(argument)
    except Misfit:
        raise
    except Exception as error:
        if callable(details := getattr(error, "errors", None)):  # pydantic's has paths
            raise Misfit(*((path_of(item["loc"]), item["msg"]) for item in details())) from error
        named = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
        raise Misfit.here(f"{named}{error}") from error


def path_of(steps: Sequence[int | str]) -> str:
    """Indexes and keys, as in `[0].name`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)


def expect(kind: type, data: object) -> None:
    """Raise `Misfit` unless the data is a JSON value of this kind."""
    if not isinstance(data, kind):
        raise Misfit.here(f"Expected `{_json_name(kind)}`, got `{_json_name(type(data))}`")


def _json_name(kind: type) -> str:
    return _KINDS.get(kind, kind.__name__)


def docstring_of(cls: type) -> dict[str, str]:
    """A class's docstring as a schema's `description`, unless Python made it up."""
    text = inspect.cleandoc(cls.__doc__ or "")
    made_up = text.startswith(f"{cls.__name__}(") or text in ("", "An enumeration.")
    return {} if made_up else {"description": text}


class Definitions:
    """The `$defs` of one schema, in which different types of one name get different names."""

    def __init__(self) -> None:
        self.schemas: dict[str, Any] = {}
        self._names: dict[Reader, str] = {}

    def refer_to(self, reader: Reader, name: str, describe: Callable[[], Any]) -> dict[str, Any]:
        """A reference to the reader's schema, which is written the first time."""
        if reader not in self._names:
            name = self._names[reader] = next(
                name + suffix for suffix in _suffixes() if name + suffix not in self.schemas
            )
            self.schemas[name] = None  # holds the name while the types inside it choose theirs
            self.schemas[name] = describe()
        return {"$ref": f"#/$defs/{self._names[reader]}"}

    def adopt(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        """Take over the `$defs` of a schema that was written elsewhere, and return the rest."""
        suffixes = _suffixes()
        while True:
            rest = _with_suffix(schema, next(suffixes))
            theirs = rest.pop("$defs")
            if all(self.schemas.get(name, part) == part for name, part in theirs.items()):
                self.schemas |= theirs
                return rest


def _suffixes() -> Iterator[str]:
    return itertools.chain([""], map(str, itertools.count(2)))


def _with_suffix(schema: Mapping[str, Any], suffix: str) -> dict[str, Any]:
    renamed = map_references(schema, lambda to: to + suffix if to.startswith("#/$defs/") else to)
    parts = renamed.get("$defs", {})
    return {**renamed, "$defs": {name + suffix: part for name, part in parts.items()}}


class Reader(abc.ABC):
    """Reads and describes one type."""

    unchanged: frozenset[type] = frozenset()
    """The types of data that `read` gives back as it is, so that a container can skip the call."""

    @abc.abstractmethod
    def read(self, data: Any) -> Any:
        """The value that JSON data stands for. Raises `Misfit`."""

    @abc.abstractmethod
    def describe(self, definitions: Definitions) -> dict[str, Any]:
        """The JSON Schema of the data. Raises TypeError if there is none."""

    def read_at(self, step: int | str, data: Any) -> Any:
        """Like `read`, for the data at one index or key of its container."""
        try:
            return self.read(data)
        except Misfit as misfit:
            misfit.move_under(step)
            raise


class ScalarReader(Reader):
    """What msgspec reads unaided: numbers, strings, bytes, dates, UUIDs, decimals and `Any`."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation
        self._decoder = msgspec.json.Decoder(annotation)
        self.unchanged = _PLAIN if annotation is Any else _PLAIN & {annotation}

    def read(self, data: Any) -> Any:
        if type(data) is self._annotation or type(data) in self.unchanged:
            return data
        try:
            return self._decoder.decode(ENCODER.encode(data))
        except msgspec.ValidationError as error:
            raise Misfit.here(str(error)) from None

    def describe(self, definitions: Definitions) -> dict[str, Any]:
        extra = _SCALAR_SCHEMAS.get(self._annotation, {})
        return {**definitions.adopt(msgspec.json.schema(self._annotation)), **extra}


@attrs.frozen(eq=False)
class TextReader(Reader):
    """A class that is made from a string, such as `Path`."""

    _cls: type
    _format: str

    def read(self, data: Any) -> Any:
        expect(str, data)
        return with_users_checks(self._cls, data)

    def describe(self, definitions: Definitions) -> dict[str, Any]:
        return {"type": "string", "format": self._format}


class ChoiceReader(Reader):
    """A `Literal` or an enum."""

    def __init__(self, choices: Sequence[Any], cls: type[enum.Enum] | None = None) -> None:
        self._choices = [(as_json_data(choice), choice) for choice in choices]
        self._cls = cls
        self._by_text = {text: each for text, each in self._choices[::-1] if type(text) is str}
        self._offered = ", ".join(repr(written) for written, _ in self._choices)

    def read(self, data: Any) -> Any:
        if type(data) is str and data in self._by_text:
            return self._by_text[data]
        if isinstance(data, msgspec.Raw):
            data = float(bytes(data))
        for written, choice in self._choices:
            if written == data and isinstance(written, bool) == isinstance(data, bool):
                return choice
        if self._cls is not None and type(data) in (int, str):
            with contextlib.suppress(ValueError, TypeError):  # flags combine; `_missing_` may help
                return self._cls(data)
        given = reprlib.repr(data)
        raise Misfit.here(f"Invalid enum value {given}; expected one of {self._offered}")

    def describe(self, definitions: Definitions) -> dict[str, Any]:
        choices = [written for written, _ in self._choices]
        about = {} if self._cls is None else docstring_of(self._cls)
        return {"type": type_of_choices(choices), "enum": choices, **about}


@attrs.frozen(eq=False)
class PydanticReader(Reader):
    """A pydantic model, or any annotation that takes pydantic to check."""

    _validate_json: Callable[[bytes], Any]
    _json_schema: Callable[[], dict[str, Any]]

    @classmethod
    def of(cls, annotation: Any) -> PydanticReader:
        """Raises TypeError if pydantic cannot read the type."""
        if isinstance(annotation, type) and hasattr(annotation, "model_validate_json"):
            model: Any = annotation
            return cls(model.model_validate_json, lambda: model.model_json_schema())
        with _as_type_error():
            import pydantic

            adapter = pydantic.TypeAdapter(annotation)
        return cls(adapter.validate_json, adapter.json_schema)

    def read(self, data: Any) -> Any:
        return with_users_checks(self._validate, data)

    def _validate(self, data: Any) -> Any:
        return self._validate_json(ENCODER.encode(data))

    def describe(self, definitions: Definitions) -> dict[str, Any]:
        with _as_type_error():
            return definitions.adopt(self._json_schema())


@contextlib.contextmanager
def _as_type_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # what pydantic's errors derive from differs between its versions
        raise TypeError(str(error)) from error


@attrs.frozen(eq=False)
class CollectionReader(Reader):
    """A list, a set, or a tuple of any length."""

    _cls: type
    _item: Reader

    def read(self, data: Any) -> Any:
        expect(list, data)
        read, unchanged, items = self._item.read, self._item.unchanged, []
        try:
            for item in data:
                items.append(item if type(item) in unchanged else read(item))
        except Misfit as misfit:
            misfit.move_under(len(items))
            raise
        return with_users_checks(self._cls, items)  # a set hashes them

    def describe(self, definitions: Definitions) -> dict[str, Any]:
        unique = {"uniqueItems": True} if self._cls in (set, frozenset) else {}
        return {"type": "array", "items": self._item.describe(definitions), **unique}


@attrs.frozen(eq=False)
class TupleReader(Reader):
    """A tuple with a type for each place, of which the first `required` must be filled."""

    _items: Sequence[Reader]
    _required: int

    def read(self, data: Any) -> tuple[Any, ...]:
        expect(list, data)
        if not self._required <= len(data) <= len(self._items):
            lengths = " to ".join(map(str, sorted({self._required, len(self._items)})))
            raise Misfit.here(f"Expected `array` of length {lengths}, got {len(data)}")
        return tuple(self._items[index].read_at(index, item) for index, item in enumerate(data))

    def describe(self, definitions: Definitions) -> dict[str, Any]:
        members = [item.describe(definitions) for item in self._items]
        inside: dict[str, Any] = {"prefixItems": members} if members else {"items": {}}
        return {"type": "array", **inside, "minItems": self._required, "maxItems": len(members)}


@attrs.frozen(eq=False)
class MappingReader(Reader):
    """A dict with free keys."""

    _cls: type
    _key: Reader
    _value: Reader

    def read(self, data: Any) -> Any:
        expect(dict, data)
        pairs = [(self._read_key(key), self._value.read_at(key, data[key])) for key in data]
        return with_users_checks(self._cls, pairs)

    def _read_key(self, key: str) -> Any:
        try:
            return self._key.read_at(key, key)
        except Misfit as misfit:
            try:  # JSON has only strings for keys, so a number comes in quotes
                return self._key.read_at(key, msgspec.json.decode(key, type=int | float))
            except msgspec.DecodeError:
                raise misfit from None

    def describe(self, definitions: Definitions) -> dict[str, Any]:
        schema: dict[str, Any] = {"type": "object"}
        keys = self._key.describe(definitions)
        if keys.get("type") == "string" and len(keys) > 1:
            schema["propertyNames"] = keys
        elif keys.get("type") == "integer":
            schema["propertyNames"] = {"pattern": "^-?[0-9]+$"}
        if values := self._value.describe(definitions):
            schema["additionalProperties"] = values
        return schema


class UnionReader(Reader):
    """A union. Of several members that fit, it takes the one that keeps most of the data.

    So a class whose fields all have defaults does not swallow the objects meant for another.
    """

    def __init__(self, members: Sequence[tuple[str, Reader]], optional: bool) -> None:
        """Each member comes with its name. None is not among them."""
        self._members, self._optional = members, optional
        # No value keeps more of the data than the data itself. But the first member wins a tie,
        # so one that could make something else of a string, as an enum does, ends the list.
        unchanged = {type(None)} if optional else set[type]()
        for _, member in members:
            if not member.unchanged:
                break
            unchanged |= member.unchanged
        self.unchanged = frozenset(unchanged)

    def read(self, data: Any) -> Any:
        if type(data) in self.unchanged:
            return data
        if len(self._members) == 1:
            return self._members[0][1].read(data)
        fitting, misses = [], []
        for name, member in self._members:
            try:
                fitting.append(member.read(data))
            except Misfit as misfit:
                misses.append((name, misfit.issues))
        if not fitting:
            issues = [(path, f"{why} (as {name})") for name, each in misses for path, why in each]
            raise Misfit(*sorted(issues, key=lambda issue: -len(issue[0])))  # nearest misses first
        return fitting[0] if len(fitting) == 1 else min(fitting, key=_distance_from(data))

    def describe(self, definitions: Definitions) -> dict[str, Any]:
        members = [member.describe(definitions) for _, member in self._members]
        return dict(any_of([*members, {"type": "null"}] if self._optional else members))


@attrs.frozen(eq=False)
class TaggedReader(Reader):
    """A msgspec struct that only its tag tells from others. Alone, it could do without the tag."""

    _inner: Reader
    _tag_field: str

    def read(self, data: Any) -> Any:
        if isinstance(data, dict) and self._tag_field not in data:
            raise Misfit.missing(self._tag_field)
        return self._inner.read(data)

    def describe(self, definitions: Definitions) -> dict[str, Any]:
        return self._inner.describe(definitions)


def _distance_from(data: object) -> Callable[[object], tuple[int, int]]:
    """A measure of a value: how many parts of the data it has lost, then how many it has added."""
    given = set(_outline(data))

    def distance(value: object) -> tuple[int, int]:
        try:
            kept = set(_outline(as_json_data(value)))
        except UNWRITABLE:
            kept = set()
        return len(given - kept), len(kept - given)

    return distance


def _outline(data: object, path: tuple[object, ...] = ()) -> Iterator[tuple[object, ...]]:
    """The place and the JSON type of each part of the data."""
    yield *path, _json_name(type(data))
    if isinstance(data, dict | list):
        for step, part in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _outline(part, (*path, step))


class NamedReader(Reader):
    """A class or a type alias. It exists before the readers inside it, which may refer to it."""

    inner: Reader

    def __init__(self, name: str) -> None:
        self._name = name

    def read(self, data: Any) -> Any:
        return self.inner.read(data)

    def describe(self, definitions: Definitions) -> dict[str, Any]:
        return definitions.refer_to(self, self._name, lambda: self.inner.describe(definitions))
