"""`to_json` writes whatever a run can give, as one line of strict JSON."""

import dataclasses
import datetime
import decimal
import enum
import json
import math
from pathlib import Path
from types import MappingProxyType
from typing import get_args

import attrs
import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orca_trio import (
    BackendFailed,
    BackendResult,
    Cancelled,
    Denial,
    Event,
    Failed,
    Ok,
    StructuredOutputValidationFailed,
    Success,
    TextDelta,
    ToolCall,
    Usage,
    to_json,
)
from orca_trio.testing import Answer, FakeBackend


def read(event_or_outcome):
    line = to_json(event_or_outcome)
    assert line.splitlines() == [line]
    return json.loads(line.encode(), parse_constant=pytest.fail)


@pytest.mark.parametrize("kind", get_args(Event))
@pytest.mark.parametrize(("text", "written"), [("é\n\u2028\x85", "é\n\u2028\x85"), ("\ud83d", "?")])
def test_an_event_has_its_type_and_every_field(kind, text, written):
    required = [field.name for field in attrs.fields(kind) if field.default is attrs.NOTHING]
    line = read(kind(**dict.fromkeys(required, text)))
    assert line.pop("type").title().replace("_", "") == kind.__name__
    assert line.keys() == attrs.fields_dict(kind).keys()
    assert {line[name] for name in required} == {written}


def test_each_outcome():
    result = BackendResult("pi", "s", "hi", None, Usage(1, cost_usd=math.nan), [Denial("a", "b")])
    assert read(Success(result)) == {
        "type": "success",
        "backend": "pi",
        "session_id": "s",
        "usage": {"input": 1, "output": 0, "cache_read": 0, "cache_write": 0, "cost_usd": None},
        "output": "hi",
        "structured": None,
        "denials": [{"tool": "a", "reason": "b"}],
    }
    unknown = {"backend": None, "session_id": None, "usage": None}
    assert read(Cancelled("\udcff")) == {"type": "cancelled", **unknown, "reason": "?"}
    failed = read(Failed(BackendFailed("pi", "no \udcff", "auth", retry_after=math.inf)))
    assert (failed["backend"], failed["error"]["kind"]) == ("pi", "auth")
    assert (failed["error"]["message"], failed["error"]["retry_after"]) == ("no ?", None)
    misfit = read(Failed(StructuredOutputValidationFailed(["$: bad"], "x")))["error"]
    assert (misfit["tag"], misfit["issues"]) == ("StructuredOutputValidationFailed", ["$: bad"])


class Level(enum.StrEnum):
    HIGH = "high"


@dataclasses.dataclass
class Plain:
    fileName: Path
    level: Level


class Struct(msgspec.Struct, rename="camel"):
    file_name: Path
    level: Level


class Model(pydantic.BaseModel):
    file_name: Path = pydantic.Field(alias="fileName")
    level: Level


@pytest.mark.parametrize("schema", [Plain, Struct, Model])
async def test_a_typed_answer_is_written_as_the_agent_gave_it(schema):
    answer = {"fileName": "a.py", "level": "high"}
    outcome = await FakeBackend(Answer(answer)).run("go", schema=schema)
    assert read(outcome)["structured"] == answer
    beside_odd_text = Success(attrs.evolve(outcome.result, output="\udcff"))
    assert read(beside_odd_text)["structured"] == answer


class Unprintable:
    def __repr__(self):
        raise RuntimeError


def holding_itself():
    items = [1]
    items += [items, items]
    return items


@pytest.mark.parametrize(
    ("value", "written"),
    [
        ([math.nan, -math.inf, 2**70], [None, None, 2**70]),
        (MappingProxyType({"\udcff": {1}}), {"?": [1]}),
        ({None: 1, (1, 2): 2, 3: 3}, {"null": 1, "[1,2]": 2, "3": 3}),
        ([Path("/\udcff"), datetime.date(2020, 1, 2)], ["/?", "2020-01-02"]),
        ([decimal.Decimal("1.10"), range(2)], ["1.10", "range(0, 2)"]),
        (msgspec.Raw(b'{\r\n"a": 1}'), {"a": 1}),
        (Unprintable(), "<Unprintable>"),
        pytest.param(10**5000, "<int>", id="huge"),
        (holding_itself(), [1, "...", "..."]),
    ],
)
def test_only_the_odd_part_of_a_tools_input_is_replaced(value, written):
    line = read(ToolCall("1", "tool", {"odd": value, "plain": 1.5}))
    assert line["input"] == {"odd": written, "plain": 1.5}


def test_an_input_that_is_nested_without_end_is_cut_short():
    nested = {}
    for _ in range(100_000):
        nested = {"a": nested}
    assert '{"a":"..."}' in to_json(ToolCall("1", "tool", nested))


ANY_TEXT = st.text(st.characters(exclude_categories=()), max_size=5)
SCALARS = st.none() | st.integers() | st.floats() | st.binary(max_size=3) | ANY_TEXT


@given(st.recursive(SCALARS, lambda each: st.lists(each) | st.dictionaries(SCALARS, each)))
def test_any_data_gives_one_line(value):
    assert read(ToolCall("1", "tool", {"value": value}))["input"].keys() == {"value"}


@pytest.mark.parametrize("other", [None, "text", {"type": "notice"}, TextDelta, Ok(1)])
def test_anything_else_is_misuse(other):
    with pytest.raises(TypeError, match="expected an event or an outcome"):
        to_json(other)
