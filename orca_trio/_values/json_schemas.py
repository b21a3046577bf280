"""Walks and rewrites JSON Schemas, since each CLI and model API takes a different part of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import msgspec

SchemaNode: TypeAlias = Mapping[str, Any]

DEFINITIONS = ("$defs", "definitions")

HOLD_NAMED_SCHEMAS = frozenset(
    {*DEFINITIONS, "properties", "patternProperties", "dependentSchemas", "dependencies"}
)
_HOLD_SCHEMAS = frozenset({
    "items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "propertyNames",
    "additionalProperties", "unevaluatedProperties", "anyOf", "oneOf", "allOf", "not", "if", "then",
    "else",
})  # fmt: skip


def map_schemas(schema: Any, change: Callable[[SchemaNode], SchemaNode]) -> Any:
    """A copy in which `change` has replaced the schema and each one inside it, innermost first."""
    if isinstance(schema, list):
        return [map_schemas(member, change) for member in schema]
    if not isinstance(schema, Mapping):
        return schema
    node = dict(schema)
    for keyword in node.keys() & _HOLD_SCHEMAS:
        node[keyword] = map_schemas(node[keyword], change)
    for keyword in node.keys() & HOLD_NAMED_SCHEMAS:
        node[keyword] = {name: map_schemas(part, change) for name, part in node[keyword].items()}
    return change(node)


def map_references(schema: SchemaNode, change: Callable[[str], str]) -> dict[str, Any]:
    """A copy in which `change` has replaced the target of each `$ref`."""

    def repoint(node: SchemaNode) -> SchemaNode:
        return {**node, "$ref": change(node["$ref"])} if "$ref" in node else node

    return dict(map_schemas(schema, repoint))


def with_remark(node: SchemaNode, remark: str) -> dict[str, Any]:
    """The schema with `remark` at the end of its description."""
    description = node.get("description")
    return {**node, "description": f"{description} ({remark})" if description else remark}


def put_in_words(node: SchemaNode, keywords: Iterable[str]) -> dict[str, Any]:
    """Move keywords into the description, where a model still sees those that its CLI would not."""
    moved = {keyword: node[keyword] for keyword in keywords if keyword in node}
    rest = {keyword: value for keyword, value in node.items() if keyword not in moved}
    remarks = [f"{keyword}: {_as_text(value)}" for keyword, value in moved.items()]
    return with_remark(rest, ", ".join(remarks)) if remarks else rest


def with_items(node: SchemaNode) -> SchemaNode:
    """The same tuple, with an `items` that each of its members fits. Other schemas are unchanged.

    Whatever does not know `prefixItems` goes by `items`, and some model APIs demand it.
    """
    if not (members := node.get("prefixItems")):
        return node
    rest = node.get("items", True)
    limit = len(members) if rest is False else node.get("maxItems", len(members) + 1)
    if limit > len(members):
        return node
    return {**node, "items": any_of(members), "maxItems": min(limit, node.get("maxItems", limit))}


def without_tuple(node: SchemaNode) -> SchemaNode:
    """A tuple as a plain array, with its order put in words. This can only loosen a schema."""
    if isinstance(node.get("items"), list):  # the spelling of drafts before 2020
        node = {**node, "prefixItems": node["items"], "items": node.get("additionalItems", True)}
    if not (members := node.get("prefixItems")):
        return node
    node = with_items(node)
    rest = node.get("items", True)
    if rest != any_of(members):
        rest = any_of([*members, rest]) if isinstance(rest, Mapping) else {}
    plain = {keyword: value for keyword, value in node.items() if keyword != "prefixItems"}
    if rest == any_of(members[:1]):
        return {**plain, "items": rest}
    return with_remark({**plain, "items": rest}, f"in this order: {_as_text(members)}")


def any_of(members: Iterable[Any]) -> Any:
    """The shortest schema that takes what any of these does."""
    distinct: list[Any] = []
    for member in members:
        if member not in distinct:
            distinct.append(member)
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def type_of_choices(choices: Iterable[object]) -> str | list[str]:
    """The `type` that goes with an `enum`."""
    names = sorted({_TYPE_NAMES[type(choice)] for choice in choices})
    return names[0] if len(names) == 1 else names


_TYPE_NAMES: Mapping[type, str] = {
    str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null",
    list: "array", dict: "object",
}  # fmt: skip


def _as_text(value: object) -> str:
    return value if isinstance(value, str) and value else msgspec.json.encode(value).decode()
