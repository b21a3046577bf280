import dataclasses
from typing import TypedDict

import attrs
import pydantic
import pytest

from orca_trio import Started, StructuredOutputValidationFailed, Usage
from orca_trio.testing import Answer, CallTool, FakeBackend, Say
from tests.conversation.adapters import Echo
from tests.support import collect, result_of


@attrs.frozen
class Attrs:
    scores: list[int]


@dataclasses.dataclass
class Dataclass:
    scores: list[int]


class Typed(TypedDict):
    scores: list[int]


class Model(pydantic.BaseModel):
    scores: list[int]


PLAIN = {
    "type": "object",
    "properties": {"scores": {"type": "array", "items": {"type": "integer"}}},
    "required": ["scores"],
}
each_kind = pytest.mark.parametrize("schema", [Attrs, Dataclass, Typed, Model, PLAIN])


@each_kind
async def test_the_answer_has_the_schemas_type(schema):
    value = {"scores": [1]} if schema is PLAIN else schema(scores=[1])
    structured = result_of(await FakeBackend(Answer(value)).run("go", schema=schema)).structured
    assert (structured, type(structured)) == (value, type(value))


@each_kind
async def test_the_wrong_shape_is_reported_with_its_path_and_text(schema):
    raw = '{"scores": [1, "many"]}'
    error = (await FakeBackend(raw).run("go", schema=schema)).error
    assert isinstance(error, StructuredOutputValidationFailed)
    assert (error.issues[0].partition(":")[0], error.raw) == ("$.scores[1]", raw)


@pytest.mark.parametrize(
    "script",
    [
        'Was:\n```json\n{"scores": [0]}\n```\nNow:\n```json\n{"scores": [1]}\n```\nBye.',
        [Say('{"scores": [0]}'), CallTool("work"), Say('{"scores": [1]}')],
    ],
)
async def test_the_last_answer_counts(script):
    assert result_of(await FakeBackend(script).run("go", schema=Attrs)).structured == Attrs([1])


async def test_a_schema_that_is_no_object_is_wrapped_for_the_model():
    fake = FakeBackend('{"value": [1, 2]}')
    assert result_of(await fake.run("go", schema=list[int])).structured == [1, 2]
    assert fake.calls[0].options.schema.json_schema["type"] == "object"


async def test_one_repair_turn_is_part_of_the_same_run():
    fake = FakeBackend("prose", Answer(Attrs([1])), usage=Usage(10))
    events, outcome = await collect(fake, "go", schema=Attrs)
    assert (result_of(outcome).structured, outcome.usage) == (Attrs([1]), Usage(20))
    assert sum(isinstance(event, Started) for event in events) == 1
    assert fake.calls[1].history == ("go",)
    assert "cannot be used" in fake.calls[1].prompt


async def test_there_is_no_second_repair_and_none_without_resume():
    fake = FakeBackend("prose", "more prose", Answer(Attrs([1])))
    assert (await fake.run("go", schema=Attrs)).error.raw == "more prose"
    assert (await Echo().run("prose", schema=Attrs)).error.raw == "prose"


async def test_a_long_answer_is_checked_to_its_end():
    wrong = Answer({"scores": [*range(20_000), "last"]})
    outcome = await FakeBackend(wrong).run("go", schema=PLAIN)
    assert outcome.error.issues == ('$.scores[20000]: "last" is not of type "integer"',)
