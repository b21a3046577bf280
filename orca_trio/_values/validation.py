"""Checks JSON data against a JSON Schema that was given as a dict, with `jsonschema-rs`."""

from __future__ import annotations

import gc
import itertools
import re
from collections.abc import Mapping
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
_HALF_MESSAGE = 150
_DEEPEST = 1000  # the library recurses with no check, and would overflow the stack in the end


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
                _with_addresses_quoted(schema),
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
        try:
            errors = itertools.islice(self._validator.iter_errors(data), MAX_ISSUES)
            return tuple(f"${path_of(error.instance_path)}: {_cause(error)}" for error in errors)
        except ValueError as error:  # it cannot compare or quote what is nested over 255 deep
            return (f"$: {error}",)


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
    return address.rstrip("#").partition("://")[2].lower()


def _with_addresses_quoted(node: Any, *, holds_names: bool = False) -> Any:
    """Generators write addresses such as `#/$defs/Page<Item>`, and the library demands URIs."""
    if isinstance(node, list):
        return [_with_addresses_quoted(member) for member in node]
    if not isinstance(node, dict):
        return node
    quoted = dict(node)
    for key, part in node.items():
        if holds_names:
            quoted[key] = _with_addresses_quoted(part)
        elif key in ("$ref", "$id", "id") and isinstance(part, str):
            quoted[key] = re.sub("%(?![0-9A-Fa-f]{2})", "%25", quote(part, "%/:?#@!$&'()*+,;="))
        elif key not in ("const", "enum"):
            quoted[key] = _with_addresses_quoted(part, holds_names=key in HOLD_NAMED_SCHEMAS)
    return quoted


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
