"""Between Python types and JSON: the one codec for schemas, tool arguments and stored state."""

from __future__ import annotations

import functools
from typing import Any, Generic, TypeVar

import msgspec

from .errors import Err, Ok, Result

T = TypeVar("T")

UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
"""All that msgspec raises for text that it cannot decode."""


class Shape(Generic[T]):
    """Describes and checks one type: anything msgspec knows, or a pydantic model at any depth."""

    def __init__(self, annotation: type[T] | Any) -> None:
        self._annotation = annotation
        self._decoder = msgspec.json.Decoder(annotation, dec_hook=_decode_model)

    @functools.cached_property
    def json_schema(self) -> dict[str, Any]:
        """The JSON Schema, with its root spelled out. Raises TypeError if JSON cannot say it."""
        definitions: dict[str, Any] = {}
        describe = functools.partial(_describe_model, definitions)
        schema = msgspec.json.schema(self._annotation, schema_hook=describe)
        return _with_root_inlined(schema, {**definitions, **schema.pop("$defs", {})})

    def decode(self, data: bytes | str) -> Result[T, tuple[str, ...]]:
        """Build the value from JSON text, or say what is wrong, as `$.path: problem`."""
        try:
            return Ok(self._decoder.decode(data))
        except UNREADABLE as error:
            return Err(_issues(error))
        except Exception as error:  # the type's own checks may raise anything, as `assert` does
            return Err((f"$: {type(error).__name__}: {error}",))


def shape_of(annotation: Any) -> Shape[Any]:
    """The shared `Shape` of a type; building one costs far more than using it."""
    return _cached_shape(annotation)


_cached_shape = functools.lru_cache(maxsize=256)(Shape[Any])


def encode_json(value: object) -> bytes:
    """The JSON text of a typed value. Raises TypeError if it has none."""
    return _ENCODER.encode(value)


def encodable(text: str) -> str:
    """`text` without lone surrogates, as in an undecodable file name, which JSON cannot carry."""
    return text.encode(errors="replace").decode()


def _encode_model(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


_ENCODER = msgspec.json.Encoder(enc_hook=_encode_model)


def _decode_model(annotation: Any, data: Any) -> Any:
    if hasattr(annotation, "model_validate_json"):
        return annotation.model_validate_json(encode_json(data))
    raise TypeError(f"{annotation!r} cannot be read from JSON")


def _describe_model(definitions: dict[str, Any], annotation: Any) -> dict[str, Any]:
    if not hasattr(annotation, "model_json_schema"):
        raise TypeError(f"{annotation!r} has no JSON Schema")
    schema: dict[str, Any] = annotation.model_json_schema()
    definitions.update(schema.pop("$defs", {}))
    return schema


def _with_root_inlined(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    # Model APIs refuse a root that is only a `$ref`.
    if reference := schema.pop("$ref", None):
        name = reference.rpartition("/")[2]
        schema = {**definitions[name], **schema}
        if encode_json(reference) not in encode_json(definitions):
            del definitions[name]
    return {**schema, "$defs": definitions} if definitions else schema


def _issues(error: Exception) -> tuple[str, ...]:
    problem, found, place = str(error).rpartition(" - at `")
    problem, path = (problem, place.rstrip("`")) if found else (place, "$")
    if details := getattr(error.__cause__, "errors", None):  # pydantic knows more than its str()
        return tuple(f"{path}{_path(item['loc'])}: {item['msg']}" for item in details())
    return (f"{path}: {problem}",)


def _path(steps: tuple[int | str, ...]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
