"""One policy, written once, on the four real CLIs."""

import pytest

from orca_trio import Allow, Deny, ToolCall
from orca_trio.testing import CallTool, Delegate, Shell, WriteFile
from tests.agents.helpers import PNG
from tests.agents.test_sandbox import read
from tests.support import collect, result_of

pytestmark = pytest.mark.agents


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def test_one_policy_gives_the_same_denials_and_the_same_facts(name, agent, model):
    work, asked = model.workdir, []
    (work / "tests").mkdir()
    (work / "alias").symlink_to("tests")
    for folder in (work, model.home):
        (folder / "picture.png").write_bytes(PNG)

    def policy(request):
        asked.append(request)
        if request.kind == "shell" and "git push" in request.command:
            return Deny("no pushing")
        if request.kind == "edit" and any(p.is_relative_to(work / "tests") for p in request.paths):
            return Deny("leave the tests alone")
        return Allow()

    quoted = """echo "it's" '$HOME' > allowed"""
    steps = [
        Shell(quoted),
        Shell("touch pushed; git push"),
        WriteFile(work / "code.py", "x\n"),
        WriteFile(work / "tests/test_code.py", "x\n"),
        WriteFile(work / "alias/test_linked.py", "x\n"),
        read(name, work / "picture.png"),
        read(name, model.home / "picture.png"),
        CallTool("add", {"a": 1, "b": 2}),
    ]
    events, outcome = await collect(agent, model.prompt(*steps), on_approval=policy, tools=[add])
    reasons = [denial.reason for denial in result_of(outcome).denials]
    assert reasons == ["no pushing", "leave the tests alone", "leave the tests alone"]
    assert list((work / "tests").iterdir()) == []
    assert [(work / each).exists() for each in ("allowed", "code.py", "pushed")] == [
        True,
        True,
        False,
    ]

    calls = [event for event in events if isinstance(event, ToolCall)]
    assert [(call.kind, call.command, call.paths) for call in calls] == [
        ("shell", quoted, ()),
        ("shell", "touch pushed; git push", ()),
        ("edit", None, (work / "code.py",)),
        ("edit", None, (work / "tests/test_code.py",)),
        ("edit", None, (work / "alias/test_linked.py",)),
        ("read", None, (work / "picture.png",)),
        ("read", None, (model.home / "picture.png",)),
        ("python", None, ()),
    ]
    expected = [*calls[:5], calls[6]]
    assert [(r.call_id, r.kind, r.command) for r in asked] == [
        (call.id, call.kind, call.command) for call in expected
    ]
    assert [request.paths for request in asked[3:]] == [
        (work / "tests/test_code.py",),
        (work / "tests/test_linked.py",),
        (model.home / "picture.png",),
    ]


async def test_a_policy_binds_subagents_and_cannot_widen_the_sandbox(name, agent, model):
    def policy(request):
        return Deny("not that") if "forbidden" in (request.command or "") else Allow()

    outside = Shell(f"touch {model.home}/outside"), WriteFile(model.home / "outside", "x\n")
    task = model.prompt(Shell("touch forbidden"), Shell("touch fine"))
    steps = [*outside, Shell("touch fine") if name == "pi" else Delegate(task)]
    result_of(await agent.run(model.prompt(*steps), on_approval=policy))
    assert not (model.home / "outside").exists()
    assert sorted(path.name for path in model.workdir.iterdir()) == [".git", "fine"]
