"""JSON Schemas in the strict form that Codex demands, and answers back out of it.

In that form every object lists its keys and requires them all, so an optional field becomes one
that may be null. Constraints that it lacks are left out: the answer is checked locally anyway.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from ..._values.schemas import answer_json
from ..._values.shapes import UNREADABLE
from ...adapter import UnsupportedFeature, dig, listed

Node = Mapping[str, Any]

_KEPT = frozenset({
    "type", "enum", "title", "description", "pattern", "minLength", "maxLength", "multipleOf",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems",
})  # fmt: skip
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_DEFINITIONS = ("$defs", "definitions")
_INEXPRESSIBLE = {
    "prefixItems": "a tuple; use a list or an object",
    "patternProperties": "an object with free keys; use a list of key and value objects",
    "allOf": "allOf; write the parts as one schema",
    "if": "a condition; use anyOf",
    "dependentSchemas": "a condition; use anyOf",
    "$dynamicRef": "a dynamic reference; use $ref",
}
_TYPE_NAMES: Mapping[type, str] = {
    str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null",
    list: "array", dict: "object",
}  # fmt: skip


def strict_form(schema: Node) -> dict[str, Any]:
    """The schema to send. Raises `UnsupportedFeature`, naming the place, if there is none."""
    if _branches(schema):
        raise _refusal("$", "a union at the root; put it in a field")
    return _rewrite(schema, "$", schema)


def without_placeholders(answer: str, schema: Node) -> Any:
    """The answer less the nulls that stand for absent fields, or None if it needs no change."""
    try:
        given = msgspec.json.decode(answer_json(answer))
        restored = _restore(given, schema, schema)
        return None if restored == given else restored
    except UNREADABLE:
        return None


def _rewrite(node: object, path: str, root: Node) -> dict[str, Any]:
    node = _checked(node, path)
    if "$ref" in node:  # which may have no siblings
        if not _target(node["$ref"], root):
            raise _refusal(path, f"the reference {node['$ref']}; point it into $defs")
        return {"$ref": node["$ref"]}
    strict = _constraints(node)
    if branches := _branches(node):
        strict["anyOf"] = [_rewrite(branch, path, root) for branch in branches]
    elif "type" not in strict:
        raise _refusal(path, "a value of any type; give it one")
    elif "object" in _types(strict):
        strict |= _object(node, path, root)
    if not branches and "array" in _types(strict):
        strict["items"] = _rewrite(node.get("items"), f"{path}[]", root)
    for key in filter(node.__contains__, _DEFINITIONS):
        strict[key] = {name: _rewrite(part, name, root) for name, part in node[key].items()}
    return strict


def _checked(node: object, path: str) -> Node:
    if isinstance(node, list):
        raise _refusal(path, _INEXPRESSIBLE["prefixItems"])
    if not isinstance(node, Mapping):
        raise _refusal(path, "a value of any type; give it one")
    plain = _unwrapped(node)
    for keyword in filter(plain.__contains__, _INEXPRESSIBLE):
        raise _refusal(path, _INEXPRESSIBLE[keyword])
    if "properties" in plain and (_branches(plain) or "$ref" in plain):
        raise _refusal(path, "properties beside a union or a $ref; write each object in full")
    return plain


def _unwrapped(node: Node) -> Node:
    """Generators write a lone `allOf` in order to describe a `$ref`."""
    match node.get("allOf"):
        case [dict(only)] if not only.keys() & node.keys():
            return {**{key: part for key, part in node.items() if key != "allOf"}, **only}
    return node


def _constraints(node: Node) -> dict[str, Any]:
    strict = {key: part for key, part in node.items() if key in _KEPT}
    if node.get("format") in _FORMATS:
        strict["format"] = node["format"]
    if "const" in node:
        strict["enum"] = [node["const"]]
    if "type" not in strict and "properties" in node:
        strict["type"] = "object"
    elif "type" not in strict and strict.get("enum"):
        names = sorted({_TYPE_NAMES[type(value)] for value in strict["enum"]})
        strict["type"] = names[0] if len(names) == 1 else names
    return strict


def _object(node: Node, path: str, root: Node) -> dict[str, Any]:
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


def _placeholders(node: Node, root: Node) -> list[str]:
    """The optional fields for which null has no meaning of its own."""
    return [
        name
        for name, field in node.get("properties", {}).items()
        if name not in node.get("required", ())
        and not any("null" in _types(_constraints(shape)) for shape in _shapes(field, root))
    ]


def _restore(value: Any, node: object, root: Node) -> Any:
    if isinstance(value, list):
        items = {"anyOf": [shape["items"] for shape in _shapes(node, root) if "items" in shape]}
        return [_restore(member, items, root) for member in value]
    if not isinstance(value, dict):
        return value
    shape = next((shape for shape in _shapes(node, root) if _describes(shape, value)), None)
    if shape is None:
        return value
    absent = _placeholders(shape, root)
    return {
        name: _restore(member, shape["properties"][name], root)
        for name, member in value.items()
        if member is not None or name not in absent
    }


def _describes(shape: Node, value: dict[str, Any]) -> bool:
    """Whether this is the member of a union that an object follows: by its keys and its tags."""
    fields = shape.get("properties", {})
    if not set(shape.get("required", ())) <= value.keys() <= fields.keys():
        return False
    choices = {name: _constraints(fields[name]).get("enum") for name in value}
    return all(not enum or value[name] in (None, *enum) for name, enum in choices.items())


def _shapes(node: object, root: Node, seen: tuple[str, ...] = ()) -> Iterator[Node]:
    """The plain schemas behind references and unions."""
    if not isinstance(node, Mapping):
        return
    node = _unwrapped(node)
    if (reference := node.get("$ref")) is not None:
        if reference not in seen:
            yield from _shapes(_target(reference, root), root, (*seen, reference))
    elif branches := _branches(node):
        for branch in branches:
            yield from _shapes(branch, root, seen)
    else:
        yield node


def _target(reference: str, root: Node) -> Any:
    match reference.split("/"):
        case ["#"]:
            return root
        case ["#", section, name] if section in _DEFINITIONS:
            return dig(dict(root), section, name)
    return None


def _branches(node: Node) -> list[Any]:
    return listed(node.get("anyOf") or node.get("oneOf"))


def _types(node: Node) -> list[Any]:
    return listed(node.get("type")) or [node.get("type")]


def _refusal(path: str, what: str) -> UnsupportedFeature:
    return UnsupportedFeature("schema", f"at {path}, Codex's strict schemas cannot express {what}")
