"""The shipped checks pass on good stores and catch bad ones; old stores still open."""

import collections
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from orca_trio import Ok, StateStore
from orca_trio.testing import check_state_store

from .support import MemoryStorage, State

FIXTURES = Path(__file__).parent / "fixtures"


def opener_for(storage_class):
    places = collections.defaultdict(dict)
    return lambda path, state_type: StateStore.open(lambda: storage_class(places[path]), state_type)


class Forgetful(MemoryStorage):
    def close(self):
        self.records.clear()


class Clipping(MemoryStorage):
    def write(self, records):
        super().write({key: text[:65535] for key, text in records.items()})


async def test_built_in_stores_keep_every_rule(open_store):
    await check_state_store(open_store)


async def test_two_methods_make_a_store():
    await check_state_store(opener_for(MemoryStorage), exclusive=False)


@pytest.mark.parametrize(
    ("storage_class", "rule"),
    [
        (Forgetful, "history survives reopening"),
        (Clipping, "any text comes back exactly"),
        (MemoryStorage, "a second writer is refused"),
    ],
)
async def test_a_broken_rule_is_named(storage_class, rule):
    with pytest.raises(AssertionError, match=rule):
        await check_state_store(opener_for(storage_class))


async def test_format_version_1_still_opens(kind, open_store, tmp_path):
    """These fixtures are never regenerated: a new format adds its own beside them."""
    shutil.copytree(FIXTURES / "v1", tmp_path, dirs_exist_ok=True)
    [branch] = (file.stem for file in tmp_path.glob("snapshot/orca-store/branches/*"))
    async with (await open_store(tmp_path / kind, State)).unwrap() as store:
        hashes = (await store.history()).unwrap()
        assert await store.merge(hashes, list) == Ok([State(0)] * 100 + [State(1, "é🐋")])
        assert await store.load() == Ok(State(1, "é🐋"))
        assert await store.load(branch) == Ok(State(2))
        assert await store.load_note("stage/plan", list[str]) == Ok(["read", "fix"])
        assert await store.load_note("iteration", int) == Ok(101)
        assert (await store.checkpoint(State(3))).is_ok()


def test_importing_the_stores_leaves_sqlite_unloaded():
    code = "import sys, orca_trio._stores; sys.exit('sqlite3' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
