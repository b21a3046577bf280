"""Fits a JSON schema to the keywords that Claude knows."""

from __future__ import annotations

from typing import Any

_HOLD_SCHEMAS = frozenset(
    {"items", "additionalProperties", "propertyNames", "contains", "anyOf", "allOf"}
)
_HOLD_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "$defs", "definitions"})
_PLAIN = frozenset(
    {
        *("$ref", "type", "enum", "const", "required", "title", "description", "default"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("minLength", "maxLength", "minItems", "maxItems", "uniqueItems"),
        *("minProperties", "maxProperties"),
    }
)


def loosened(schema: Any) -> Any:
    """Keep the keywords that Claude knows, for any other aborts its start-up.

    That can only loosen the schema, and the answer is checked against the whole of it afterwards.
    """
    if isinstance(schema, list):
        return [loosened(member) for member in schema]
    if not isinstance(schema, dict):
        return schema
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _HOLD_NAMED_SCHEMAS:
            kept[keyword] = {name: loosened(member) for name, member in value.items()}
        elif keyword in _HOLD_SCHEMAS:
            kept[keyword] = loosened(value)
        elif keyword in _PLAIN:
            kept[keyword] = value
    if "oneOf" in schema:  # once loosened, two of its members might both match
        kept.setdefault("anyOf", loosened(schema["oneOf"]))
    if "prefixItems" in schema:
        rest = [kept["items"]] if kept.get("items") else []
        kept["items"] = {"anyOf": [*loosened(schema["prefixItems"]), *rest]}
    if hints := [f"{key}: {schema[key]}" for key in ("format", "pattern") if key in schema]:
        kept["description"] = " ".join([kept.get("description", ""), *hints]).strip()
    return kept
