"""`FakeClaude` asks before it acts, as the real CLI does. `FakeBackend` is held to the same."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import trio

import orca_trio
from orca_trio import Allow, Cancelled, Deny, ToolResult, flow
from orca_trio.testing import FakeBackend, FakeClaude, Say, Shell, WriteFile
from tests.support import result_of

STEPS = (Shell("touch ran"), WriteFile("new/written", "text"), Say("over"))

both_fakes = pytest.mark.parametrize(
    "fake",
    [FakeClaude, lambda *steps, **options: FakeBackend(lambda call: steps, **options)],
    ids=["FakeClaude", "FakeBackend"],
)


def files_in(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


@both_fakes
@pytest.mark.parametrize(
    ("decisions", "files"),
    [
        ([Deny("no"), Deny("no")], []),
        ([Deny("no"), Allow()], ["written"]),
        ([Allow(), Allow()], ["ran", "written"]),
    ],
)
async def test_it_asks_obeys_and_lists_each_refusal_once(fake, decisions, files, tmp_path):
    asked = []

    async def decide(request):
        asked.append(request)
        return decisions[len(asked) - 1]

    async with fake(*STEPS, cwd=tmp_path).interactive("go", on_approval=decide) as convo:
        results = [event async for event in convo.events() if isinstance(event, ToolResult)]
    refused = [isinstance(decision, Deny) for decision in decisions]
    assert (asked[0].input["command"], asked[1].input["content"]) == ("touch ran", "text")
    assert files_in(tmp_path) == files
    assert [(each.is_error, each.output == "no") for each in results] == [(r, r) for r in refused]
    denials = [(each.tool, each.reason) for each in result_of(convo.outcome).denials]
    assert denials == [(each.tool, "no") for each, no in zip(asked, refused, strict=True) if no]


@both_fakes
async def test_a_wait_for_approval_can_be_cancelled_and_the_session_goes_on(fake, tmp_path):
    asked = trio.Event()

    async def ponder(request):
        asked.set()
        await trio.sleep_forever()

    async with fake(Shell("echo $PPID >> pids"), cwd=tmp_path).session() as session:
        result_of(await session.run("go"))
        async with session.interactive("go", on_approval=ponder) as convo:
            with trio.fail_after(30):
                await asked.wait()
            await convo.cancel("enough")
        assert convo.outcome == Cancelled("enough")
        assert result_of(await session.run("go")).denials == ()
    first, second = (tmp_path / "pids").read_text().split()
    assert first == second  # a process that ignored the interrupt would have been replaced


def test_another_command_is_refused():
    with pytest.raises(TypeError, match="command"):
        FakeClaude(command=["claude"])


def test_it_works_when_the_package_is_in_a_zip(tmp_path):
    root = Path(orca_trio.__file__).parents[1]
    archive = shutil.make_archive(str(tmp_path / "library"), "zip", root, "orca_trio")
    program = f"""
import sys; sys.path.insert(0, {archive!r})
import trio, orca_trio.testing as kit
assert ".zip" in kit.__file__
print(trio.run(kit.FakeClaude(kit.Say("zipped")).run, "go").result.output)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert done.stdout == b"zipped\n", done.stderr


@both_fakes
async def test_a_cost_budget_lets_runs_through_until_it_is_spent(fake):
    agent = fake(Say("done"))
    async with flow(cost_budget=0.0015) as spending:
        outputs = [result_of(await agent.run("go")).output for _ in range(2)]
        assert isinstance(await agent.run("go"), Cancelled)
    assert (outputs, spending.usage.cost_usd) == (["done", "done"], 0.002)
