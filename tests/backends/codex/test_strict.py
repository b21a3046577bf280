"""Schemas into Codex's strict form, and answers back."""

import json
from typing import Any, Literal

import attrs
import jsonschema
import msgspec
import pytest

from orca_trio import UnsupportedFeature
from orca_trio._backends.codex.schema import strict_form, without_placeholders
from orca_trio.adapter import Reply, Schema


class Leaf(msgspec.Struct, tag=True):
    size: int = 1


class Gap(msgspec.Struct, tag=True):
    size: int | None = 2


@attrs.frozen
class Tree:
    name: Literal["oak", "ash"]
    note: str | None = "unset"
    parts: list[Leaf | Gap] = attrs.Factory(list)
    children: "list[Tree]" = attrs.Factory(list)
    tags: frozenset[str] = frozenset()


def holding(field, **more):
    return {"type": "object", "properties": {"a": field}, "required": ["a"], **more}


def nodes(schema):
    yield schema
    named = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for part in filter(None, [*named, *schema.get("anyOf", ()), schema.get("items")]):
        yield from nodes(part)


def test_every_node_is_strict():
    for node in nodes(strict_form(Schema.of(Tree).json_schema)):
        assert node.keys() == {"$ref"} or "anyOf" in node or "type" in node
        assert not node.keys() & {"default", "oneOf", "discriminator", "uniqueItems"}
        if node.get("type") == "object":
            assert node["required"] == list(node["properties"])
            assert node["additionalProperties"] is False


def test_null_means_absent_only_where_it_had_no_meaning():
    schema = Schema.of(Tree)
    parts = [{"type": "Leaf", "size": None}, {"type": "Gap", "size": None}]
    child = {"name": "ash", "note": None, "parts": parts, "children": None, "tags": None}
    answer = {"name": "oak", "note": "old", "parts": None, "children": [child], "tags": ["a"]}
    jsonschema.validate(answer, strict_form(schema.json_schema))
    structured = without_placeholders(json.dumps(answer), schema.json_schema)
    assert schema.validate(Reply("", structured=structured)).unwrap() == Tree(
        "oak", "old", [], [Tree("ash", None, [Leaf(1), Gap(None)])], frozenset("a")
    )


@pytest.mark.parametrize(
    "answer", ["prose", "[1]", '{"name": null}', '{"other": null}', "[" * 9999]
)
def test_a_wrong_answer_is_left_for_validation(answer):
    assert without_placeholders(answer, Schema.of(Tree).json_schema) is None


@pytest.mark.parametrize(
    ("field", "strict"),
    [
        ({"const": 1}, {"type": "integer", "enum": [1]}),
        ({"oneOf": [{"type": "null"}]}, {"anyOf": [{"type": "null"}]}),
        ({"allOf": [{"$ref": "#"}], "description": "x"}, {"$ref": "#"}),
        ({"type": "string", "format": "uri", "pattern": "a"}, {"type": "string", "pattern": "a"}),
    ],
)
def test_other_spellings(field, strict):
    assert strict_form(holding(field))["properties"]["a"] == strict


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (dict[str, int], "at $, .* free keys"),
        (list[Any], r"at $.value\[\], .* any type"),
        (tuple[int, str], "at $.value, .* a tuple"),
        (holding({"type": "object"}), "at $.a, .* free keys"),
        (holding(True), "at $.a, .* any type"),
        (holding({"allOf": [{"type": "string"}, {"minLength": 1}]}), "allOf"),
        (holding({"$ref": "#/properties/b"}), "reference"),
        (holding({"type": "null"}, required=["a", "b"]), "at $.b, "),
        (holding({"type": "null"}, anyOf=[{"required": ["a"]}]), "a union at the root"),
    ],
)
def test_what_cannot_be_said_is_refused_with_its_place(schema, reason):
    with pytest.raises(UnsupportedFeature, match=reason.replace("$", r"\$")):
        strict_form(Schema.of(schema).json_schema)
