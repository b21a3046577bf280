"""The types that tools and schemas take: each is shown, read, enforced and written back."""

import collections
import dataclasses
import datetime as dt
import decimal
import enum
import ipaddress
import json
import math
import re
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    TypedDict,
    TypeVar,
)

import annotated_types as at
import attrs
import jsonschema
import msgspec
import pydantic
import pytest
from msgspec import Meta
from pydantic import Field
from typing_extensions import Doc, TypeAliasType

from orca_trio import BackendResult, Usage
from orca_trio._values.shapes import encode_json, shape_of
from orca_trio.adapter import Reply, Schema, Tool

T = TypeVar("T")


class Fixed(pydantic.BaseModel):
    commit: str


class GaveUp(pydantic.BaseModel):
    why: str = "no reason"


@dataclasses.dataclass
class Edit:
    """A change to one file."""

    file: Path = Path("README.md")
    lines: Annotated[int, at.Gt(0)] = 1


@attrs.frozen
class Move:
    file: Path
    to: Path
    notes: list[str] = attrs.Factory(list)


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


@dataclasses.dataclass
class Sum:
    left: "Sum | Product | int"
    right: "Sum | Product | int"
    op: Literal["+"] = "+"


@dataclasses.dataclass
class Product:
    left: "Sum | Product | int"
    right: "Sum | Product | int"
    op: Literal["*"] = "*"


class Point(NamedTuple):
    x: Annotated[int, at.Ge(0)]
    label: str = ""


class Options(TypedDict):
    where: "Path"
    depth: "NotRequired[Annotated[int, Field(le=3)]]"


class Holding(TypedDict, Generic[T]):
    item: T


class HoldingAPath(Holding[Path]):
    pass


class Opened(msgspec.Struct, tag=True, rename="camel", forbid_unknown_fields=True):
    file_name: Path
    seen: list[int] = []


class Closed(msgspec.Struct, tag=True, array_like=True):
    code: int


@dataclasses.dataclass
class Box(Generic[T]):
    items: list[T]


@dataclasses.dataclass
class PathBox(Box[Path], Generic[T]):
    label: T


@dataclasses.dataclass
class WithField:
    size: int = Field(10, le=100)


@pydantic.dataclasses.dataclass
class Checked:
    word: str

    @pydantic.field_validator("word")
    @classmethod
    def shout(cls, word):
        assert word
        return word.upper()


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


def even(number):
    assert number % 2 == 0, "odd"
    return number


Nest = TypeAliasType("Nest", "list[Nest] | Path")
Pair = TypeAliasType("Pair", tuple[T, T], type_params=(T,))
NOON = dt.datetime(2024, 2, 29, 12, tzinfo=dt.UTC)
ID = uuid.UUID(int=5)

# A type, data that fits, the value that it stands for, and data that does not fit.
CASES = [
    (Path, "a/b", Path("a/b"), 1),
    (PurePosixPath, "a", PurePosixPath("a"), None),
    (ipaddress.IPv4Address, "192.0.2.1", ipaddress.IPv4Address("192.0.2.1"), "192"),
    (dt.datetime, "2024-02-29T12:00:00Z", NOON, "tomorrow"),
    (dt.date, "2024-02-29", NOON.date(), "2023-02-29"),
    (dt.time, "12:00:00", dt.time(12), "noon"),
    (dt.timedelta, "PT90S", dt.timedelta(seconds=90), "90 seconds"),
    (uuid.UUID, str(ID), ID, "5"),
    (decimal.Decimal, "0.10", decimal.Decimal("0.10"), "ten"),
    (bytes, "/w==", b"\xff", "?"),
    (float, 1, 1.0, "1"),
    (int, 2**70, 2**70, True),
    (NewType("Name", str), "a", "a", 1),
    (Level, 2, Level.HIGH, True),
    (Literal[Level.LOW, "off", False], 1, Level.LOW, 0),
    (tuple[int, Path], [1, "a"], (1, Path("a")), [1, "a", 2]),
    (tuple[int, int], [3, 4], (3, 4), ["3", "4"]),
    (tuple[Path, ...], ["a"], (Path("a"),), "a"),
    (tuple[()], [], (), [1]),
    (set[Level], [1], {Level.LOW}, [3]),
    (frozenset[Path], ["a"], frozenset([Path("a")]), {}),
    (Sequence[Path], ["a"], [Path("a")], [1]),
    (collections.deque[int], [1], collections.deque([1]), ["1"]),
    (Mapping[Path, int], {"a": 1}, {Path("a"): 1}, {"a": "1"}),
    (dict[Annotated[int, at.Gt(0)], Any], {"1": [None]}, {1: [None]}, {"0": 1}),
    (Point, [1], Point(1), [-1]),
    (Options, {"where": "a"}, {"where": Path("a")}, {"where": "a", "depth": 4}),
    (HoldingAPath, {"item": "a"}, {"item": Path("a")}, {"item": 1}),
    (Edit, {}, Edit(), {"lines": 0}),
    (WithField, {}, WithField(10), {"size": 101}),
    (Checked, {"word": "a"}, Checked("A"), {"word": ""}),
    (Box[Fixed], {"items": [{"commit": "a"}]}, Box([Fixed(commit="a")]), {"items": [{}]}),
    (
        PathBox[int],
        {"items": ["a"], "label": 1},
        PathBox([Path("a")], 1),
        {"items": [], "label": "1"},
    ),
    (Nest, [["a"], []], [[Path("a")], []], [[1]]),
    (Pair[Path], ["a", "b"], (Path("a"), Path("b")), ["a"]),
    (Fixed | GaveUp, {"why": "hard"}, GaveUp(why="hard"), "hard"),
    (GaveUp | Fixed, {"commit": "a"}, Fixed(commit="a"), {"commit": 1, "why": 1}),
    (Edit | Move | None, {"file": "a", "to": "b"}, Move(Path("a"), Path("b")), {"file": 1}),
    (Move | Edit | Fixed, {"file": "a"}, Edit(Path("a")), []),
    (list[Edit] | list[Move], [{"file": "a", "to": "b"}], [Move(Path("a"), Path("b"))], [1]),
    (float | int, 1, 1, "1"),
    (dt.date | str, "2024-02-29", NOON.date(), 1),
    (str | dt.date, "2024-02-29", "2024-02-29", 1),
    (Opened | Closed, ["Closed", 1], Closed(1), ["Opened", 1]),
    (
        Opened | Fixed,
        {"type": "Opened", "fileName": "a"},
        Opened(Path("a")),
        {"fileName": "a", "x": 1},
    ),
    (
        Annotated[Cat | Dog, Field(discriminator="kind")],
        {"kind": "dog"},
        Dog(kind="dog"),
        {"kind": "cow"},
    ),
    (
        Sum,
        {"left": 1, "right": {"left": 2, "right": 3, "op": "*"}},
        Sum(1, Product(2, 3)),
        {"left": 1},
    ),
    (Annotated[int, Field(ge=30)], 30, 30, 29),
    (Annotated[int | None, Field(lt=3)], None, None, 3),
    (Annotated[int | None, Meta(gt=3)], 4, 4, 3),
    (Annotated[float, at.MultipleOf(0.25), at.Interval(ge=0, le=1)], 0.75, 0.75, 1.25),
    (Annotated[str, Field(pattern="^a", max_length=2)], "ab", "ab", "ba"),
    (Annotated[str, Meta(pattern="b$", examples=["b"])], "ab", "ab", "ba"),
    (Annotated[str, Field(pattern=re.compile("^a"))], "ab", "ab", "ba"),
    (Annotated[str, at.Predicate(str.islower), {"not": "hashable"}], "a", "a", "A"),
    (Annotated[list[Move], at.Len(0, 0)], [], [], [{"file": "a", "to": "b"}]),
    (Annotated[Path, Field(min_length=2)], "ab", Path("ab"), "a"),
    (Annotated[decimal.Decimal, Field(gt=0)], "1", decimal.Decimal(1), "0"),
    (Annotated[decimal.Decimal, Field(decimal_places=1)], "0.1", decimal.Decimal("0.1"), "0.12"),
    (Annotated[dt.date, at.Ge(NOON.date())], "2024-02-29", NOON.date(), "2024-02-28"),
    (Annotated[dt.datetime, Meta(tz=True)], "2024-02-29T12:00:00Z", NOON, "2024-02-29T12:00:00"),
    (Annotated[dt.time, at.Timezone(None)], "12:00:00", dt.time(12), "12:00:00Z"),
    (Annotated[int, Field(ge=1), pydantic.AfterValidator(even), Meta(le=4)], 2, 2, 3),
    (Annotated[int, Field(ge=1), pydantic.AfterValidator(even), Meta(le=4)], 4, 4, 6),
    (pydantic.PositiveInt, 1, 1, 0),
    (pydantic.conint(strict=True, le=3), 1, 1, 4),
    (pydantic.conlist(int, min_length=1), [1], [1], []),
    (pydantic.constr(strip_whitespace=True, min_length=1), " a ", "a", " "),
    (pydantic.HttpUrl, "http://a.example/", pydantic.HttpUrl("http://a.example/"), "a"),
    (pydantic.AwareDatetime, "2024-02-29T12:00:00Z", NOON, "2024-02-29T12:00:00"),
]
each_case = pytest.mark.parametrize(("annotation", "good", "value", "bad"), CASES)


def tool_taking(annotation):
    def take(it):
        return it

    take.__annotations__ = {"it": annotation}
    return Tool.of(take)


def answered(schema, data):
    return Schema.of(schema).validate(Reply(json.dumps(data)))


@each_case
def test_a_tools_parameter(annotation, good, value, bad):
    tool = tool_taking(annotation)
    jsonschema.validate({"it": good}, tool.input_schema)
    given = tool.bind({"it": good}).unwrap()()
    assert (given, type(given)) == (value, type(value))
    assert "$.it" in tool.bind({"it": bad}).unwrap_err()


@each_case
def test_an_answer(annotation, good, value, bad):
    shown = Schema.of(annotation).json_schema
    assert shown["type"] == "object"
    assert not shown.keys() & {"anyOf", "oneOf", "$ref"}
    wrap = (lambda it: {"value": it}) if shown.get("required") == ["value"] else (lambda it: it)
    jsonschema.validate(wrap(good), shown)
    assert answered(annotation, wrap(good)).unwrap() == value
    assert answered(annotation, wrap(bad)).unwrap_err().issues[0].startswith("$")
    assert answered(annotation, wrap(json.loads(encode_json(value)))).unwrap() == value


@pytest.mark.parametrize(
    ("annotation", "shown"),
    [
        (dt.datetime, {"type": "string", "format": "date-time"}),
        (Level, {"type": "integer", "enum": [1, 2]}),
        (Annotated[int, "how many"], {"type": "integer", "description": "how many"}),
        (Annotated[int, Doc("how many")], {"type": "integer", "description": "how many"}),
        (Annotated[int, Field(ge=3, description="n")], {"minimum": 3, "description": "n"}),
        (Annotated[str, Meta(title="t", max_length=3)], {"title": "t", "maxLength": 3}),
        (Annotated[set[int], at.MinLen(1)], {"minItems": 1, "uniqueItems": True}),
        (
            Annotated[dt.date, "due", at.Lt(dt.date.max)],
            {"description": "due (must be less than 9999-12-31)"},
        ),
        (
            Annotated[int | None, at.Le(3)],
            {"anyOf": [{"type": "integer", "maximum": 3}, {"type": "null"}]},
        ),
        (
            Annotated[pydantic.StrictInt, Field(gt=1, description="n")],
            {"exclusiveMinimum": 1, "description": "n"},
        ),
        (tuple[int, int], {"items": {"type": "integer"}, "minItems": 2, "maxItems": 2}),
    ],
)
def test_what_the_model_is_shown(annotation, shown):
    assert tool_taking(annotation).input_schema["properties"]["it"].items() >= shown.items()


def test_a_class_shows_its_docstring_and_defaults():
    shown = Schema.of(Edit).json_schema
    assert (shown["description"], shown["required"]) == ("A change to one file.", [])
    assert shown["properties"]["file"]["default"] == "README.md"
    assert "description" not in Schema.of(Sum).json_schema


def test_a_tools_defaults_are_shown_and_applied():
    absent = object()

    def purge(
        days: int = Field(description="Age."),
        source: Annotated[str, Field(alias="from", default="logs")] = "rows",
        batch: int = Field(10, le=100),
        skip: list[int] = Field(default_factory=list),  # noqa: B008
        api_token: str = "not-for-the-model",
        server: Mapping[str, str] = {"password": "nor-is-this"},
        cursor: str = absent,
    ):
        return days, source, batch, skip, api_token, cursor

    tool = Tool.of(purge)
    shown = tool.input_schema["properties"]
    defaults = {name: each["default"] for name, each in shown.items() if "default" in each}
    assert defaults == {"from": "rows", "batch": 10, "skip": []}
    assert tool.input_schema["required"] == ["days"]
    first, second = (tool.bind({"days": 1, "from": "a"}).unwrap()() for _ in range(2))
    assert first == (1, "a", 10, [], "not-for-the-model", absent)
    assert first[3] is not second[3]
    assert "$.batch: must be at most 100" in tool.bind({"days": 1, "batch": 101}).unwrap_err()
    assert "missing required field `days`" in tool.bind({}).unwrap_err()
    assert "unknown field `source`" in tool.bind({"days": 1, "source": "a"}).unwrap_err()


def test_a_union_says_why_each_member_does_not_fit():
    issues = answered(list[Fixed | Move], [{"commit": 1}]).unwrap_err().issues
    assert issues == (
        "$[0].commit: Input should be a valid string (as Fixed)",
        "$[0]: Object missing required field `file` (as Move)",
    )


def test_a_deep_tagged_tree_is_read_once_and_one_too_deep_is_an_issue():
    def tree(depth):
        return '{"right": 1, "left": ' * depth + "1" + ', "op": "*"}' * depth

    assert isinstance(Schema.of(Sum | Product).validate(Reply(tree(60))).unwrap(), Product)
    assert "recursion" in Schema.of(Sum | Product).validate(Reply(tree(5000))).err().issues[0]


def test_types_of_one_name_keep_their_own_definitions():
    def holder(kind):
        return pydantic.create_model(
            "Holder", item=(pydantic.create_model("Item", n=(kind, ...)), ...)
        )

    plain = dataclasses.make_dataclass("Item", [("n", bool)])
    shown = Schema.of(tuple[holder(int), holder(str), plain]).json_schema
    good = [{"item": {"n": 1}}, {"item": {"n": "a"}}, {"n": True}]
    validator = jsonschema.Draft202012Validator(shown)
    assert validator.is_valid({"value": good})
    assert not validator.is_valid({"value": [good[0], good[0], good[2]]})


def test_a_local_class_may_refer_to_itself():
    @dataclasses.dataclass
    class Folder:
        inside: "list[Folder]"

    assert answered(Folder, {"inside": [{"inside": []}]}).unwrap() == Folder([Folder([])])


@pytest.mark.parametrize("annotation", [complex, list[re.Match], "Missing", Edit()])
def test_what_json_cannot_hold_is_refused_at_once(annotation):
    with pytest.raises(TypeError, match="JSON Schema dict or a JSON-able type"):
        Schema.of(annotation)


TREE = {"type": "array", "items": {"anyOf": [{"type": "string"}, {"$ref": "#"}]}}
ONE_OF = {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (ONE_OF, {"a": 1}, {"a": 1, "b": 2}),
        (TREE, ["a", ["b"]], [{"value": []}]),
        ({**TREE, "$defs": {"Answer": {"type": "null"}}}, [["b"]], [None]),
        ({"$id": "urn:tree", "type": "array", "items": {"$ref": "urn:tree"}}, [[]], [1]),
        ({"prefixItems": [{"type": "integer"}, {"$ref": "#/prefixItems/0"}]}, [1, 2], [1, "a"]),
        ({"$ref": "#/$defs/a", "$defs": {"a": TREE}}, [["a"]], [{"value": []}]),
        ({"enum": [{"$ref": "#"}]}, {"$ref": "#"}, {}),
    ],
)
def test_a_wrapped_root_means_what_it_did(schema, good, bad):
    shown = Schema.of(schema).json_schema
    assert list(shown["properties"]) == ["value"]
    validator = jsonschema.Draft202012Validator(shown)
    assert (validator.is_valid({"value": good}), validator.is_valid({"value": bad})) == (
        True,
        False,
    )
    assert answered(schema, {"value": good}).unwrap() == good
    assert answered(schema, {"value": bad}).is_err()


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (dict[Path, Edit], {Path("a"): Edit(Path("b"))}),
        (list[Edit | Move | Fixed], [Move(Path("a"), Path("b")), Edit(), Fixed(commit="a")]),
        (BackendResult[Edit | Move], BackendResult("fake", "id", "", Edit(), Usage(1), ())),
        (Edit, Edit(lines=0)),  # a bound does not lock a program out of what it saved
    ],
)
def test_what_was_saved_comes_back(annotation, value):
    assert shape_of(annotation).decode(encode_json(value)).unwrap() == value


def read(annotation, text):
    return shape_of(annotation, saved=False).decode(text)


class Rate(enum.Enum):
    HALF = 0.5


class Row(msgspec.Struct, array_like=True):
    x: int


@attrs.define(slots=False)
class Prepared:
    x: int

    def __attrs_pre_init__(self):
        self.offset = 1

    def __attrs_post_init__(self):
        self.x += self.offset


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (decimal.Decimal, "1.10", decimal.Decimal("1.10")),
        (
            list[decimal.Decimal],
            "[12345678901234567.89]",
            [decimal.Decimal("12345678901234567.89")],
        ),
        (dict[str, Any], '{"a": [1.10], "b": 2e0}', {"a": [1.1], "b": 2.0}),
        (decimal.Decimal | float, "1.5", 1.5),
        (Rate, "0.50", Rate.HALF),
        (Edit, '{"ignored": 1e400}', Edit()),
        (Annotated[float, Meta(multiple_of=0.5)], "1e30", 1e30),
        (Row, "[1, 2]", Row(1)),
        (Prepared, '{"x": 1}', Prepared(1)),
    ],
)
def test_a_value_is_read_as_msgspec_would(annotation, text, value):
    assert repr(read(annotation, text).unwrap()) == repr(value)


class Approved(msgspec.Struct, tag=True):
    why: str


class Rejected(msgspec.Struct, tag=True):
    why: str


def test_a_missing_tag_is_not_guessed():
    assert "missing required field `type`" in read(Approved | Rejected, '{"why": "bad"}').err()[0]
    assert read(Approved | Rejected | Fixed, '{"commit": "a"}').unwrap() == Fixed(commit="a")
    assert read(Approved | None, '{"why": "good"}').unwrap() == Approved("good")


@dataclasses.dataclass
class Section:
    parts: "list[Section | Aside]"
    title: str


@dataclasses.dataclass
class Aside:
    parts: "list[Section | Aside]"
    kind: Annotated[Literal["aside"], "What it is."]


def test_a_deep_tree_of_unions_is_read_once():
    tree = Section([], "leaf")
    for _ in range(20):
        tree = Section([Aside([tree], "aside")], "branch")
    assert read(Section | Aside, encode_json(tree)).unwrap() == tree


def test_an_infinite_default_is_not_shown_as_null():
    def wait(seconds: float = math.inf): ...

    assert Tool.of(wait).input_schema["properties"]["seconds"] == {"type": "number"}


def test_none_of_this_needs_pydantic():
    program = """
import sys; sys.modules.update(pydantic=None, annotated_types=None, typing_extensions=None)
import dataclasses, pathlib, typing, msgspec
from orca_trio.adapter import Reply, Schema
A = dataclasses.make_dataclass("A", [("a", typing.Annotated[int, msgspec.Meta(ge=1)])])
B = dataclasses.make_dataclass("B", [("b", pathlib.Path)])
print(Schema.of(A | B).validate(Reply('{"b": "x"}')).unwrap().b.name)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "x\n"
