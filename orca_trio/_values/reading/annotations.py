"""Chooses the reader for an annotation."""

from __future__ import annotations

import collections
import dataclasses
import enum
import sys
import types
import typing
from collections import abc
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec

from .constraints import ConstrainedReader, is_for_pydantic, needs_pydantic, unpacked
from .encoding import TEXT_FORMATS
from .fields import FieldsReader, Layout, has_fields, layout_of
from .readers import (
    ChoiceReader,
    CollectionReader,
    MappingReader,
    NamedReader,
    PydanticReader,
    Reader,
    ScalarReader,
    TaggedReader,
    TextReader,
    TupleReader,
    UnionReader,
)

# The class to build for each container that an annotation may name.
_COLLECTIONS: abc.Mapping[Any, type] = {
    **dict.fromkeys([list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable], list),
    **dict.fromkeys([set, abc.Set, abc.MutableSet], set),
    frozenset: frozenset,
    collections.deque: collections.deque,
}
_MAPPINGS: abc.Mapping[Any, type] = {
    **dict.fromkeys([dict, abc.Mapping, abc.MutableMapping], dict),
    collections.OrderedDict: collections.OrderedDict,
}
_QUALIFIERS = ("Final", "Required", "NotRequired", "ReadOnly")


def reader_for(annotation: Any) -> Reader:
    """The reader of a type, or of a `Layout`. Raises TypeError if JSON cannot hold the type."""
    try:
        return _Chooser().choose(annotation)
    except NameError as error:
        raise TypeError(f"an annotation cannot be resolved: {error}") from None


class _Chooser:
    """Remembers the classes and aliases that it has met, so that a recursive type ends."""

    def __init__(self) -> None:
        self._named: list[tuple[Any, NamedReader]] = []  # an annotation need not be hashable

    def choose(self, annotation: Any) -> Reader:
        annotation = _unwrapped(annotation)
        origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if isinstance(annotation, Layout):
            return FieldsReader(annotation, self.choose)
        if origin is Annotated:
            return self._annotated(arguments[0], list(unpacked(arguments[1:])))
        if origin in (typing.Union, types.UnionType):
            return self._union(arguments)
        if origin is Literal:
            return ChoiceReader(arguments)
        if _is_alias(origin):
            return self._once(annotation, lambda: self.choose(_meaning_of(origin, arguments)))
        if not isinstance(origin, type):
            raise TypeError(f"{annotation!r} is not a type that JSON can hold")
        return self._container(annotation, origin, arguments) or self._class(annotation, origin)

    def _annotated(self, inner: Any, metadata: list[Any]) -> Reader:
        if not any(map(needs_pydantic, metadata)):
            return ConstrainedReader(self.choose(inner), metadata)
        theirs = Annotated[(inner, *filter(is_for_pydantic, metadata))]
        ours = [item for item in metadata if not is_for_pydantic(item)]
        return ConstrainedReader(PydanticReader.of(theirs), ours)

    def _union(self, members: tuple[Any, ...]) -> Reader:
        present = [each for each in members if each not in (types.NoneType, msgspec.UnsetType)]
        tags = [_tag_field_of(member) for member in present]
        has_rival_tags = len(tags) - tags.count(None) > 1
        named = []
        for member, tag in zip(present, tags, strict=True):
            reader = self.choose(member)
            named.append(
                (_name_of(member), TaggedReader(reader, tag) if tag and has_rival_tags else reader)
            )
        return UnionReader(named, types.NoneType in members) if named else ScalarReader(None)

    def _container(self, annotation: Any, origin: type, inside: tuple[Any, ...]) -> Reader | None:
        if origin in _COLLECTIONS:
            return CollectionReader(_COLLECTIONS[origin], self.choose(inside[0] if inside else Any))
        if origin in _MAPPINGS:
            return MappingReader(_MAPPINGS[origin], *map(self.choose, inside or (Any, Any)))
        if origin is not tuple:
            return None
        if inside[-1:] == (...,) or not hasattr(annotation, "__args__"):
            return CollectionReader(tuple, self.choose(inside[0] if inside else Any))
        return TupleReader([self.choose(member) for member in inside], len(inside))

    def _class(self, annotation: Any, cls: type) -> Reader:
        if any(hasattr(cls, mark) for mark in ("model_validate_json", "__pydantic_validator__")):
            return PydanticReader.of(annotation)
        if issubclass(cls, enum.Enum):
            return ChoiceReader(list(dict.fromkeys(cls.__members__.values())), cls)
        if has_fields(cls):
            return self._once(annotation, lambda: self.choose(layout_of(cls, _hints(annotation))))
        if format := next((f for base, f in TEXT_FORMATS.items() if issubclass(cls, base)), None):
            return TextReader(cls, format)
        if not isinstance(msgspec.inspect.type_info(cls), msgspec.inspect.CustomType):
            return ScalarReader(cls)
        if hasattr(cls, "__get_pydantic_core_schema__"):
            return PydanticReader.of(annotation)
        raise TypeError(f"{annotation!r} has no JSON Schema")

    def _once(self, annotation: Any, choose: abc.Callable[[], Reader]) -> Reader:
        for met, reader in self._named:
            if met == annotation:
                return reader
        self._named.append((annotation, reader := NamedReader(_name_of(annotation))))
        reader.inner = choose()
        return reader


def _unwrapped(annotation: Any) -> Any:
    """The annotation without what only a type checker cares about."""
    if isinstance(annotation, TypeVar):
        return _unwrapped(annotation.__bound__ or Any)
    if isinstance(annotation, typing.NewType):
        return _unwrapped(annotation.__supertype__)
    if getattr(get_origin(annotation) or annotation, "_name", None) in _QUALIFIERS:
        return _unwrapped(next(iter(get_args(annotation)), Any))
    if annotation is None:
        return types.NoneType
    if annotation is typing.LiteralString:
        return str
    return Any if annotation is object else annotation


def _class_of(annotation: Any) -> Any:
    """The annotation without its metadata and its type arguments."""
    if get_origin(annotation) is Annotated:
        return _class_of(annotation.__origin__)
    return get_origin(annotation) or annotation


def _name_of(annotation: Any) -> str:
    return str(getattr(_class_of(annotation), "__name__", None) or "Literal")


def _tag_field_of(annotation: Any) -> str | None:
    config = getattr(_class_of(annotation), "__struct_config__", None)
    return None if config is None else config.tag_field


def _is_alias(annotation: object) -> bool:
    return type(annotation).__name__ == "TypeAliasType"  # typing's, or typing_extensions'


def _meaning_of(alias: Any, arguments: tuple[Any, ...]) -> Any:
    holder = types.SimpleNamespace(__annotations__={"value": alias.__value__})
    module = getattr(sys.modules.get(alias.__module__), "__dict__", {})
    hints = typing.get_type_hints(holder, module, {alias.__name__: alias}, include_extras=True)
    return _substituted(hints["value"], dict(zip(alias.__type_params__, arguments, strict=False)))


def _hints(annotation: Any) -> dict[str, Any]:
    """The type of each field of a class, with the arguments of a generic one filled in."""
    cls = get_origin(annotation) or annotation
    # A class that is local to a function can at least find itself, and the classes inside it.
    scope = {each.__name__: each for each in getattr(cls, "__type_params__", ())}
    for base in reversed(cls.__mro__[:-1]):
        scope |= {name: each for name, each in vars(base).items() if isinstance(each, type)}
    hints = typing.get_type_hints(cls, localns={**scope, cls.__name__: cls}, include_extras=True)
    if any(isinstance(hint, dataclasses.InitVar) for hint in hints.values()):
        raise TypeError(f"{cls.__name__} has an InitVar, which JSON cannot hold")
    bindings = dict(_bindings(annotation))
    # A field's variables are those of the class that declares it. A TypedDict lists the fields of
    # its bases as its own, so there the furthest base that has a field is the one.
    declarers = bindings if issubclass(cls, dict) else reversed(cls.__mro__)
    bound = {
        name: bindings.get(base, {})
        for base in declarers
        for name in getattr(base, "__annotations__", ())
    }
    return {name: _substituted(hint, bound.get(name, {})) for name, hint in hints.items()}


def _bindings(annotation: Any) -> abc.Iterator[tuple[Any, dict[Any, Any]]]:
    """The class and each of its bases, with what its type variables stand for."""
    cls = get_origin(annotation) or annotation
    bound = dict(zip(getattr(cls, "__parameters__", ()), get_args(annotation), strict=False))
    yield cls, bound
    for base in vars(cls).get("__orig_bases__", getattr(cls, "__bases__", ())):
        if isinstance(origin := get_origin(base) or base, type) and origin is not typing.Generic:
            yield from _bindings(_substituted(base, bound))


def _substituted(hint: Any, bound: abc.Mapping[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return bound.get(hint, hint)
    variables = getattr(hint, "__parameters__", ()) if bound and get_origin(hint) else ()
    return hint[tuple(bound.get(each, each) for each in variables)] if variables else hint
