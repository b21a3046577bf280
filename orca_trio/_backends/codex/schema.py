"""JSON Schemas in the forms that Codex can pass on: an answer's, and a tool's.

An answer's must be strict. In that form every object lists its keys and requires them all, so an
optional field becomes one that may be null. Constraints that it lacks are put in words or left out,
and the answer is checked locally against all of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from ..._values.json_schemas import (
    DEFINITIONS,
    SchemaNode,
    map_schemas,
    put_in_words,
    type_of_choices,
    without_tuple,
)
from ..._values.schemas import answer_json
from ..._values.shapes import UNREADABLE
from ...adapter import Tool, UnsupportedFeature, dig, listed, mapping

_KEPT = frozenset({
    "type", "enum", "title", "description", "pattern", "minLength", "maxLength", "multipleOf",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems", "format",
})  # fmt: skip
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_IN_WORDS = ("format", "contentEncoding", "uniqueItems", "default", "examples")
_INEXPRESSIBLE = {
    "patternProperties": "an object with free keys; use a list of key and value objects",
    "allOf": "allOf; write the parts as one schema",
    "if": "a condition; use anyOf",
    "dependentSchemas": "a condition; use anyOf",
    "$dynamicRef": "a dynamic reference; use $ref",
}
# What Codex keeps of a tool's schema, and titles, which a model can do without.
_KEPT_FOR_TOOLS = frozenset({
    *DEFINITIONS, "$ref", "type", "enum", "const", "title", "description", "properties", "required",
    "additionalProperties", "items", "anyOf", "oneOf",
})  # fmt: skip
_UNABRIDGED_BYTES = 4000  # Codex takes descriptions and depth out of a schema not much longer


def tool_description(tool: Tool) -> str:
    """The tool's description, followed by its whole schema if Codex would drop a part of that."""
    keywords: set[str] = set()

    def note(node: SchemaNode) -> SchemaNode:
        keywords.update(node)
        return node

    written = msgspec.json.encode(map_schemas(tool.input_schema, note))
    if keywords <= _KEPT_FOR_TOOLS and len(written) <= _UNABRIDGED_BYTES:
        return tool.description
    return f"{tool.description}\n\nThe arguments must fit this JSON Schema:\n{written.decode()}"


def strict_form(schema: SchemaNode) -> dict[str, Any]:
    """The schema to send. Raises `UnsupportedFeature`, naming the place, if there is none."""
    root = map_schemas(schema, _simplified)
    return _rewrite(root, "$", root)


def without_placeholders(answer: str, schema: SchemaNode) -> Any:
    """The answer less the nulls that stand for absent fields, or None if it needs no change."""
    try:
        given = msgspec.json.decode(answer_json(answer))
        root = map_schemas(schema, _simplified)
        restored = _restore(given, root, root)
        return None if restored == given else restored
    except UNREADABLE:
        return None


def _simplified(node: SchemaNode) -> SchemaNode:
    """The schema without the spellings that the strict form has no place for."""
    return _distributed(without_tuple(_unwrapped(node)))


def _distributed(node: SchemaNode) -> SchemaNode:
    """A union, with what was said beside it of all its members said in each of them."""
    shared = {key: node[key] for key in ("type", "properties", "required") if key in node}
    branches = _branches(node)
    if not shared or not branches or not all(isinstance(each, Mapping) for each in branches):
        return node
    if "properties" in shared and any("$ref" in each or _branches(each) for each in branches):
        return node  # `_checked` refuses it
    rest = {key: part for key, part in node.items() if key not in (*shared, "oneOf")}
    return {**rest, "anyOf": [_merged(shared, branch) for branch in branches]}


def _merged(shared: SchemaNode, branch: SchemaNode) -> SchemaNode:
    merged = {**shared, **branch}
    if "properties" in merged:
        fields = dict(shared.get("properties", {}))
        for name, field in branch.get("properties", {}).items():
            both = isinstance(field, Mapping) and isinstance(fields.get(name), Mapping)
            fields[name] = {**fields[name], **field} if both else field
        required = [*shared.get("required", ()), *branch.get("required", ())]
        merged |= {"properties": fields, "required": required}
    return merged


def _rewrite(node: object, path: str, root: SchemaNode) -> dict[str, Any]:
    node = _checked(node, path)
    if "$ref" in node:  # which may have no siblings
        if not _target(node["$ref"], root):
            raise _refusal(path, f"the reference {node['$ref']}; point it into $defs")
        reference = {"$ref": node["$ref"]}
        description = _constraints(node).get("description")
        return {"description": description, "anyOf": [reference]} if description else reference
    strict = _constraints(node)
    if branches := _branches(node):
        strict["anyOf"] = [_rewrite(branch, path, root) for branch in branches]
    elif "type" not in strict:
        raise _refusal(path, "a value of any type; give it one")
    elif "object" in _types(strict):
        strict |= _object(node, path, root)
    if not branches and "array" in _types(strict):
        strict["items"] = _rewrite(node.get("items"), f"{path}[]", root)
    for key in filter(node.__contains__, DEFINITIONS):
        strict[key] = {name: _rewrite(part, name, root) for name, part in node[key].items()}
    return strict


def _checked(node: object, path: str) -> SchemaNode:
    if not isinstance(node, Mapping):
        raise _refusal(path, "a value of any type; give it one")
    for keyword in filter(node.__contains__, _INEXPRESSIBLE):
        raise _refusal(path, _INEXPRESSIBLE[keyword])
    if "properties" in node and (_branches(node) or "$ref" in node):
        raise _refusal(path, "properties beside a $ref; write each object in full")
    return node


def _unwrapped(node: SchemaNode) -> SchemaNode:
    """Generators write a lone `allOf` in order to describe a `$ref`."""
    match node.get("allOf"):
        case [dict(only)] if not only.keys() & node.keys():
            return {**{key: part for key, part in node.items() if key != "allOf"}, **only}
    return node


def _constraints(node: SchemaNode) -> dict[str, Any]:
    lacking = [key for key in _IN_WORDS if key != "format" or node.get(key) not in _FORMATS]
    strict = {key: part for key, part in put_in_words(node, lacking).items() if key in _KEPT}
    if "const" in node:
        strict["enum"] = [node["const"]]
    if "type" not in strict and "properties" in node:
        strict["type"] = "object"
    elif "type" not in strict and strict.get("enum"):
        strict["type"] = type_of_choices(strict["enum"])
    return strict


def _object(node: SchemaNode, path: str, root: SchemaNode) -> dict[str, Any]:
    fields = node.get("properties", {})
    others = node.get("additionalProperties", "properties" not in node)
    if others is not False and not fields:
        raise _refusal(path, _INEXPRESSIBLE["patternProperties"])
    for name in sorted(set(node.get("required", ())) - set(fields)):
        raise _refusal(f"{path}.{name}", "a value of any type; give it one")
    properties = {name: _rewrite(part, f"{path}.{name}", root) for name, part in fields.items()}
    for name in _placeholders(node, root):
        properties[name] = {"anyOf": [properties[name], {"type": "null"}]}
    return {"properties": properties, "required": list(fields), "additionalProperties": False}


def _placeholders(node: SchemaNode, root: SchemaNode) -> list[str]:
    """The optional fields for which null has no meaning of its own."""
    return [
        name
        for name, field in node.get("properties", {}).items()
        if name not in node.get("required", ()) and not _takes_null(field, root)
    ]


def _takes_null(field: object, root: SchemaNode) -> bool:
    return any("null" in _types(_constraints(shape)) for shape in _shapes(field, root))


def _restore(value: Any, node: object, root: SchemaNode) -> Any:
    if isinstance(value, list):
        items = {"anyOf": [shape["items"] for shape in _shapes(node, root) if "items" in shape]}
        return [_restore(member, items, root) for member in value]
    if not isinstance(value, dict):
        return value
    members = list(_shapes(node, root))
    if not (candidates := [shape for shape in members if _describes(shape, value, root)]):
        return value
    shape = min(candidates, key=lambda each: len(each.get("properties", ())))
    fields, optional = shape.get("properties", {}), _placeholders(shape, root)
    kept = {
        name: _restore(member, fields[name], root)
        for name, member in value.items()
        if member is not None or name not in optional
    }
    if sum(_describes(member, kept, root) for member in members) == 1:
        return kept
    # Only the keys that were null tell which member of the union was meant.
    return {name: fields[name]["default"] for name in value if "default" in fields[name]} | kept


def _describes(shape: SchemaNode, value: dict[str, Any], root: SchemaNode) -> bool:
    """Whether this is the member of a union that an object follows: by its keys and its tags."""
    fields, required = shape.get("properties", {}), shape.get("required", ())
    if not set(required) <= value.keys() <= fields.keys():
        return False
    if any(value[name] is None and not _takes_null(fields[name], root) for name in required):
        return False
    choices = {name: _constraints(mapping(fields[name])).get("enum") for name in value}
    return all(not enum or value[name] in (None, *enum) for name, enum in choices.items())


def _shapes(node: object, root: SchemaNode, seen: tuple[str, ...] = ()) -> Iterator[SchemaNode]:
    """The plain schemas behind references and unions."""
    if not isinstance(node, Mapping):
        return
    if (reference := node.get("$ref")) is not None:
        if reference not in seen:
            yield from _shapes(_target(reference, root), root, (*seen, reference))
    elif branches := _branches(node):
        for branch in branches:
            yield from _shapes(branch, root, seen)
    else:
        yield node


def _target(reference: str, root: SchemaNode) -> Any:
    match reference.split("/"):
        case ["#"]:
            return root
        case ["#", section, name] if section in DEFINITIONS:
            return dig(dict(root), section, name)
    return None


def _branches(node: SchemaNode) -> list[Any]:
    return listed(node.get("anyOf") or node.get("oneOf"))


def _types(node: SchemaNode) -> list[Any]:
    return listed(node.get("type")) or [node.get("type")]


def _refusal(path: str, what: str) -> UnsupportedFeature:
    return UnsupportedFeature("schema", f"at {path}, Codex's strict schemas cannot express {what}")
