import shutil

import pytest

from orca_trio import Ok, open_snapshot_store, open_sqlite_store, or_throw
from tests.flows.released import echo, program
from tests.flows.support import ROOT


@pytest.mark.parametrize(
    ("opener", "name"), [(open_sqlite_store, "sqlite"), (open_snapshot_store, "snapshot")]
)
async def test_stages_loops_and_budgets_are_taken_by_name_once(project, opener, name):
    """The fixture is never regenerated. It stopped after two cycles, with `build` unfinished."""

    async def rerun(request):
        agent = echo()
        async with or_throw(await opener(project.parent / "old" / name, int)) as store:
            result = await program(store, agent, request, cycles=3, finish=True)
        return result, [call.prompt for call in agent.calls]

    shutil.copytree(ROOT / "tests/stores/fixtures/v1-flow", project.parent / "old")
    finished = ("the old plan", 3, 330, Ok("220"), 770)
    assert await rerun("any plan") == (finished, ["count", "polish"])
    assert await rerun("any plan") == (finished, [])
    result, prompts = await rerun("a new plan")
    assert (result[0], prompts) == ("a new plan", ["a new plan", *["count"] * 3, "code", "polish"])
