"""Checks JSON data against a JSON Schema that was given as a dict, with `jsonschema-rs`."""

from __future__ import annotations

import gc
import itertools
import re
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import quote

import jsonschema_rs

from .json_schemas import HOLD_NAMED_SCHEMAS
from .reading.readers import MAX_ISSUES, path_of
from .shapes import encode_json

_DRAFT_3 = "http://json-schema.org/draft-03/schema"
_OLD_DRAFTS: Mapping[str, Any] = {
    "json-schema.org/draft-04/schema": jsonschema_rs.Draft4Validator,
    "json-schema.org/draft-06/schema": jsonschema_rs.Draft6Validator,
    "json-schema.org/draft-07/schema": jsonschema_rs.Draft7Validator,
}
_DRAFTS: Mapping[str, Any] = {
    **_OLD_DRAFTS,
    "json-schema.org/draft/2019-09/schema": jsonschema_rs.Draft201909Validator,
}
_CHOICES = ("anyOf", "oneOf")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_HALF_MESSAGE = 150
# The library recurses with no check, many times for each level if a schema has chains of `$ref`,
# and an overflow of the stack ends the process. Nor can it compare or quote what is over 255 deep.
_DEEPEST = 200


class SchemaValidator:
    """Nothing is fetched for a `$ref`, a `format` is not checked, and a `pattern` is Python's.

    A schema that names no known draft is read as 2020-12. Raises ValueError for a faulty one.
    """

    def __init__(self, schema: Mapping[str, Any]) -> None:
        draft = _draft_named_in(schema)
        # The library would enforce these, though they are only notes, or no part of the draft.
        notes = ["contentEncoding", "contentMediaType"]
        notes += [] if draft in _OLD_DRAFTS else ["dependencies"]
        try:
            self._validator = _DRAFTS.get(draft, jsonschema_rs.Draft202012Validator)(
                _adapted(schema),
                offline=True,
                validate_formats=False,
                keywords={"pattern": _Pattern, **dict.fromkeys(notes, _Unenforced)},
                # For `patternProperties`. In this syntax `\w` takes any letter, as in Python.
                pattern_options=jsonschema_rs.FancyRegexOptions(syntax="engine"),
            )
        except ValueError as error:
            raise ValueError(f"schema is not a valid JSON Schema: {_fault(error)}") from None

    def issues_in(self, data: object) -> tuple[str, ...]:
        """What is wrong with the data, each as `$.path: problem`."""
        if _is_too_deep(data):
            return (f"$: nested over {_DEEPEST} deep",)
        errors = itertools.islice(self._validator.iter_errors(data), MAX_ISSUES)
        return tuple(f"${path_of(error.instance_path)}: {_cause(error)}" for error in errors)


class _Pattern:
    """The keyword as Python reads it, so that it means the same here as in a type's constraint."""

    def __init__(self, parent: object, pattern: str, path: object) -> None:
        self._pattern = re.compile(pattern)

    def validate(self, data: object) -> None:
        if isinstance(data, str) and not self._pattern.search(data):
            raise ValueError(f"{_written(data)} does not match {_written(self._pattern.pattern)}")


class _Unenforced:
    """A keyword that demands nothing."""

    def __init__(self, parent: object, value: object, path: object) -> None:
        pass

    def validate(self, data: object) -> None:
        pass


def _is_too_deep(data: object) -> bool:
    level, depth = [data], 0
    while level := gc.get_referents(*level):  # the members of its lists and dicts
        depth += 1
    return depth > _DEEPEST


def _draft_named_in(schema: Mapping[str, Any]) -> str:
    if not isinstance(address := schema.get("$schema", ""), str):
        raise ValueError("schema is not a valid JSON Schema: its $schema must be a string")
    if address.startswith(_DRAFT_3):
        raise ValueError("schema is written in draft 3 of JSON Schema; use draft 4 or a later one")
    return _draft_at(address)


def _draft_at(address: object) -> str:
    return str(address).rstrip("#").partition("://")[2].lower()


def _adapted(node: Any, *, is_old: bool = False, in_a_choice: bool = False) -> Any:
    """The same schema, in a form that the library accepts and can check in good time."""
    if isinstance(node, list):
        return [_adapted(member, is_old=is_old, in_a_choice=in_a_choice) for member in node]
    if not isinstance(node, dict):
        return node
    new, is_old = dict(node), is_old or _draft_at(node.get("$schema")) in _OLD_DRAFTS
    for key, part in node.items():
        adapt = partial(_adapted, is_old=is_old, in_a_choice=in_a_choice or key in _CHOICES)
        if key in HOLD_NAMED_SCHEMAS and isinstance(part, dict):
            new[key] = {name: adapt(member) for name, member in part.items()}
        elif key in (*_REFERENCES, "$id", "id") and isinstance(part, str):
            new[key] = _as_uri(part)
        elif key not in ("const", "enum"):
            new[key] = adapt(part)
    return _with_references_unexplained(new, is_old) if in_a_choice else new


def _as_uri(address: str) -> str:
    """Generators write addresses such as `#/$defs/Page<Item>`, which are not URIs."""
    return re.sub("%(?![0-9A-Fa-f]{2})", "%25", quote(address, "%/:?#@!$&'()*+,;="))


def _with_references_unexplained(node: dict[str, Any], is_old: bool) -> dict[str, Any]:
    """Ask only whether the data fits what is referred to.

    The library collects why each member of a choice fails, which we never show. In a recursive
    schema that multiplies with each level, so a short answer could use up the host's memory.
    """
    if is_old:  # in those drafts, nothing beside a `$ref` counts
        is_reference = isinstance(node.get("$ref"), str)
        return {"not": {"not": node}} if is_reference else node
    for key in _REFERENCES:
        if isinstance(node.get(key), str) and isinstance(others := node.get("allOf", []), list):
            # Unlike `not`, `if` tells `unevaluatedProperties` what it has seen.
            node["allOf"] = [*others, {"if": {key: node.pop(key)}, "else": False}]
    return node


def _fault(error: ValueError) -> str:
    if not isinstance(error, jsonschema_rs.ValidationError):
        return str(error)
    if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Referencing):
        return f"a $ref leads to nothing in it: {error.message}"
    return f"${path_of(error.instance_path)}: {_cause(error)}"


def _cause(error: jsonschema_rs.ValidationError) -> str:
    """The message, less its middle if it is long: it quotes the data first, and then says why."""
    message = error.message
    if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Enum):  # it would name only two
        message = f"{_written(error.instance)} is not one of {_written(error.kind.options)}"
    if len(message) <= 2 * _HALF_MESSAGE:
        return message
    return f"{message[:_HALF_MESSAGE]}...{message[-_HALF_MESSAGE:]}"


def _written(data: object) -> str:
    return encode_json(data).decode()
