"""Stores among Trio tasks: checkpoints, cancellation and closing."""

import threading

import pytest
import trio
import trio.testing

from orca_trio import Ok

from .support import MemoryStorage, State, fill, latest, store_on


class Gated(MemoryStorage):
    """Once `gated`, a write waits in its thread until the test lets it through."""

    gated = False
    closes = 0

    def __init__(self):
        super().__init__()
        self.writing, self.proceed = trio.Event(), threading.Event()

    def write(self, records):
        if self.gated:
            trio.from_thread.run_sync(self.writing.set)
            assert self.proceed.wait(60)
        assert not self.closes
        super().write(records)

    def close(self):
        self.closes += 1


@pytest.fixture
async def gated():
    storage = Gated()
    store = await store_on(storage, list[int])
    storage.gated = True
    return storage, store


@pytest.mark.parametrize(
    "call",
    [
        lambda store: store.load(),
        lambda store: store.load("unknown"),
        lambda store: store.checkpoint(State(1)),
        lambda store: store.checkpoint("refused"),
        lambda store: store.history(),
        lambda store: store.branch("unknown"),
        lambda store: store.save_branch("unknown", "refused"),
        lambda store: store.merge([], len),
        lambda store: store.save_note("key", 1),
        lambda store: store.load_note("key", int),
    ],
)
async def test_every_call_is_a_checkpoint_and_is_refused_after_closing(call):
    async with await store_on(MemoryStorage()) as store:
        with trio.testing.assert_checkpoints():
            await call(store)
    with pytest.raises(trio.ClosedResourceError):
        await call(store)


async def test_cancelling_lets_a_started_save_finish_and_drops_a_waiting_one(gated):
    storage, store = gated
    returned = []

    async def save(state):
        returned.append((await store.checkpoint(state)).unwrap())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(save, [1])
        await storage.writing.wait()
        nursery.start_soon(save, [2])
        await trio.testing.wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
        storage.proceed.set()
    assert await store.history() == Ok(returned)
    assert await store.load() == Ok([1])


async def test_a_state_is_saved_as_it_was_at_the_call(gated):
    storage, store = gated
    state = [2]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(store.checkpoint, [1])
        await storage.writing.wait()
        nursery.start_soon(store.checkpoint, state)
        await trio.testing.wait_all_tasks_blocked()
        state.append(3)
        storage.proceed.set()
    assert await store.load() == Ok([2])


async def test_closing_waits_for_the_save_in_progress_and_happens_once(gated):
    storage, store = gated
    async with trio.open_nursery() as nursery:
        nursery.start_soon(store.checkpoint, [1])
        await storage.writing.wait()
        nursery.start_soon(store.aclose)
        nursery.start_soon(store.aclose)
        await trio.testing.wait_all_tasks_blocked()
        storage.proceed.set()
    assert storage.closes == 1
    assert await (await store_on(MemoryStorage(storage.records), list[int])).load() == Ok([1])


async def test_a_cancelled_block_frees_the_lock(open_store, path):
    await fill(open_store, path, State(1))
    with trio.CancelScope() as scope:
        async with (await open_store(path, State)).unwrap():
            scope.cancel()
    assert scope.cancelled_caught
    assert await latest(open_store, path) == Ok(State(1))
