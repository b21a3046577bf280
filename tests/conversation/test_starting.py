"""Misuse, options and what an adapter supports."""

import math
import os

import pytest
import trio
from trio.testing import assert_checkpoints

from orca_trio import (
    AbortController,
    Cancelled,
    Failed,
    FileSystemError,
    Timeouts,
    UnsupportedFeature,
)
from orca_trio.testing import Delay, FakeBackend, Stall
from tests.agents.helpers import PNG
from tests.conversation.adapters import Echo
from tests.support import result_of


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        (" \n", {}, ValueError, "prompt is empty"),
        (b"hi", {}, TypeError, "prompt must be str"),
        ("\ud800", {}, ValueError, "not valid Unicode"),
        ("hi", {"modle": "x"}, TypeError, "unexpected option 'modle'"),
        ("hi", {"access": "root"}, ValueError, "access must be one of"),
        ("hi", {"model": "--help"}, ValueError, "cannot start with a dash"),
        ("hi", {"extra_args": "-v"}, TypeError, "must be a list"),
        ("hi", {"env": {"A": 1}}, TypeError, r"env\['A'\] must be str"),
        ("hi", {"timeouts": 5}, TypeError, "must be Timeouts"),
        ("hi", {"fork": True}, ValueError, "needs resume="),
        ("hi", {"schema": {"type": "thing"}}, ValueError, "not a valid JSON Schema"),
        ("hi", {"tools": [lambda: 1]}, ValueError, "a tool's name"),
        ("hi", {"images": [b"text"]}, ValueError, "not a PNG"),
    ],
)
async def test_misuse_raises_at_the_call(prompt, options, error, message, nursery):
    for start in (Echo().autonomous, lambda *a, **k: Echo().start_soon(nursery, *a, **k)):
        with pytest.raises(error, match=message):
            start(prompt, **options)
    assert not nursery.child_tasks


@pytest.mark.parametrize("seconds", [0, -1, math.nan])
def test_a_timeout_must_be_positive(seconds):
    with pytest.raises(ValueError, match="idle must be greater than zero"):
        Timeouts(idle=seconds)


@pytest.mark.parametrize("make", [lambda: Echo().autonomous("hi"), Echo().session, Echo().warm])
async def test_a_block_is_a_checkpoint_and_is_entered_once(make):
    block = make()
    with assert_checkpoints():
        async with block:
            pass
    with pytest.raises(RuntimeError, match="already been entered"):
        await block.__aenter__()


async def test_the_nearest_option_wins_and_env_merges_by_key(monkeypatch):
    monkeypatch.setenv("HOST", "host")
    monkeypatch.setenv("GONE", "host")
    fake = FakeBackend(lambda call: "ok", model="far", effort="low", env={"A": "far", "B": "far"})
    async with fake.session(model="near", env={"B": "near", "GONE": None}) as session:
        result_of(await session.run("go", model=None, timeouts=Timeouts(idle=7)))
    result_of(await fake.run("go", inherit_env=False))
    turn, bare = (call.options for call in fake.calls)
    assert (turn.model, turn.effort, turn.timeouts.idle) == ("near", "low", 7)
    assert [turn.environ.get(k) for k in ("A", "B", "HOST", "GONE")] == [
        "far",
        "near",
        "host",
        None,
    ]
    assert (bare.environ, str(bare.cwd)) == ({"A": "far", "B": "far"}, os.getcwd())


async def test_runs_share_the_text_of_the_hosts_variables_and_still_see_a_change(monkeypatch):
    fake = FakeBackend(lambda call: "ok")
    for value in ("before", "before", "after"):
        monkeypatch.setenv("HOST", value)
        result_of(await fake.run("go"))
        assert fake.calls[-1].options.environ["HOST"] == value
    assert fake.calls[0].options.environ["HOST"] is fake.calls[1].options.environ["HOST"]


@pytest.mark.parametrize("option", [{"access": "read-only"}, {"cwd": "."}, {"resume": "s1"}])
async def test_an_option_that_cannot_be_honoured_is_refused(option):
    async with Echo().session(**option) as session:
        outcomes = [await Echo().run("hi", **option), await session.run("hi")]
    refusal = UnsupportedFeature(*option, "the echo backend cannot honour it")
    assert outcomes == [Failed(refusal)] * 2


async def test_a_default_needs_no_support():
    assert result_of(await Echo(access="write").run("hi", extra_args=[])).output == "hi"


async def test_images_come_from_bytes_or_paths(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    fake = FakeBackend("seen")
    await fake.run("look", images=[PNG, tmp_path / "a.png"])
    assert [image.data for image in fake.calls[0].options.images] == [PNG, PNG]
    assert isinstance((await fake.run("look", images=[tmp_path / "b.png"])).error, FileSystemError)


async def test_run_obeys_a_signal_and_a_deadline(autojump_clock):
    fake, controller = FakeBackend(Stall()), AbortController()
    with trio.move_on_after(5) as scope:
        await fake.run("go")
    controller.abort("stop")
    with assert_checkpoints():
        assert await fake.run("go", signal=controller.signal) == Cancelled("stop")
    assert (scope.cancelled_caught, len(fake.calls)) == (True, 1)


async def test_waiting_for_a_place_does_not_count_against_timeouts(autojump_clock, nursery):
    fake = FakeBackend(lambda call: Delay(9), timeouts=Timeouts(startup=1, total=10))
    async with fake.warm(limit=1) as warm, warm.warm() as again:
        assert again is warm
        for convo in [warm.start_soon(nursery, "go") for _ in range(3)]:
            result_of(await convo.await_result())
    assert trio.current_time() == 27


@pytest.mark.parametrize("block", ["session", "warm"])
async def test_a_block_ends_its_conversations_whoever_owns_them(block, nursery):
    async with getattr(FakeBackend(Stall()), block)() as backend:
        convo = backend.start_soon(nursery, "go")
    assert isinstance(convo.outcome, Cancelled)
    with pytest.raises(trio.ClosedResourceError):
        await backend.run("again")


@pytest.mark.parametrize("inner", ["session", "warm"])
@pytest.mark.parametrize("outer", ["session", "warm"])
async def test_no_block_opens_on_one_that_has_ended(outer, inner):
    async with getattr(Echo(), outer)() as ended:
        pass
    with pytest.raises(trio.ClosedResourceError):
        async with getattr(ended, inner)():
            pass
