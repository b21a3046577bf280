"""A saved result is used only for the same work."""

import argparse
import contextlib
import dataclasses
import datetime
import decimal
import enum
import io
import os
import re
import shutil
import sqlite3
import threading
import types
from functools import partial
from pathlib import Path
from unittest import mock

import attrs
import pydantic
import pytest
import trio

from orca_trio import (
    AbortController,
    DoneAgain,
    Err,
    Limits,
    LoopOutcome,
    Ok,
    Outcome,
    Result,
    Usage,
    fan_out,
    flow,
    git,
    open_sqlite_store,
    or_throw,
    stage,
)
from orca_trio.testing import FakeBackend


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@attrs.frozen
class Add:
    name: str


@attrs.frozen
class Remove:
    name: str


@attrs.frozen
class Settings:
    request: str
    token_budget: int


@dataclasses.dataclass
class Ticket:
    title: str


class Model(pydantic.BaseModel):
    title: str
    size: int = 1


class Plain:
    def __init__(self, text):
        self._text = text


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


async def anything(*arguments, **keywords) -> None:
    pass


async def ran(*arguments, **options):
    """Whether a stage with these arguments is run, in a new run of one job."""
    records = []
    async with flow(job="job", on_event=records.append):
        await stage("s", *arguments, **options)
    return "skipped" not in [getattr(record.what, "status", None) for record in records]


def echo():
    return FakeBackend(lambda call: call.prompt)


def row(text):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute("select ?", [text]).fetchone()


def cyclic(text):
    (value := [text]).append(value)
    return value


@pytest.mark.parametrize(
    ("make", "other"),
    [
        (lambda: "a", "b"),
        (lambda: "1", 1),
        (lambda: 1, True),
        (lambda: 1.5, 2.5),
        (lambda: 10**5000, 10**5000 + 1),
        (lambda: float("nan"), None),
        (lambda: "\udcff", "\udcfe"),
        (lambda: b"a", b"b"),
        (lambda: ["a", "b"], ["b", "a"]),
        (lambda: ["a", "b"], ["a\0b"]),
        (lambda: [["a"], "b"], [["a", "b"]]),
        (lambda: list(range(20)), list(range(1, 21))),
        (lambda: {"a": 1, "b": 2}, {"a": 2, "b": 1}),
        (lambda: {"a", "b"}, {"a", "c"}),
        (lambda: Add("x"), Remove("x")),
        (lambda: Ticket("x"), Ticket("y")),
        (lambda: Model(title="x"), Model(title="y")),
        (lambda: Plain("x"), Plain("y")),
        (lambda: argparse.Namespace(x="a"), argparse.Namespace(x="b")),
        (lambda: Colour.RED, Colour.BLUE),
        (lambda: Path("a"), Path("b")),
        (lambda: datetime.date(2027, 1, 1), datetime.date(2027, 1, 2)),
        (lambda: decimal.Decimal("1.1"), decimal.Decimal("1.2")),
        (lambda: Ok("a"), Err("a")),
        (lambda: list[str], list[int]),
        (lambda: lambda n: n + 1, lambda n: n + 2),
        (lambda: cyclic("a"), cyclic("b")),
        (lambda: FakeBackend(system_prompt="a"), FakeBackend(system_prompt="b")),
        (lambda: LoopOutcome(["a"], "stuck", 1, Usage()), LoopOutcome(["b"], "stuck", 1, Usage())),
        (lambda: trio.Path("a"), trio.Path("b")),
        (lambda: {1: "a"}.values(), {1: "b"}.values()),
        (lambda: memoryview(b"a"), memoryview(b"b")),
        (lambda: row("a"), row("b")),
        (lambda: re.match(".", "a"), re.match(".", "b")),
        (lambda: re.compile("a"), re.compile("a", re.IGNORECASE)),
        (lambda: enum.Enum("Prompt", {"A": "a"}).A, enum.Enum("Prompt", {"A": "b"}).A),
        (lambda: {"timeout": 1}, {"timeout": 2}),
        (lambda: partial(anything, limits="no tabs"), partial(anything, limits="no spaces")),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_an_argument_counts_by_its_value(make, other):
    assert await ran(anything, make())
    assert not await ran(anything, make())
    assert await ran(anything, other)
    assert await ran(anything, make())


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (("a", 1), ["a", 1.0]),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (Model(title="x"), Model(title="x", size=1)),
        (FakeBackend(tag="one", model="a"), FakeBackend(tag="two", model="b")),
        (threading.Lock(), threading.Lock()),
        (trio.Event(), trio.Event()),
        (AbortController().signal, AbortController().signal),
        (Limits(requests=1), Limits(requests=2)),
        (LoopOutcome(1, "converged", 1, Usage(1)), LoopOutcome(1, "converged", 1, Usage(2))),
        (Settings("a", token_budget=1), Settings("a", token_budget=2)),
        (argparse.Namespace(max_iterations=1), argparse.Namespace(max_iterations=2)),
        ({"wall_clock": None}, {"wall_clock": 60}),
    ],
)
async def test_what_is_the_same_work(one, other):
    assert [await ran(anything, one), await ran(anything, other)] == [True, False]


async def test_what_cannot_be_compared_is_never_taken_for_the_same():
    assert [await ran(anything, iter("a")), await ran(anything, iter("b"))] == [True, True]


async def test_an_entry_of_a_folder_counts_by_its_path():
    for name in "ab":
        Path(name).touch()
    a, b = sorted(os.scandir(), key=os.fspath)
    assert [await ran(anything, entry) for entry in (a, a, b)] == [True, False, True]


class Unready:
    """Like a lazy proxy that is used outside its context."""

    def __getattr__(self, name):
        raise RuntimeError(name)

    def __eq__(self, other):
        raise ValueError("ambiguous")

    __hash__ = None


class Proxy(Unready):
    __class__ = __dict__ = property(lambda self: self.target)


def closed_buffer():
    (buffer := io.StringIO()).close()
    return buffer


def nested(depth, width):
    value = ("text",)
    for _ in range(depth):
        value = (value,) * width
    return value


ODD_VALUES = [
    *(Unready, Proxy, mock.Mock, mock.MagicMock, mock.AsyncMock, closed_buffer),
    *(partial(mock.Mock, spec=kind) for kind in (FakeBackend, Path, dict, types.FunctionType)),
    *(partial(nested, 5000, 1), partial(nested, 60, 2)),
]


async def test_no_value_keeps_a_worktree_from_being_entered(project):
    async def enter(*values):
        async with git().worktree() as made:
            return made.is_ok()

    async with flow(job="job"):
        assert await enter(*(make() for make in ODD_VALUES))


@pytest.mark.parametrize("make", ODD_VALUES)
async def test_no_value_keeps_a_stage_from_running(make):
    async def given(argument) -> str:
        return "given"

    async def held() -> str:
        return value is not None and (await echo().run("held")).result.output

    value = make()
    names = {"value": value, "echo": echo}
    exec("async def named() -> str: return value is not None and 'named'", names)
    async with flow(job="job"):
        assert await stage("given", given, value) == "given"
        assert await stage("held", held) == "held"
        assert await stage("named", names["named"]) == "named"


async def test_a_guard_is_known_by_its_parameter_too():
    async def repair(request, max_iterations) -> None:
        pass

    assert await ran(repair, "a", 1)
    assert not await ran(repair, "a", 2)
    assert not await ran(partial(repair, "a"), 3)
    assert not await ran(partial(repair, "a", 4))
    assert await ran(repair, "b", 4)


async def test_a_timeout_that_the_agent_is_told_of_is_no_guard():
    async def configure(timeout) -> Outcome:
        return await echo().run(f"Set the server's timeout to {timeout} seconds.")

    calls = [partial(configure, timeout=seconds) for seconds in (30, 30, 60)]
    assert [await ran(call) for call in calls] == [True, False, True]


async def test_a_guard_in_an_objects_field_is_not_taken_for_a_part_of_the_prompt():
    def holding(options):
        return lambda: echo().run(f"Do task 3 of {options.request}.")

    calls = [holding(argparse.Namespace(request="a", max_iterations=n)) for n in (3, 4)]
    assert [await ran(call, returns=Outcome) for call in calls] == [True, False]


async def test_a_partials_arguments_count_but_for_its_guards():
    assert await ran(partial(anything, "a", style="x", max_iterations=1))
    assert not await ran(partial(anything, "a", style="x", max_iterations=2, token_budget=9))
    assert await ran(partial(anything, "a", style="y"))
    assert await ran(partial(anything, "b", style="y"))


async def test_of_a_closure_only_the_immutable_values_count():
    def holding(request, scratch, token_budget):
        count = len(scratch)

        async def inner():
            return request

        async def work() -> None:
            nonlocal count
            count += token_budget
            scratch.append(await inner())

        return work

    assert await ran(holding(Add("a"), [], 1))
    assert not await ran(holding(Add("a"), ["left over"], 2))
    assert await ran(holding(Add("b"), [], 1))


async def test_a_default_counts_like_a_closure():
    calls = [(lambda word=word: anything(word)) for word in "aab"]
    assert [await ran(call, returns=None) for call in calls] == [True, False, True]


PROGRAM = """
import string
MODE, PROMPT, TEMPLATE = {mode!r}, {prompt!r}, string.Template({template!r})

def wording(topic):
    return PROMPT.format(topic=topic) + TEMPLATE.substitute(x=1) + ticket.title

async def ask():
    if MODE == "loud":
        print("asking")
    return await agent.run(wording("parsers") + {literal!r})
"""
WORDS = {
    "mode": "quiet",
    "prompt": "Write about {topic}. ",
    "template": "Use $x page. ",
    "literal": " Be brief.",
    "title": "First ticket",
}


@pytest.mark.parametrize("changed", WORDS)
async def test_a_prompt_counts_wherever_its_text_is_kept(changed):
    async def run_program(words):
        names = {"agent": echo(), "ticket": Ticket(words["title"])}
        exec(PROGRAM.format(**words), names)
        return await ran(names["ask"], returns=Outcome)

    assert [await run_program(WORDS), await run_program(WORDS)] == [True, False]
    assert await run_program({**WORDS, changed: "Other words."}) == (changed != "mode")


@pytest.mark.parametrize(
    ("before", "after", "is_other_work"),
    [
        ("{}", "{}; options.notes = 'Be brief.'", True),
        ("{}", "{}; EXTRA = 'Be brief.'", True),
        ("{}", "{}; EXTRAS = ('Be brief.',)", True),
        ("{}", "{}; options.unread = 'Be brief.'", False),
        (
            "{}; ask = lambda: agent.run(request)",
            "{}; ask = lambda: agent.run(request + ' Be brief.')",
            True,
        ),
    ],
)
async def test_text_that_is_added_to_a_prompt_counts(before, after, is_other_work):
    async def run_program(source):
        options = argparse.Namespace(notes=None, unread=None)
        names = {"agent": echo(), "request": "Do it.", "options": options}
        usual = (
            "EXTRA, EXTRAS = '', (); "
            "ask = lambda: agent.run(' '.join([request, EXTRA, *EXTRAS, options.notes or '']))"
        )
        exec(source.format(usual), names)
        return await ran(names["ask"], returns=Outcome)

    assert [await run_program(each) for each in (before, before)] == [True, False]
    assert await run_program(after) == is_other_work


async def test_a_prompt_in_an_objects_field_counts_and_its_scratch_does_not():
    class Feature:
        def __init__(self, request, seen):
            self.request, self.seen = request, seen

        async def build(self) -> Outcome:
            self.seen.append(self.request)
            return await echo().run(f"Build {self.request}")

    assert await ran(Feature("a parser", ["a parser"]).build)
    assert not await ran(Feature("a parser", []).build)
    assert await ran(Feature("a lexer", []).build)


async def test_another_directory_is_other_work_unless_the_store_moved_with_it(tmp_path):
    async def runs_in(cwd, store_path):
        calls = []
        async with (
            or_throw(await open_sqlite_store(store_path, int)) as store,
            flow(store=store, cwd=cwd),
        ):
            await stage("s", lambda: anything(calls.append(1)), returns=None)
        return bool(calls)

    assert await runs_in("a", "a/store/db")
    shutil.move(tmp_path / "a", tmp_path / "moved")
    assert not await runs_in("moved", "moved/store/db")
    assert await runs_in("b", "moved/store/db")


class Program:
    """Stages that note when they run, and fail on demand."""

    def __init__(self):
        self.calls, self.failing, self.reasons = [], set(), {}

    async def work(self, name, *inputs) -> Result[None, str]:
        self.calls.append(name)
        await trio.lowlevel.checkpoint()
        return Err("failed") if name in self.failing else Ok(None)

    def stage(self, name, *inputs):
        return stage(name, self.work, name, *inputs)

    async def run(self, body, *arguments):
        def watch(record):
            if isinstance(record.what, DoneAgain):
                self.reasons[record.what.name] = record.what.reason

        self.calls.clear()
        async with flow(job="job", on_event=watch):
            await body(*arguments)
        return "".join(sorted(self.calls))


async def test_what_came_after_runs_again_even_if_a_kill_comes_between():
    async def body(request, stop=False):
        await program.stage("a")
        await program.stage("b", request)
        if not stop:
            await program.stage("c")

    program = Program()
    assert await program.run(body, "one") == "abc"
    assert await program.run(body, "two", True) == "b"
    assert await program.run(body, "two") == "c"
    assert await program.run(body, "two") == ""
    assert program.reasons == {"b": "its inputs have changed", "c": "work before it was done again"}


@pytest.mark.parametrize("limit", [1, 3, None])
async def test_parallel_stages_are_independent_and_what_follows_depends_on_them(limit):
    async def body(requests):
        jobs = [partial(program.stage, name, request) for name, request in requests.items()]
        if limit:
            await fan_out(jobs, limit=limit)
        else:
            async with trio.open_nursery() as nursery:
                for job in jobs:
                    nursery.start_soon(job)
        await program.stage("z")

    program = Program()
    assert await program.run(body, {"a": "", "b": "", "c": ""}) == "abcz"
    assert await program.run(body, {"c": "", "a": "", "b": ""}) == ""
    assert await program.run(body, {"a": "new", "c": "", "b": ""}) == "az"
    assert await program.run(body, {"b": "", "c": "", "a": "new"}) == ""


async def test_a_stage_that_succeeds_at_last_does_not_repeat_those_after_it():
    async def body():
        for name in "abc":
            await program.stage(name)

    program = Program()
    program.failing.add("b")
    assert await program.run(body) == "abc"
    program.failing.clear()
    assert await program.run(body) == "b"


async def test_inner_stages_belong_to_their_request_but_outlast_a_raised_number():
    async def outer(request, bound) -> Result[None, str]:
        await program.stage("a")
        return await program.stage("b")

    program = Program()
    program.failing.add("b")
    body = partial(stage, "outer", outer)
    assert await program.run(body, "one", 1) == "ab"
    assert await program.run(body, "one", 2) == "b"
    assert await program.run(body, "two", 2) == "ab"
    program.failing.clear()
    assert await program.run(body, "two", 2) == "b"
    assert await program.run(body, "two", 3) == "ab"


async def test_an_unfinished_second_request_does_not_leave_the_first_ones_result():
    program = Program()
    assert await program.run(program.stage, "a", "one") == "a"
    program.failing.add("a")
    assert await program.run(program.stage, "a", "two") == "a"
    assert await program.run(program.stage, "a", "one") == "a"


async def test_a_session_goes_on_from_the_turns_that_were_skipped():
    async def talk(*prompts):
        async with flow(job="job"), agent.session() as session:
            for prompt in prompts:
                await stage(prompt, session.run, prompt)

    agent = echo()
    await talk("first")
    await talk("first", "second")
    assert [(call.prompt, call.history) for call in agent.calls] == [
        ("first", ()),
        ("second", ("first",)),
    ]


async def test_a_job_and_a_store_are_not_both_given():
    async with or_throw(await open_sqlite_store("db", int)) as store:
        with pytest.raises(ValueError, match="not both"):
            flow(job="job", store=store)


async def test_a_job_inside_a_stage_is_the_same_job_as_outside():
    program = Program()
    assert await program.run(program.stage, "a") == "a"
    async with flow(job="outer"):
        assert await stage("call", program.run, program.stage, "a", returns=str) == ""


@pytest.mark.parametrize("how", ["in a loop", "in a call", "in fan_out", "in a nursery"])
async def test_each_item_keeps_its_worktree_when_the_list_changes(project, how):
    async def enter(item):
        async with git().worktree() as made:
            places[item["name"]] = or_throw(made).path

    async def enter_all(*names):
        places.clear()
        async with flow(job="job"), trio.open_nursery() as nursery:
            items = []
            for name in names:  # a loop that is over has no say
                items += [{"name": name}]
            if how == "in fan_out":
                await fan_out([partial(as_job, enter, item) for item in items])
            for item in items:
                if how == "in a loop":
                    async with git().worktree() as made:
                        places[item["name"]] = or_throw(made).path
                elif how == "in a call":
                    await enter(item)
                elif how == "in a nursery":
                    nursery.start_soon(enter, item)
        return {**places}

    async def as_job(fn, item):
        return Ok(await fn(item))

    places = {}
    first, second = await enter_all("a", "b", "c"), await enter_all("c", "b", "d")
    assert [first[name] for name in "bc"] == [second[name] for name in "bc"]
    assert len({*first.values(), *second.values()}) == 4


async def test_an_item_keeps_its_worktree_from_a_channel_and_in_a_handler(project):
    async def enter_all(*names):
        places, (send, receive) = {}, trio.open_memory_channel(len(names))
        with send:
            for name in names:
                send.send_nowait((name, "more"))
        async with flow(job="job"):
            async for received, *_ in receive:
                async with git().worktree() as made:
                    places[received, "channel"] = or_throw(made).path
            received = None
            for failed in names:
                try:
                    raise ValueError(failed)
                except ValueError:
                    async with git().worktree() as made:
                        places[failed, "handler"] = or_throw(made).path
        return places

    first, second = await enter_all("a", "b"), await enter_all("b")
    assert second.items() <= first.items()
