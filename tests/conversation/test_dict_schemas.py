"""A schema that is given as a dict, with the `jsonschema` library as a second opinion."""

import functools
import json
import socket

import jsonschema
import pytest

from orca_trio._values.validation import SchemaValidator, _Pattern
from orca_trio.testing import FakeBackend


def draft(number):
    return {"$schema": f"http://json-schema.org/draft-0{number}/schema#"}


def defined_as(name):
    return {"$ref": f"#/$defs/{name}", "$defs": {name: {"type": "string"}}}


TEXT = {"type": "string"}
HAS_A = {"$ref": "#/definitions/A"}
A = {"definitions": {"A": {"properties": {"a": TEXT}}}}
CASES = [
    ({"type": "integer"}, [1.0, True, 10**400, 1e30, 1.5]),
    ({"maximum": 2**64}, [2**64, 2**64 + 1]),
    ({"const": 2**53 + 1}, [2**53 + 1, float(2**53)]),
    ({"uniqueItems": True}, [[1, 1.0], [1, True]]),
    ({"maxLength": 1}, ["😀", "ab"]),
    ({**draft(4), "type": "integer"}, [1, 1.0]),
    ({**draft(7), "items": [TEXT]}, [["a", 1], [1]]),
    ({**draft(7), "format": "email"}, ["nobody"]),
    ({**draft(7), "contentEncoding": "base64", "contentMediaType": "application/json"}, ["%"]),
    ({**draft(7), "dependencies": {"a": ["b"]}}, [{"a": 1}, {"a": 1, "b": 1}]),
    ({"dependencies": {"a": ["b"]}}, [{"a": 1}]),
    ({"$schema": "urn:a-dialect-of-ours", "prefixItems": [TEXT]}, [["a"], [1]]),
    ({"$id": "our findings", **TEXT}, ["a", 1]),
    *((defined_as(name), ["a", 1]) for name in ("Page[Item]", "Map<a, é>", "100%")),
    ({"properties": {"enum": {"$ref": "#/$defs/a b"}}, "$defs": {"a b": TEXT}}, [{"enum": 1}]),
    ({"const": {"$ref": "a b"}}, [{"$ref": "a b"}, {"$ref": "a%20b"}]),
    ({"$ref": "https://json-schema.org/draft/2020-12/schema"}, [TEXT, {"type": 1}]),
    ({"pattern": r"^\d+$"}, ["٣", "1\n", "a", 1]),
    ({"pattern": r"^(?!b)(?P<x>.)(?P=x)[]&]"}, ["aa]", "bb]", "ab]"]),
    ({"patternProperties": {r"^\w+$": TEXT}}, [{"é": 1}, {"-": 1}]),
    ({"anyOf": [{**HAS_A, "allOf": [{"required": ["a"]}]}], **A}, [{"a": "b"}, {"a": 1}, {}]),
    ({"oneOf": [HAS_A], "unevaluatedProperties": False, **A}, [{"a": "b"}, {"b": "b"}]),
    ({**draft(7), "anyOf": [{**HAS_A, "required": ["a"]}], **A}, [{"a": "b"}, {"a": 1}, {}]),
    ({"anyOf": [HAS_A], "items": {"$ref": "#/anyOf/0"}, **A}, [[{"a": "b"}], [{"a": 1}]]),
    ({"anyOf": [{"properties": {"$ref": TEXT}}]}, [{"$ref": "a"}, {"$ref": 1}]),
]


@pytest.mark.parametrize(("schema", "values"), CASES)
def test_the_verdict_is_that_of_another_validator(schema, values):
    dialect = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    verdicts = [not SchemaValidator(schema).issues_in(value) for value in values]
    assert verdicts == [dialect(schema).is_valid(value) for value in values]


def test_a_multiple_goes_by_its_decimal_digits():
    cents = SchemaValidator({"multipleOf": 0.01})
    assert [bool(cents.issues_in(price)) for price in (19.99, 0.07, 0.075)] == [False, False, True]


@pytest.mark.parametrize(
    ("schema", "value", "ending"),
    [
        ({"enum": list("abcde")}, "z", '"z" is not one of ["a","b","c","d","e"]'),
        ({"pattern": "^a"}, "z" * 9999, 'zzz" does not match "^a"'),
        ({"maxItems": 1}, [0] * 9999, "has more than 1 item"),
        ({"required": ["path"]}, {}, '"path" is a required property'),
    ],
    ids=["enum", "pattern", "maxItems", "required"],
)
async def test_the_repair_names_the_place_and_the_cause(schema, value, ending):
    fake = FakeBackend(lambda call: json.dumps({"found": [value]}))
    outcome = await fake.run("go", schema={"properties": {"found": {"items": schema}}})
    [issue] = outcome.error.issues
    assert issue.startswith("$.found[0]: ")
    assert issue.endswith(ending)
    assert len(issue) < 400
    assert issue in fake.calls[1].prompt


@pytest.mark.parametrize(("depth", "fits"), [(200, True), (900, False), (50_000, False)])
def test_deep_data_does_not_overflow_the_stack(depth, fits):
    data = functools.reduce(lambda inner, _: [{"a": inner}], range(depth // 2), [])
    chain = {f"{n}": {"allOf": [{"minLength": 1}, {"$ref": f"#/$defs/{n + 1}"}]} for n in range(30)}
    chain["30"] = {"items": {"$ref": "#"}, "additionalProperties": {"$ref": "#"}}
    tree = SchemaValidator({"$ref": "#/$defs/0", "$defs": chain})
    assert tree.issues_in(data) == (() if fits else ("$: nested over 200 deep",))


@pytest.mark.parametrize("dialect", [{}, draft(4)])
@pytest.mark.parametrize("choice", ["anyOf", "oneOf"])
def test_a_fault_deep_in_a_recursive_choice_is_not_explained_for_each_way_there(
    dialect, choice, monkeypatch
):
    compared = []
    monkeypatch.setattr(_Pattern, "validate", lambda _, data: compared.append(data))
    operations = [
        {"type": "object", "properties": {"op": {"enum": [op], "pattern": ""}, "x": {"$ref": "#"}}}
        for op in "abc"
    ]
    validator = SchemaValidator({**dialect, choice: [{"type": "integer"}, *operations]})
    wrong = functools.reduce(lambda inner, _: {"op": "c", "x": inner}, range(6), "no number")
    assert len(validator.issues_in(wrong)) == 1
    assert 0 < len(compared) < 3**4


def test_a_reference_reaches_no_file_and_no_server(tmp_path):
    (file := tmp_path / "text.json").write_text(json.dumps(TEXT))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for address in (file.as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/text.json"):
            with pytest.raises(ValueError, match=r"leads to nothing.*text\.json"):
                SchemaValidator({"items": {"$ref": address}})
            assert SchemaValidator({"$schema": address}).issues_in(1) == ()
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"items": {"pattern": "("}}, r"\$\.items\.pattern: .*missing \)"),
        ({"items": {"$ref": "#/$defs/gone"}}, "leads to nothing.*gone"),
        (draft(3), "draft 3"),
    ],
)
async def test_a_faulty_schema_is_refused_before_any_work(schema, cause):
    with pytest.raises(ValueError, match=cause):
        await FakeBackend().run("go", schema=schema)
