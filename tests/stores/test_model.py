"""Random histories against a model, and the cost of a call against the length of the history."""

import errno
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import trio
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)

from orca_trio import Ok
from orca_trio._stores import ledger

from .support import MemoryStorage, State, complaint, store_on

states = st.builds(State, st.integers(0, 2), st.text(max_size=2))
keys = st.sampled_from(["a", "A", "../a", ""])
values = st.none() | st.integers()


class StoreMachine(RuleBasedStateMachine):
    hashes, branches = Bundle("hashes"), Bundle("branches")

    def __init__(self, open_store):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.open = lambda: trio.run(open_store, self.folder / "store", State).unwrap()
        self.store = self.open()
        self.history, self.states, self.notes = [], {}, {}

    def teardown(self):
        trio.run(self.store.aclose)
        shutil.rmtree(self.folder)

    @rule(target=hashes, state=states, notes=st.dictionaries(keys, values))
    def checkpoint(self, state, notes):
        digest = trio.run(lambda: self.store.checkpoint(state, notes=notes)).unwrap()
        self.history.append(digest)
        assert self.states.setdefault(digest, state) == state
        self.notes.update(notes)
        return digest

    @rule(target=branches, origin=hashes | branches)
    def branch(self, origin):
        name = trio.run(self.store.branch, origin).unwrap()
        assert name not in self.states
        self.states[name] = self.states[origin]
        return name

    @rule(name=branches, state=states)
    def save_branch(self, name, state):
        assert trio.run(self.store.save_branch, name, state) == Ok(name)
        self.states[name] = state

    @rule(key=keys, value=values)
    def save_note(self, key, value):
        assert trio.run(self.store.save_note, key, value) == Ok(None)
        self.notes[key] = value

    @rule()
    def reopen(self):
        trio.run(self.store.aclose)
        self.store = self.open()

    @invariant()
    def agrees_with_the_model(self):
        trio.run(self.compare)

    async def compare(self):
        newest = self.states[self.history[-1]] if self.history else None
        assert await self.store.load() == Ok(newest)
        assert await self.store.history() == Ok(self.history)
        assert await self.store.merge(self.states, list) == Ok(list(self.states.values()))
        for key in ("a", "A", "../a", ""):
            note = await self.store.load_note(key, int | None, default="absent")
            assert note == Ok(self.notes.get(key, "absent"))


@mock.patch.object(ledger, "PAGE_LENGTH", 2)
def test_stores_agree_with_a_model(open_store):
    run_state_machine_as_test(
        lambda: StoreMachine(open_store),
        settings=settings(
            max_examples=10, stateful_step_count=20, deadline=None, derandomize=True, database=None
        ),
    )


class Metered(MemoryStorage):
    """Counts the text moved, and fails once it has written `allowance` records."""

    allowance = float("inf")
    moved = 0

    def read(self, key):
        self.moved += len(self.records.get(key, ""))
        return super().read(key)

    def write(self, records):
        for key, text in records.items():
            if self.allowance <= 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            self.allowance -= 1
            self.moved += len(text)
            self.records[key] = text


@pytest.mark.parametrize("written", range(4))  # the state, the older note, the page; never the head
async def test_a_checkpoint_cut_short_at_any_record_changes_nothing(written, monkeypatch):
    monkeypatch.setattr(ledger, "PAGE_LENGTH", 1)
    storage = Metered()
    async with await store_on(storage) as store:
        first = (await store.checkpoint(State(1), notes={"old": 1, "both": 1})).unwrap()
        storage.allowance = written
        assert "free some space" in complaint(await store.checkpoint(State(2), notes={"both": 2}))
        assert await store.load() == Ok(State(1))
        assert await store.history() == Ok([first])
        assert await store.load_note("old", int) == await store.load_note("both", int) == Ok(1)


async def test_the_work_of_a_call_does_not_grow_with_the_history():
    storage, costs = Metered(), []
    async with await store_on(storage) as store:
        for count in range(1000, 1600):
            storage.moved = 0
            await store.checkpoint(State(count), notes={f"note {count}": 1})
            await store.load()
            await store.load_note("note 1000", int)
            costs.append(storage.moved)
    assert costs[500:600] == costs[100:200]
