"""A store that knows which notes it lacks never takes one that it has for absent."""

import pytest
import trio

from orca_trio import Ok, or_throw

NAMES = dict.fromkeys(["plain", "with a state", "with an older state", "absent"], int)


async def save_in_every_way(store):
    or_throw(await store.save_note("plain", 1))
    or_throw(await store.checkpoint(0, notes={"with an older state": 3}))
    or_throw(await store.checkpoint(0, notes={"with a state": 2}))


async def test_notes_are_found_whether_saved_before_or_after_the_listing(open_store, path):
    async with or_throw(await open_store(path, int)) as store:
        assert await store._load_notes(NAMES) == Ok([None] * 4)
        await save_in_every_way(store)
        for each in (store, None):
            async with each or or_throw(await open_store(path, int)) as reader:
                found = [or_throw(await reader._load_notes({name: int})) for name in NAMES]
                assert found == [[1], [2], [3], [None]]


async def test_a_closed_store_does_not_answer_from_its_listing(open_store, path):
    async with or_throw(await open_store(path, int)) as store:
        or_throw(await store._load_notes(NAMES))
    with pytest.raises(trio.ClosedResourceError):
        await store._load_notes(NAMES)


@pytest.mark.parametrize("listed", ["before", "after"])
async def test_a_checkpoints_note_can_be_overwritten_once_notes_are_listed(
    open_store, path, listed
):
    async with or_throw(await open_store(path, int)) as store:
        if listed == "before":
            or_throw(await store._load_notes(NAMES))
        or_throw(await store.checkpoint(1, notes={"kept": 1}))
        or_throw(await store._load_notes(NAMES))
        or_throw(await store.save_note("kept", 2))
        assert await store.load_note("kept", int) == Ok(2)
