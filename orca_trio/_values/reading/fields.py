"""Things that have named fields: five kinds of class, and a function's parameters."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import attrs
import msgspec

from ..secrecy import secret_variables
from .constraints import is_field_info
from .encoding import UNWRITABLE, as_json_data
from .readers import (
    ChoiceReader,
    Definitions,
    Misfit,
    Reader,
    TupleReader,
    docstring_of,
    expect,
    with_users_checks,
)

REQUIRED: Any = object()
"""The default of a field that has none."""

_UNSEEN: Any = object()
"""The default of a field that may be left out, when there is no one value to show for it."""

_TAG = ""
"""The name of the field that holds a msgspec tag, which is no attribute."""


@attrs.frozen
class Field:
    """One field of a class, or one parameter of a function."""

    name: str
    annotation: Any
    default: Any = REQUIRED
    """It is only shown: whoever owns the field applies it."""
    key: str = attrs.Factory(lambda self: self.name, takes_self=True)
    """Its name in JSON."""
    fill: Callable[[], Any] | None = None
    """Makes the default, when that is in a `pydantic.Field`, which the owner cannot apply."""

    def with_field_info(self) -> Field:
        """The field as any `pydantic.Field` describes it, in its annotation or as its default."""
        field = self
        if is_field_info(self.default):
            field = Field(self.name, Annotated[self.annotation, self.default], key=self.key)
        for info in filter(is_field_info, getattr(field.annotation, "__metadata__", ())):
            if isinstance(alias := info.validation_alias or info.alias, str):
                field = attrs.evolve(field, key=alias)
            if field.default is REQUIRED and not info.is_required():
                default = _made_by(info.default_factory) if info.default_factory else info.default
                fill = functools.partial(info.get_default, call_default_factory=True)
                field = attrs.evolve(field, default=default, fill=fill)
        return field


@attrs.frozen
class Layout:
    """The fields of one class or function, and how to make a value from them."""

    fields: Sequence[Field]
    build: Callable[[dict[str, Any]], Any]
    """Is given the fields that were present, by name."""
    about: Mapping[str, str] = attrs.field(factory=dict)
    """The schema's `title` and `description`."""
    closed: bool = False
    """Whether a key or an item that is no field is an error."""
    as_array: bool = False


class FieldsReader(Reader):
    """Reads by a `Layout`."""

    def __init__(self, layout: Layout, reader_for: Callable[[Any], Reader]) -> None:
        self._layout = layout
        fields = [field.with_field_info() for field in layout.fields]
        self._fields = [(field, reader_for(field.annotation)) for field in fields]
        # If a union tries the wrong member, its tag is the most telling thing to complain of.
        tags_first = sorted(self._fields, key=lambda f: not isinstance(f[1], ChoiceReader))
        self._steps = [
            (f.key, f.name, reader.unchanged, reader, f.default is REQUIRED and f.name != _TAG)
            for f, reader in tags_first
        ]
        self._names, self._keys = [f.name for f in fields], {f.key for f in fields}
        self._is_in_order = self._names == [field.name for field, _ in tags_first]
        self._build = self._fill_and_build if any(f.fill for f in fields) else layout.build
        self._required = [field.key for field in fields if field.default is REQUIRED]
        self._as_tuple = TupleReader([reader for _, reader in self._fields], len(self._required))

    def read(self, data: Any) -> Any:
        values = self._read_array(data) if self._layout.as_array else self._read_object(data)
        values.pop(_TAG, None)
        return with_users_checks(self._build, values)

    def _fill_and_build(self, values: dict[str, Any]) -> Any:
        for field, _ in self._fields:
            if field.fill is not None and field.name not in values:
                values[field.name] = field.fill()
        return self._layout.build(values)

    def _read_array(self, data: Any) -> dict[str, Any]:
        if isinstance(data, list) and not self._layout.closed:
            data = data[: len(self._fields)]
        return dict(zip(self._names, self._as_tuple.read(data), strict=False))

    def _read_object(self, data: Any) -> dict[str, Any]:
        if type(data) is not dict:
            expect(dict, data)
        if self._layout.closed and (extra := data.keys() - self._keys):
            raise Misfit.here(f"Object contains unknown field `{min(extra)}`")
        # A union tries each member, so a wrong one must fail before it reads a subtree. Otherwise
        # the time would double with each level of a recursive type.
        values, subtrees = {}, []
        for key, name, unchanged, reader, is_needed in self._steps:
            if key not in data:
                if is_needed:
                    raise Misfit.missing(key)
            elif type(part := data[key]) in unchanged:
                values[name] = part
            elif isinstance(part, (dict, list)):
                values[name] = None  # holds its place in the order
                subtrees.append((key, name, reader))
            else:
                values[name] = reader.read_at(key, part)
        for key, name, reader in subtrees:
            values[name] = reader.read_at(key, data[key])
        if self._is_in_order:
            return values
        return {name: values[name] for name in self._names if name in values}

    def describe(self, definitions: Definitions) -> dict[str, Any]:
        if self._layout.as_array:
            return {**self._layout.about, **self._as_tuple.describe(definitions)}
        properties = {
            field.key: reader.describe(definitions) | _shown_default(field)
            for field, reader in self._fields
        }
        closed = {"additionalProperties": False} if self._layout.closed else {}
        schema = {"type": "object", "properties": properties, "required": self._required}
        return {**self._layout.about, **schema, **closed}


def _shown_default(field: Field) -> dict[str, Any]:
    with contextlib.suppress(*UNWRITABLE):
        default = as_json_data(field.default)
        is_infinite = default is None and isinstance(field.default, float)  # JSON has only null
        if not (is_infinite or _holds_a_secret(field.name, default)):
            return {"default": default}
    return {}


def _holds_a_secret(name: str, data: object) -> bool:
    """In `token: str = os.environ["TOKEN"]`, the default is not for the model to see."""
    if isinstance(data, dict):
        return any(_holds_a_secret(f"{name}_{key}", part) for key, part in data.items())
    if isinstance(data, list):
        return any(_holds_a_secret(name, part) for part in data)
    return isinstance(data, str) and bool(secret_variables({name: data}))


def _made_by(factory: Any) -> Any:
    """The default to show. Any other factory may give something new each time."""
    return factory() if factory in (list, dict, set, frozenset, tuple) else _UNSEEN


def has_fields(cls: type) -> bool:
    """Whether `layout_of` knows this kind of class."""
    return (
        issubclass(cls, msgspec.Struct)
        or dataclasses.is_dataclass(cls)
        or attrs.has(cls)
        or _is_typed_dict(cls)
        or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    )


def _is_typed_dict(cls: type) -> bool:
    # `typing.is_typeddict` does not know the one from typing_extensions.
    return issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def layout_of(cls: Any, hints: Mapping[str, Any]) -> Layout:
    """The layout of a class, given the type of each of its fields."""
    about = {"title": cls.__name__, **docstring_of(cls)}
    if issubclass(cls, msgspec.Struct):
        config = cls.__struct_config__
        fields = list(_struct_fields(cls, hints))
        closed, as_array = config.forbid_unknown_fields, config.array_like
        return Layout(fields, lambda values: cls(**values), about, closed, as_array)
    if _is_typed_dict(cls):
        return Layout([_key_of(cls, name, hint) for name, hint in hints.items()], dict, about)
    if issubclass(cls, tuple):
        named: Any = cls
        defaults = named._field_defaults
        fields = [Field(n, hints.get(n, Any), defaults.get(n, REQUIRED)) for n in named._fields]
        return Layout(fields, lambda values: named(**values), about, closed=True, as_array=True)
    slots = list(_attrs_defaults(cls) if attrs.has(cls) else _dataclass_defaults(cls))
    fields = [Field(name, hints.get(name, Any), _shown(default)) for name, default in slots]
    return Layout(fields, _builder(cls, slots), about)


def _struct_fields(cls: Any, hints: Mapping[str, Any]) -> Iterator[Field]:
    if (config := cls.__struct_config__).tag_field is not None:
        yield Field(_TAG, Literal[config.tag], key=config.tag_field)
    names = zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True)
    missing = len(cls.__struct_fields__) - len(cls.__struct_defaults__)
    defaults = [msgspec.NODEFAULT] * missing + list(cls.__struct_defaults__)
    for (name, key), default in zip(names, defaults, strict=True):
        if type(default).__module__.startswith("msgspec") and hasattr(default, "factory"):
            default = _made_by(default.factory)
        yield Field(name, hints[name], REQUIRED if default is msgspec.NODEFAULT else default, key)


def _key_of(cls: Any, name: str, hint: Any) -> Field:
    # Where annotations are strings, `__required_keys__` has not seen these marks.
    mark = typing.get_origin(hint.__origin__ if typing.get_origin(hint) is Annotated else hint)
    required = name in cls.__required_keys__ and mark is not typing.NotRequired
    return Field(name, hint, REQUIRED if required or mark is typing.Required else _UNSEEN)


def _attrs_defaults(cls: Any) -> Iterator[tuple[str, Any]]:
    for field in attrs.fields(cls):
        yield field.name, REQUIRED if field.default is attrs.NOTHING else field.default


def _dataclass_defaults(cls: Any) -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(cls):
        if field.default_factory is not dataclasses.MISSING:
            yield field.name, attrs.Factory(field.default_factory)
        else:
            yield field.name, REQUIRED if field.default is dataclasses.MISSING else field.default


_FACTORY: Any = attrs.Factory  # a class, though its stub says that it is a function


def _shown(default: Any) -> Any:
    return _made_by(default.factory) if isinstance(default, _FACTORY) else default


def _builder(cls: Any, slots: Sequence[tuple[str, Any]]) -> Callable[[dict[str, Any]], Any]:
    """A function that sets the fields and runs the class's checks, as msgspec does for the stores.

    `__init__` is passed over, since it need not take the fields, and converters expect raw values.
    """
    is_attrs, assign = attrs.has(cls), object.__setattr__
    begin = getattr(cls, "__attrs_pre_init__", None) if is_attrs else None
    has_validators = is_attrs and any(field.validator is not None for field in attrs.fields(cls))
    finish = getattr(cls, "__attrs_post_init__" if is_attrs else "__post_init__", None)

    def build(values: dict[str, Any]) -> Any:
        instance = cls.__new__(cls)
        if begin:
            begin(instance)
        for name, default in slots:
            assign(instance, name, values[name] if name in values else _value_of(default, instance))
        if has_validators:
            attrs.validate(instance)
        if finish:
            finish(instance)
        return instance

    return build


def _value_of(default: Any, instance: object) -> Any:
    if not isinstance(default, _FACTORY):
        return default
    return default.factory(instance) if default.takes_self else default.factory()
