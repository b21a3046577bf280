"""Fits a JSON schema to the keywords that Claude knows."""

from __future__ import annotations

from typing import Any

from ..._values.json_schemas import SchemaNode, map_schemas, put_in_words, without_tuple

_KNOWN = frozenset({
    "$ref", "$defs", "definitions", "type", "enum", "const", "title", "description", "default",
    "anyOf", "allOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
    "minLength", "maxLength", "items", "contains", "minItems", "maxItems", "uniqueItems",
    "properties", "patternProperties", "additionalProperties", "propertyNames", "required",
    "minProperties", "maxProperties",
})  # fmt: skip


def loosened(schema: SchemaNode) -> Any:
    """Keep the keywords that Claude knows, for any other aborts its start-up.

    That can only loosen the schema, and the answer is checked against the whole of it afterwards.
    """
    return map_schemas(schema, _with_known_keywords)


def _with_known_keywords(node: SchemaNode) -> SchemaNode:
    node = put_in_words(without_tuple(node), ("format", "pattern", "contentEncoding", "examples"))
    if "oneOf" in node:  # once loosened, two of its members might both match
        node.setdefault("anyOf", node["oneOf"])
    return {keyword: value for keyword, value in node.items() if keyword in _KNOWN}
