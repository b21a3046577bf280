"""Schemas into Codex's strict form, and answers back."""

import json
from typing import Annotated, Any, Literal

import attrs
import jsonschema
import msgspec
import pytest

from orca_trio import UnsupportedFeature
from orca_trio._backends.codex.schema import strict_form, tool_description, without_placeholders
from orca_trio.adapter import Reply, Schema, Tool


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
        (
            {"allOf": [{"$ref": "#"}], "description": "x"},
            {"description": "x", "anyOf": [{"$ref": "#"}]},
        ),
        ({"allOf": [{"$ref": "#"}], "title": "x"}, {"$ref": "#"}),
        (
            {"type": "string", "format": "uri", "pattern": "a"},
            {"type": "string", "pattern": "a", "description": "format: uri"},
        ),
        (
            {"type": "array", "prefixItems": [{"type": "integer"}] * 2, "items": False},
            {"type": "array", "items": {"type": "integer"}, "maxItems": 2},
        ),
    ],
)
def test_other_spellings(field, strict):
    assert strict_form(holding(field))["properties"]["a"] == strict


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (dict[str, int], "at $, .* free keys"),
        (list[Any], r"at $.value\[\], .* any type"),
        (tuple[int, Any], r"at $.value\[\], .* any type"),
        (holding({"type": "object"}), "at $.a, .* free keys"),
        (holding(True), "at $.a, .* any type"),
        (holding({"allOf": [{"type": "string"}, {"minLength": 1}]}), "allOf"),
        (holding({"type": "array", "items": {"$ref": "#/properties/a"}}), "reference"),
        (holding({"type": "null"}, required=["a", "b"]), "at $.b, "),
        (holding({"type": "null"}, anyOf=[{"$ref": "#"}]), "properties beside a $ref"),
    ],
)
def test_what_cannot_be_said_is_refused_with_its_place(schema, reason):
    with pytest.raises(UnsupportedFeature, match=reason.replace("$", r"\$")):
        strict_form(Schema.of(schema).json_schema)


@attrs.frozen
class Cat:
    name: str
    lives: int = 9


@attrs.frozen
class Dog:
    name: str


EITHER_KEY = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
    "oneOf": [{"required": ["a"]}, {"required": ["b"]}],
}


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        (tuple[int, Cat], [1, {"name": "a", "lives": None}], (1, Cat("a"))),
        (Dog | Cat, {"name": "a", "lives": None}, Cat("a")),
        (Cat | Dog, {"name": "a"}, Dog("a")),
        (EITHER_KEY, {"a": None, "b": 2}, {"b": 2}),
    ],
)
def test_tuples_and_unions_at_the_root_go_out_strict_and_come_back(schema, written, meant):
    schema, answer = Schema.of(schema), {"value": written}
    strict = strict_form(schema.json_schema)
    assert not any(node.keys() & {"oneOf", "prefixItems"} for node in nodes(strict))
    jsonschema.validate(answer, strict)
    structured = without_placeholders(json.dumps(answer), schema.json_schema)
    assert schema.validate(Reply(json.dumps(answer), structured=structured)).unwrap() == meant


def test_a_tools_description_holds_its_schema_only_if_codex_would_drop_some():
    def plain(name: str, pet: Dog | None): ...
    def bounded(days: Annotated[int, msgspec.Meta(ge=30)]): ...
    def wordy(name: Annotated[str, msgspec.Meta(description="word " * 1000)]): ...

    assert tool_description(Tool.of(plain)) == "plain"
    for tool in map(Tool.of, (bounded, wordy)):
        assert json.loads(tool_description(tool).splitlines()[-1]) == tool.input_schema
