"""Blocking calls share a few threads, and none of them can hold the others up for long."""

import math
import threading

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from orca_trio._tasks import _Turnstile, in_thread
from orca_trio.testing import CallTool, FakeBackend

CROWD = _Turnstile.PLACES + 2


@pytest.fixture
def places_never_expire(monkeypatch):
    monkeypatch.setattr(_Turnstile, "BRIEF_SECONDS", math.inf)


async def meet_in_threads():
    """Returns only if a whole crowd of calls can be under way at once."""
    barrier = threading.Barrier(CROWD, timeout=30)
    async with trio.open_nursery() as nursery:
        for _ in range(CROWD):
            nursery.start_soon(in_thread, barrier.wait)


async def test_a_crowd_of_brief_calls_takes_turns(places_never_expire):
    go, began = threading.Event(), []

    def work():
        began.append(None)
        assert go.wait(30)

    async with trio.open_nursery() as nursery:
        for _ in range(CROWD):
            nursery.start_soon(in_thread, work)
        await wait_all_tasks_blocked()
        with trio.move_on_after(0.01) as gave_up:
            await in_thread(pytest.fail)
        at_once = len(began)
        go.set()
    assert gave_up.cancelled_caught
    assert at_once <= _Turnstile.PLACES
    assert len(began) == CROWD


async def test_calls_that_are_stuck_lose_their_places():
    await meet_in_threads()


async def test_a_clock_that_stands_still_holds_no_call_back(mock_clock):
    await meet_in_threads()


async def test_python_tools_never_wait_for_a_place(places_never_expire):
    barrier = threading.Barrier(CROWD, timeout=30)

    def meet() -> int:
        """Wait for the others."""
        return barrier.wait()

    async with trio.open_nursery() as nursery:
        backend = FakeBackend(*[CallTool("meet")] * CROWD, tools=[meet])
        conversations = [backend.start_soon(nursery, "go") for _ in range(CROWD)]
    assert {conversation.outcome.type for conversation in conversations} == {"success"}
    assert not barrier.broken
