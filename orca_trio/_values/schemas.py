"""`schema=`: what the agent is told to produce, and the local check of what it did produce."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import msgspec

from . import reading
from .errors import Err, Ok, Result, StructuredOutputValidationFailed
from .json_schemas import DEFINITIONS, map_references
from .outcomes import Reply
from .shapes import UNREADABLE, encode_json, shape_of

_Check = Callable[[str], Result[Any, tuple[str, ...]]]

_FENCE = re.compile(r"^[ \t]*```.*$", re.MULTILINE)
_ENVELOPE = "value"
# Model APIs refuse these at the root of a schema, or a CLI drops them there.
_NOT_AT_THE_ROOT = frozenset({"anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "$ref"})
_QUICKLY_CHECKED_CHARS = 50_000


@attrs.frozen
class Schema:
    """The answer that a run must give, as an adapter finds it at `options.schema`.

    An adapter passes `json_schema` to its CLI, or else adds `instructions` to the prompt. The
    runtime checks the reply, and asks for a repair.
    """

    json_schema: Mapping[str, Any]
    """One plain object at the root, as model APIs demand: anything else is under `"value"`."""
    _check: _Check = attrs.field(eq=False, repr=False)
    _enveloped: bool = attrs.field(default=False, eq=False, repr=False)

    @classmethod
    def of(cls, schema: object) -> Schema:
        """From a type or a JSON Schema. Raises TypeError or ValueError if it is neither."""
        described, check = _from_dict(schema) if isinstance(schema, Mapping) else _from_type(schema)
        kind = described.get("type", "object" if "properties" in described else None)
        if kind == "object" and _NOT_AT_THE_ROOT.isdisjoint(described):
            return cls({"type": "object", **described}, check)
        return cls(_in_envelope(described), check, enveloped=True)

    @property
    def instructions(self) -> str:
        """Text that asks for this answer, for CLIs that have no schema option."""
        return (
            "Give your final answer as one JSON object and nothing else. "
            f"It must fit this JSON Schema:\n{encode_json(self.json_schema).decode()}"
        )

    def validate(self, reply: Reply) -> Result[Any, StructuredOutputValidationFailed]:
        """The typed answer in a reply."""
        raw = _raw_answer(reply)
        checked = self._check(self._without_envelope(answer_json(raw)))
        if isinstance(checked, Ok):
            return checked
        return Err(StructuredOutputValidationFailed(checked.err_value[: reading.MAX_ISSUES], raw))

    def is_slow_to_validate(self, reply: Reply) -> bool:
        """Whether `validate` would hold up the event loop."""
        return len(_raw_answer(reply)) > _QUICKLY_CHECKED_CHARS

    def repair_prompt(self, failure: StructuredOutputValidationFailed) -> str:
        """Ask once more, saying what was wrong."""
        issues = "".join(f"- {issue}\n" for issue in failure.issues)
        return f"That answer cannot be used:\n{issues}Do no further work. {self.instructions}"

    def _without_envelope(self, text: str) -> str:
        if not self._enveloped:
            return text
        try:
            fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        except UNREADABLE:
            return text
        return bytes(fields[_ENVELOPE]).decode() if fields.keys() == {_ENVELOPE} else text


def _raw_answer(reply: Reply) -> str:
    return reply.output if reply.structured is None else encode_json(reply.structured).decode()


def answer_json(text: str) -> str:
    """The part of an answer that should be JSON: its last fenced block, else all of it."""
    pieces = _FENCE.split(text)
    blocks = pieces[1:-1:2]
    return blocks[-1] if blocks else text


def _in_envelope(described: dict[str, Any]) -> dict[str, Any]:
    at_root = {key: described[key] for key in DEFINITIONS if key in described}
    inner = {k: part for k, part in described.items() if k not in (*at_root, "$schema", "$id")}
    name = "Answer"
    while name in at_root.get("$defs", ()):
        name += "_"
    new_root = f"#/$defs/{name}"

    def repoint(reference: str) -> str:
        """What pointed at the root, or into it, must not come to point at the envelope."""
        reference = reference.removeprefix(described.get("$id", "").rstrip("#")) or "#"
        head, *steps = reference.split("/")
        moves = head == "#" and not (steps and steps[0] in DEFINITIONS)
        return new_root + reference[1:] if moves else reference

    envelope = {
        "type": "object",
        "properties": {_ENVELOPE: inner},
        "required": [_ENVELOPE],
        "additionalProperties": False,
        **at_root,
    }
    repointed = map_references(envelope, repoint)
    if repointed != envelope:
        repointed.setdefault("$defs", {})[name] = repointed["properties"][_ENVELOPE]
        repointed["properties"][_ENVELOPE] = {"$ref": new_root}
    return repointed


def _from_type(annotation: object) -> tuple[dict[str, Any], _Check]:
    try:
        shape = shape_of(annotation, saved=False)
        return shape.json_schema, shape.decode
    except TypeError as error:
        raise TypeError(f"schema must be a JSON Schema dict or a JSON-able type: {error}") from None


def _from_dict(schema: Mapping[str, Any]) -> tuple[dict[str, Any], _Check]:
    from .validation import SchemaValidator  # slow to load, and most programs use types

    described = msgspec.json.decode(encode_json(dict(schema)))  # a copy the caller cannot change
    validator = SchemaValidator(described)

    def check(text: str) -> Result[Any, tuple[str, ...]]:
        parsed = shape_of(Any).decode(text)
        if isinstance(parsed, Ok) and (issues := validator.issues_in(parsed.ok_value)):
            return Err(issues)
        return parsed

    return described, check
