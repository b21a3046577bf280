"""Between Python types and JSON: the one codec for schemas, tool arguments and stored state."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from . import reading
from .errors import Err, Ok, Result
from .json_schemas import map_schemas, with_items
from .reading.encoding import DECODER, ENCODER

T = TypeVar("T")

UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
"""All that msgspec raises for text that it cannot decode."""


class Shape(Generic[T]):
    """Describes and checks one type. Raises TypeError for one that JSON cannot hold.

    Args:
        annotation: The type.
        saved: Whether it reads what a program saved, and not what a model wrote. Then msgspec reads
            each type that it can, which is many times faster, and a bound that only pydantic or
            annotated-types states cannot lock a program out of its own data.
    """

    def __init__(self, annotation: type[T] | Any, *, saved: bool = False) -> None:
        self._annotation = annotation
        self._decode = (_msgspec_decoder(annotation) if saved else None) or self._decoder()

    @functools.cached_property
    def _reader(self) -> reading.Reader:
        return reading.reader_for(self._annotation)

    def _decoder(self) -> Callable[[bytes | str], Any]:
        read = self._reader.read
        return lambda data: read(DECODER.decode(data))

    @functools.cached_property
    def json_schema(self) -> dict[str, Any]:
        """The JSON Schema, with its root spelled out. Raises TypeError if JSON cannot say it."""
        definitions = reading.Definitions()
        schema = _with_root_inlined(self._reader.describe(definitions), definitions.schemas)
        return dict(map_schemas(schema, with_items))

    def decode(self, data: bytes | str) -> Result[T, tuple[str, ...]]:
        """Build the value from JSON text, or say what is wrong, as `$.path: problem`."""
        try:
            return Ok(self._decode(data))
        except (reading.Misfit, *UNREADABLE) as error:
            return Err(_issues(error))
        except Exception as error:  # the type's own checks may raise anything, as `assert` does
            return Err((f"$: {type(error).__name__}: {error}",))


def shape_of(annotation: Any, *, saved: bool = True) -> Shape[Any]:
    """The shared `Shape` of a type; building one costs far more than using it."""
    try:
        hash(annotation)
    except TypeError:  # `Annotated` may hold anything
        return Shape(annotation, saved=saved)
    # `A | B` equals `B | A`, but their order settles a tie.
    spelling = "" if type(annotation) is type else repr(annotation)
    return _cached_shape(annotation, spelling, saved)


@functools.lru_cache(maxsize=256)
def _cached_shape(annotation: Any, spelling: str, saved: bool) -> Shape[Any]:
    return Shape(annotation, saved=saved)


def encode_json(value: object) -> bytes:
    """The JSON text of a typed value. Raises TypeError if it has none."""
    return ENCODER.encode(value)


def encodable(text: str) -> str:
    """`text` without lone surrogates, as in an undecodable file name, which JSON cannot carry."""
    return text.encode(errors="replace").decode()


def _msgspec_decoder(annotation: Any) -> Callable[[bytes | str], Any] | None:
    reader = functools.cache(reading.reader_for)
    try:
        decoder = msgspec.json.Decoder(annotation, dec_hook=lambda cls, d: reader(cls).read(d))
    except TypeError:
        return None
    return decoder.decode


def _with_root_inlined(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    # Model APIs refuse a root that is only a `$ref`.
    if reference := schema.pop("$ref", None):
        name = reference.rpartition("/")[2]
        schema = {**definitions[name], **schema}
        if encode_json(reference) not in encode_json(definitions):
            del definitions[name]
    return {**schema, "$defs": definitions} if definitions else schema


def _issues(error: BaseException) -> tuple[str, ...]:
    problem, found, place = str(error).rpartition(" - at `")
    problem, path = (problem, place.rstrip("`")) if found else (place, "$")
    misfit = error if isinstance(error, reading.Misfit) else error.__cause__
    inside = misfit.issues if isinstance(misfit, reading.Misfit) else [("", problem)]
    return tuple(f"{path}{step}: {why}" for step, why in inside)
