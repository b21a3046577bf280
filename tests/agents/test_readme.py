"""The README's program, as it is printed, on the real Claude Code."""

import sys
from pathlib import Path

import pytest
import trio

from orca_trio.testing import Say, ScriptedModel, Shell, UsageLimit, WriteFile
from tests.agents.helpers import turns
from tests.support import processes_with

pytestmark = [pytest.mark.agents, pytest.mark.claude]

README = (Path(__file__).parents[2] / "README.md").read_text()
PROGRAM = README.partition("```python\n")[2].partition("```")[0]

# Claude sits out a short limit by itself. So the limit is long, and the clock jumps over it.
SKIP_THE_WAIT = """
import trio, trio.testing, orca_trio

clock, waiting, run = trio.testing.MockClock(rate=1), trio.Event(), trio.run

def watch(record):
    if isinstance(record.what, orca_trio.Retrying):
        print(record.what.message)
        waiting.set()

async def jump():
    await waiting.wait()
    clock.jump(7300)

async def watched(main):
    async with trio.open_nursery() as nursery, orca_trio.flow(on_event=watch):
        nursery.start_soon(jump)
        await main()
        nursery.cancel_scope.cancel()

trio.run = lambda main: run(watched, main, clock=clock)
"""


async def run_program(model, source):
    done = await trio.run_process(
        [sys.executable, "-c", source], cwd=model.workdir, env=model.env, capture_stdout=True
    )
    assert processes_with("HOME", str(model.home)) == []
    return done.stdout.decode().splitlines()


async def test_it_is_confined_waits_out_a_usage_limit_and_pays_for_nothing_twice():
    async with ScriptedModel(subscription=True) as model:
        work, outside = model.workdir, model.home / "outside"
        (work / "sums.py").write_text("def add(a, b): return a - b\n")
        (work / "check.py").write_text("import sums\nassert sums.add(1, 2) == 3\nprint(6 * 7)\n")
        check = f"{sys.executable} -B check.py >> checks 2>&1"
        model.when(
            "Fix the failing test.",
            Shell(f"{check}; touch {outside}"),
            UsageLimit(resets_in=7200, times=1),
            WriteFile(work / "sums.py", "def add(a, b): return a + b\n"),
            Shell(check),
            Say("It passes."),
        )
        model.when("Describe the fix", WriteFile(work / "NOTES.md", "It adds.\n"), Say("Noted."))

        wait, *answers = await run_program(model, SKIP_THE_WAIT + PROGRAM)
        assert "trying again in" in wait
        assert answers == ["It passes.", "Noted."]
        checks = (work / "checks").read_text()
        assert checks.count("AssertionError") == 1, "the command before the limit ran once"
        assert checks.endswith("\n42\n")
        assert (work / "NOTES.md").read_text() == "It adds.\n"
        assert not outside.exists()
        assert "Carry on from where you stopped" in turns(model)[2].prompt

        paid_for = len(model.requests)
        assert await run_program(model, PROGRAM) == answers
        assert len(model.requests) == paid_for
