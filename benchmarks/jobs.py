"""What a durable stage costs: beside a DBOS step, inside a repository, and in a long job.

Both sides keep SQLite in the same temporary folder, with `synchronous=FULL`. We use a write-ahead
log. DBOS leaves SQLite's rollback journal on, so it is also timed on a file that has been switched
to a log, and a bare commit to such a file shows what the disk alone costs. Steps are timed from
inside their workflow and stages from inside their job, so neither pays for making its database.
"""

import contextlib
import functools
import os
import sqlite3
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import trio

from benchmarks.git import FILES, FLAT, repository
from benchmarks.harness import interleaved, sample, table
from orca_trio import ToolCall, ToolResult, command, flow, or_throw, stage
from orca_trio.testing import FakeBackend, Say

STEPS = 1_000
ROUNDS = 5
LONG = 10_000
FEW = 10  # each of these stages has its own looks at the tree, as in most jobs
PEER = "DBOS step, rollback journal (its default)"

_CALL = ToolCall("1", "Bash", {}, kind="shell", command="pytest -q tests/test_module.py")
_SCRIPT = [Say("word ", repeat=90), *[_CALL, ToolResult("1", "3 passed in 0.1s")] * 4, "Done."]


async def report():
    table("A durable step, outside a repository", await beside_dbos(), PEER)
    table("A stage inside a repository, in ms", await inside_repositories())
    table("A job of a million events", {"": await long_job()})


async def beside_dbos():
    contenders = {
        PEER: ("jobs.dbos_steps", "delete"),
        "DBOS step, write-ahead log": ("jobs.dbos_steps", "wal"),
        "stage, write-ahead log": ("jobs.plain_stages",),
        "a bare commit, write-ahead log": ("jobs.bare_commits",),
    }
    samples = {name: functools.partial(sample, *call) for name, call in contenders.items()}
    return await interleaved(samples, ROUNDS)


async def dbos_steps(journal):
    # Its plain steps are quicker than its async ones, and need a thread with no event loop.
    return await trio.to_thread.run_sync(_dbos_steps, journal)


def _dbos_steps(journal):
    from dbos import DBOS

    with _database(journal) as (file, database):
        url = f"sqlite:///{file}"
        DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})

        @DBOS.step()
        def double(number: int) -> int:
            return 2 * number

        @DBOS.workflow()
        def steps(count: int) -> dict[str, float]:
            with _each_of(count) as figures:
                for number in range(count):
                    assert double(number) == 2 * number
            return figures

        DBOS.launch()
        steps(FEW)  # what is loaded on first use counts for neither side
        figures = steps(STEPS)
        DBOS.destroy()
        saved = database.execute("SELECT count(*) FROM operation_outputs").fetchall()
        assert saved == [(FEW + STEPS,)]
        assert database.execute("PRAGMA journal_mode").fetchall() == [(journal,)]
    return figures


async def bare_commits():
    with _database("wal") as (_, database):
        database.execute("CREATE TABLE records (key TEXT PRIMARY KEY, json TEXT)")
        with _each_of(STEPS) as figures:
            for number in range(STEPS):
                with database:
                    database.execute("INSERT INTO records VALUES (?, ?)", [number, "x" * 200])
    await trio.lowlevel.checkpoint()
    return figures


async def plain_stages():
    with _state_folder(), tempfile.TemporaryDirectory() as work:
        await _time_job(_plain, FEW, work)
        with _each_of(1) as whole:
            done = await _time_stages(work)
        skipped = await _time_stages(work)
    one_off = whole["ms"] - STEPS * done["ms"]
    return done | {"skipped ms": skipped["ms"], "the job's start and end, ms": one_off}


async def _time_stages(directory):
    async with flow(job="plain", cwd=directory):
        with _each_of(STEPS) as figures:
            for number in range(STEPS):
                await _plain(number)
    return figures


async def inside_repositories():
    rows = {}
    for files in (100, FILES):
        with _state_folder(), repository(files, FLAT) as root:
            rows[f"{files} files"] = {
                name: (await _time_job(take, count, root))["ms"]
                for name, take, count in [
                    (f"plain, one of {FEW}", _plain, FEW),
                    ("skipped", _plain, FEW),
                    ("with a command", _with_command, FEW),
                    ("with a run", _with_run, FEW),
                    ("one of 32 side by side", _side_by_side, 1),
                ]
            }
            rows[f"{files} files"]["one of 32 side by side"] /= 32
    return rows


async def long_job():
    """Each stage is a run of about 100 events. Then `jobs show` reads the history."""
    with _state_folder() as state, tempfile.TemporaryDirectory() as work:
        each = await _time_job(_with_run, LONG, work)
        with _each_of(1) as shown:
            show = [sys.executable, "-m", "orca_trio", "jobs", "show", f"_with_run {LONG}"]
            await trio.run_process(show, capture_stdout=True)
        [history] = await trio.Path(state).rglob("history.jsonl")
        size = (await history.stat()).st_size
    return {"stage ms": each["ms"], "history MiB": size / 2**20, "show ms": shown["ms"]}


async def _time_job(take, count, directory):
    """The cost of each stage. The job's own start and end are shared among them."""
    with _each_of(count) as figures:
        async with flow(job=f"{take.__name__} {count}", cwd=directory):
            for number in range(count):
                await take(number)
    return figures


async def _double(number: int) -> int:
    return 2 * number


async def _touch(name: str) -> None:
    or_throw(await command().run(["touch", name]))


async def _plain(number):
    assert await stage(f"stage {number}", _double, number) == 2 * number


async def _with_command(number):
    await stage(f"stage {number}", _touch, f"made-{number}")


async def _with_run(number):
    await stage(f"stage {number}", FakeBackend(_SCRIPT).run, "Fix the module.")


async def _side_by_side(_):
    async with trio.open_nursery() as nursery:
        for number in range(32):
            nursery.start_soon(_plain, number)


@contextlib.contextmanager
def _each_of(count):
    figures, wall, cpu = {}, time.perf_counter(), time.process_time()
    yield figures
    figures["ms"] = (time.perf_counter() - wall) / count * 1e3
    figures["cpu ms"] = (time.process_time() - cpu) / count * 1e3


@contextlib.contextmanager
def _state_folder():
    with tempfile.TemporaryDirectory() as state, mock.patch.dict(os.environ, XDG_STATE_HOME=state):
        yield state


@contextlib.contextmanager
def _database(journal):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "steps.sqlite")
        with contextlib.closing(sqlite3.connect(file)) as database:
            database.execute(f"PRAGMA journal_mode = {journal}")
            assert database.execute("PRAGMA synchronous").fetchall() == [(2,)]  # FULL by default
            yield file, database
