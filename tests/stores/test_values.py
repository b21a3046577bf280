"""Which states and notes are accepted."""

import dataclasses
import datetime
import enum
import math
from typing import Any, TypedDict

import attrs
import pydantic
import pytest

from orca_trio import Ok, StateStore, Usage, or_throw

from .support import MemoryStorage, State, complaint, store_on


class Colour(enum.Enum):
    RED = "red"


class Model(pydantic.BaseModel):
    score: float | None


class Totals(TypedDict):
    passed: int


@dataclasses.dataclass
class Nested:
    models: list[Model]
    day: datetime.date
    tags: set[Colour]


@attrs.define(eq=False)
class ByIdentity:
    scores: list[float | None]


@attrs.frozen
class Wider(State):
    extra: int = 0


@pytest.mark.parametrize(
    ("state_type", "state"),
    [
        (int, 0),
        (int, 2**80),
        (str | None, None),
        (bytes, b"\xff"),
        (Totals, {"passed": 3}),
        (dict[int, tuple[str, ...]], {1: ("a",)}),
        (Model, Model(score=0.1)),
        (Nested, Nested([Model(score=None)], datetime.date(2024, 2, 29), {Colour.RED})),
    ],
)
async def test_typed_states_come_back(state_type, state):
    async with await store_on(MemoryStorage(), state_type) as store:
        assert await store.load((await store.checkpoint(state)).unwrap()) == Ok(state)


async def test_a_state_need_not_define_equality():
    async with await store_on(MemoryStorage(), ByIdentity) as store:
        (await store.checkpoint(ByIdentity((1.5, None)))).unwrap()
        assert (await store.load()).unwrap().scores == [1.5, None]


@pytest.mark.parametrize(
    ("state_type", "state", "named"),
    [
        (State, State("1"), "$.count"),
        (State, State(1, "\ud800"), "surrogates"),
        (State, {"count": 1}, "would load as State"),
        (State, Wider(1, extra=2), "would load as State"),
        (State, object(), "cannot be written as JSON"),
        (float, math.inf, "JSON has no inf"),
        (ByIdentity, ByIdentity([1.0, math.nan]), "$.scores[1]"),
        (Model, Model(score=math.nan), "$.score"),
        (dict[str, Any], {"when": datetime.date.min}, "$['when']"),
        (dict[str, int], {1: 1}, "would load as {'1': 1}"),
    ],
)
async def test_a_state_that_would_come_back_changed_is_refused(state_type, state, named):
    storage = MemoryStorage()
    async with await store_on(storage, state_type) as store:
        assert named in complaint(await store.checkpoint(state))
    assert list(storage.records) == ["head"]


async def test_a_state_that_contains_itself_is_refused():
    state = []
    state.append(state)
    async with await store_on(MemoryStorage(), list) as store:
        assert "recursion" in complaint(await store.checkpoint(state))


async def test_notes_have_types_of_their_own():
    spent = [Usage(input=3, output=4)]
    async with await store_on(MemoryStorage()) as store:
        (await store.checkpoint(State(1), notes={"spent": spent})).unwrap()
        assert await store.load_note("spent", list[Usage]) == Ok(spent)
        assert "'spent' does not fit int" in complaint(await store.load_note("spent", int))
        assert "$.count" in complaint(await store.save_note("n", State("1"), State))
        assert "$[0]" in complaint(await store.checkpoint(State(2), notes={"n": [math.nan]}))
        assert await store.load() == Ok(State(1))


async def test_misuse_raises():
    with pytest.raises(TypeError, match="the type of its state"):
        await StateStore.open(MemoryStorage, State(1))
    async with await store_on(MemoryStorage()) as store:
        with pytest.raises(TypeError, match="list of branches"):
            await store.merge("branch", max)
        with pytest.raises(TypeError, match="key is a str"):
            await store.save_note(1, 1)


@dataclasses.dataclass
class Positive:
    number: int

    def __post_init__(self):
        assert self.number > 0, "too small"


async def test_a_state_that_fails_its_own_assert_on_load_is_an_err(open_store, path):
    async with or_throw(await open_store(path, dict[str, int])) as store:
        saved = or_throw(await store.checkpoint({"number": 0}, notes={"note": {"number": 0}}))
    async with or_throw(await open_store(path, Positive)) as store:
        loads = [await store.load(), await store.branch(saved)]
        for result in (*loads, await store.load_note("note", Positive)):
            assert "AssertionError: too small" in complaint(result)
