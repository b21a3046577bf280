"""`show_progress` in a user's own program."""

import io
import json
import re
import signal
import subprocess
import sys

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from orca_trio import (
    BackendFailed,
    Err,
    NothingToCommit,
    ToolCall,
    Usage,
    fallback,
    flow,
    loop,
    retry,
    show_progress,
    stage,
    times,
)
from orca_trio._conversation.records import DoneAgain, current_reporter, in_job, observing
from orca_trio._display.board import Board
from orca_trio._display.text import harmless
from orca_trio._display.view import MOST_LINES, draw_frame
from orca_trio.testing import FakeBackend, Stall
from tests.cli.running import HOSTILE
from tests.support import result_of

PYTHON = [sys.executable, "-c"]
PROGRAM = """
import logging, pathlib, sys, trio
from orca_trio import show_progress, stage
from orca_trio.testing import FakeBackend, Stall
logging.basicConfig(format="%(message)s")

async def work():
    async with FakeBackend(Stall()).autonomous("wait"):
        while not pathlib.Path("go").exists():
            await trio.sleep(0.01)
        logging.warning("one\\ntwo\\nthree")
        print("half", end="")
        await trio.sleep(0.25)  # several frames
        print(" and half")

assert "rich" not in sys.modules
try:
    with show_progress():
        trio.run(stage, "build", work)
except KeyboardInterrupt:
    print("interrupted")
assert "write" not in vars(sys.stdout) | vars(sys.stderr)
"""


def busy(command):
    return FakeBackend(lambda call: [ToolCall("1", "Bash", {"command": command}), Stall()])


async def test_plain_lines_tell_stages_cycles_agents_and_totals(capsys):
    agent = FakeBackend("a", "b", BackendFailed("fake", HOSTILE), usage=Usage(600, cost_usd=0.25))
    async with flow(), show_progress():
        with show_progress():  # nested blocks tell nothing twice
            await stage("draft", loop("polish").reason(agent, "go").until(times(2)).run, None)
        await stage(HOSTILE, agent.run, HOSTILE)
    captured = capsys.readouterr()
    lines = [line.split("  ")[0] for line in captured.err.split("\n")]
    assert lines[:5] == [
        "▸ draft started",
        "↻ polish cycle 1 started",
        "▸ fake #1 started: go",
        "✓ fake #1 done",
        "↻ polish cycle 1 ended, 1 left",
    ]
    assert lines[9:11] == ["✓ polish stopped after 2 cycles: converged", "✓ draft done"]
    assert lines[-2].startswith("agents: 2 done, 1 failed")
    assert lines[-2].endswith("1.8k tokens · $0.75")  # the failed run cost as much
    assert "[bold red]markup[/] failed" in lines[-3]
    assert "".join(lines).isprintable()
    assert captured.out == ""


async def test_a_failed_stage_says_why_unless_its_run_has(capsys):
    async def refuse():
        return Err(NothingToCommit())

    with show_progress():
        await stage("commit", refuse)
        await stage("build", FakeBackend(BackendFailed("fake", "it fell over")).run, "go")
    shown = capsys.readouterr().err
    assert "✗ commit failed: nothing is staged to commit  " in shown
    assert shown.count("it fell over") == 1


async def test_stages_that_long_paths_name_can_be_told_apart(capsys):
    with show_progress():
        await stage(f"/home/{'very/' * 20}deep/billing", FakeBackend("done").run, "go")
    assert "go  [/home/very…ry/very/very/very/deep/billing]" in capsys.readouterr().err


async def test_a_frame_puts_agents_beneath_their_own_stage():
    board = Board()
    with observing(board):
        async with trio.open_nursery() as nursery:
            for name in ("first", "second"):
                nursery.start_soon(stage, name, busy(f"make {name}").run, "go")
            await trio.testing.wait_all_tasks_blocked()
            *rows, totals = map(str, draw_frame(board, 100, 24))
            nursery.cancel_scope.cancel()
    for heading, agent in (rows[:2], rows[2:]):
        assert agent.startswith("  ")
        assert f"Bash make {heading.split()[1]}" in agent
    assert totals.startswith("agents: 2 running")
    assert draw_frame(board, 100, 24) == []


async def test_plain_lines_name_the_job_and_the_stage_and_why_work_is_repeated(capsys):
    agent = FakeBackend([ToolCall("1", "Bash", {"command": "make"}), "ok"])
    with show_progress(), in_job("nightly"):
        current_reporter().report(DoneAgain("build", "its arguments differ"))
        await stage("build", loop("repair").reason(agent, "go").until(times(1)).run, None)
        with in_job(HOSTILE * 9):
            current_reporter().report(DoneAgain(HOSTILE, HOSTILE))
    *lines, hostile, _ = re.sub(r"  \d[^[]*\[", "  [", capsys.readouterr().err).split("\n")
    assert lines == [
        "! build is done again: its arguments differ  [nightly]",
        "▸ build started  [nightly]",
        "↻ repair cycle 1 started  [nightly: build]",
        "▸ fake #1 started: go  [nightly: build/repair/1]",
        "  fake #1 Bash make  [nightly: build/repair/1]",
        "✓ fake #1 done  [nightly: build/repair/1]",
        "↻ repair cycle 1 ended, 0 left  [nightly: build]",
        "✓ repair stopped after 1 cycle: converged  [nightly: build]",
        "✓ build done  [nightly]",
    ]
    assert hostile.isprintable()
    assert hostile.endswith("…]")


@pytest.mark.parametrize("columns", [120, 60, 40, 20, 8])
@pytest.mark.parametrize("tail", ["", HOSTILE + "宽" * 99])
async def test_a_frame_names_each_job_and_stage_once(columns, tail):
    board = Board()

    async def watched_from_inside(nursery):
        with observing(board):
            busy("make").start_soon(nursery, "go")

    async with trio.open_nursery() as nursery:
        with in_job(f"api{tail}"):
            await stage(f"lint{tail}", watched_from_inside, nursery)
        with in_job(f"web{tail}"), observing(board):
            nursery.start_soon(stage, f"plan{tail}", busy("make").run, "go")
        await trio.testing.wait_all_tasks_blocked()
        lone, heading, beneath, _ = frame = list(map(str, draw_frame(board, columns, 24)))
        nursery.cancel_scope.cancel()
    assert all(cell_len(line) < columns and line.isprintable() for line in frame)
    if columns >= 40:
        assert re.search(r"fake #1 +\[api.*: lint", lone)
        assert re.search(r"plan.*\[web", heading)
        assert "web" not in beneath


async def test_a_row_shows_a_wait_and_then_the_backend_that_took_over(autojump_clock):
    limited = BackendFailed("fake", "spent", "rate_limited", retry_after=10)
    first = FakeBackend([ToolCall("1", "Bash", {"command": "make"}), limited], limited, tag="first")
    agent, board = fallback(retry(first, attempts=2), FakeBackend(Stall(), tag="spare")), Board()
    with observing(board):
        async with agent.autonomous("go"):
            [row] = board.rows.values()
            await trio.sleep(5)
            assert (row.title, row.activity) == ("first #1", "retry 1")
            await trio.sleep(10)
            assert row.title == "spare #1"


async def test_a_frame_of_a_thousand_agents_fits_any_terminal():
    board, agent = Board(), busy(f"{HOSTILE} {'宽' * 300}")
    with observing(board):
        async with trio.open_nursery() as nursery:
            for _ in range(1000):
                agent.start_soon(nursery, f"{HOSTILE} {'宽' * 300}")
            await trio.testing.wait_all_tasks_blocked()
            sizes = [(200, 60), (80, 24), (40, 8), (20, 5)]
            frames = {size: list(map(str, draw_frame(board, *size))) for size in sizes}
            nursery.cancel_scope.cancel()
    for (columns, lines), frame in frames.items():
        assert len(frame) <= min(MOST_LINES, lines - 2)
        assert all(cell_len(line) < columns and line.isprintable() for line in frame)
        assert f"and {1002 - len(frame)} more" in frame[-2]


def test_prints_and_logging_are_not_garbled(machine):
    with machine.on_terminal(PROGRAM, command=PYTHON) as (process, terminal):
        terminal.read_until("1 running")
        (machine.folder / "go").touch()
        *printed, last = terminal.read_all()
        assert process.wait() == 0
    assert printed == ["one", "two", "three", "half and half"]
    assert last.startswith("✓ build done")


def test_ctrl_c_leaves_no_view_behind_and_a_piped_stdout_stays_piped(machine):
    with machine.on_terminal(PROGRAM, command=PYTHON, stdout=subprocess.PIPE) as (
        process,
        terminal,
    ):
        terminal.read_until("1 running")
        process.send_signal(signal.SIGINT)
        [only] = terminal.read_all()
        assert process.communicate()[0] == b"interrupted\n"
    assert only.startswith("✗ build failed")


def test_a_prompt_and_what_is_typed_at_it_outlast_the_frames(machine):
    program = PROGRAM.replace(
        '        print("half", end="")',
        '        print(await trio.to_thread.run_sync(input, "name? "))',
    )
    with machine.on_terminal(program, command=PYTHON, keyboard=True) as (process, terminal):
        terminal.read_frames(1)
        (machine.folder / "go").touch()
        terminal.read_until("name? ")
        for keys in ("An", "n\n"):
            terminal.read_frames(2)
            terminal.type(keys)
        assert terminal.read_all()[3:-1] == ["name? Ann", "Ann", " and half"]
        assert process.wait() == 0


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_kill_leaves_no_mode_changed_and_no_color_is_obeyed(machine, no_color):
    machine.env["NO_COLOR"] = no_color
    with machine.on_terminal(PROGRAM, command=PYTHON) as (process, terminal):
        terminal.read_frames(2)
        process.kill()
        terminal.read_all()  # which refuses any mode but wrapping, such as a hidden cursor
    assert terminal.raw.count(b"\x1b[?7l") == terminal.raw.count(b"\x1b[?7h")
    assert bool(re.search(rb"\x1b\[[\d;]*m", terminal.raw)) == (not no_color)


def test_a_background_job_draws_no_view_and_rich_loads_in_a_thread(machine):
    prelude = """
import os, sys, threading
os.tcgetpgrp = lambda fd: os.getpgrp() + 1
def watch(event, arguments):
    if event == "import" and arguments[0].startswith("rich"):
        assert threading.current_thread() is not threading.main_thread()
sys.addaudithook(watch)
"""
    (machine.folder / "go").touch()
    with machine.on_terminal(prelude + PROGRAM, command=PYTHON) as (process, terminal):
        assert terminal.read_all()[-1].startswith("✓ build done")
        assert process.wait() == 0
    assert b"running" not in terminal.raw


async def test_a_stuck_stderr_holds_nothing_up(full_pipe, monkeypatch):
    monkeypatch.setattr(sys, "stderr", full_pipe)
    with trio.fail_after(0.9):  # less than the wait that a reader which is keeping up may get
        with show_progress():
            outcome = await FakeBackend("fine").run("go")
        await trio.lowlevel.checkpoint()
    assert result_of(outcome).output == "fine"


@pytest.mark.parametrize("missing", [False, True])
async def test_a_closed_stderr_fails_nothing(missing, monkeypatch):
    with io.StringIO() as closed:
        monkeypatch.setattr(sys, "stderr", None if missing else closed)
    async with show_progress():
        assert result_of(await FakeBackend("fine").run("go")).output == "fine"


@given(st.text(st.characters(categories=["Cc", "Cf", "Zl", "Zp", "Ll", "Po"])))
def test_harmless_json_has_no_controls_and_the_same_meaning(text):
    line = harmless(json.dumps(text + HOSTILE, ensure_ascii=False))
    assert json.loads(line) == text + HOSTILE
    assert not any(character < " " or character in "\x7f\x9b\u202e\u2066" for character in line)
