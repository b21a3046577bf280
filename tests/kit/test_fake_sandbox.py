"""`FakeBackend` holds its tools to the sandbox and the policy, as the real backends do."""

import threading

import pytest
import trio

from orca_trio import Allow, Deny, Notice, Sandbox, ToolCall, ToolResult, UnsupportedFeature
from orca_trio._sandbox import host
from orca_trio.testing import CallTool, Delegate, FakeBackend, Shell, WriteFile
from tests.support import collect, result_of

confining = pytest.mark.skipif(not host.mechanism().cuts_network, reason="this host cannot confine")


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home/.ssh").mkdir(parents=True)
    (tmp_path / "home/.ssh/id").write_text("made-up key")
    return tmp_path / "home"


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def run(home, work):
    async def run(*steps, **options):
        env = {"HOME": str(home), "MY_TOKEN": "made-up token"}
        return await collect(FakeBackend(steps, cwd=work, env=env), "go", **options)

    return run


def outputs(events):
    return [event.output for event in events if isinstance(event, ToolResult)]


async def test_a_plain_policy_sees_what_it_would_on_a_real_backend(run, work, autojump_clock):
    (work / "tests").mkdir()
    (work / "alias").symlink_to("tests")
    asked = []

    def policy(request):
        asked.append(request)
        threading.Event().wait(0.005)  # the clock must not jump to a timeout meanwhile
        edits_tests = any(path.is_relative_to(work / "tests") for path in request.paths)
        return Deny("no") if edits_tests or "git push" in (request.command or "") else Allow()

    async def add(a: int) -> int:
        return a + 1

    steps = [Shell("touch pushed; git push"), WriteFile("a", ""), WriteFile("alias/b", "")]
    others = [CallTool("add", {"a": 1}), CallTool("unknown"), Delegate("look")]
    events, outcome = await run(*steps, *others, on_approval=policy, tools=[add])
    calls = [event for event in events if isinstance(event, ToolCall)]
    assert [(call.kind, call.command, call.paths) for call in calls] == [
        ("shell", steps[0].command, ()),
        ("edit", None, (work / "a",)),
        ("edit", None, (work / "alias/b",)),
        *((kind, None, ()) for kind in ("python", "other", "agent")),
    ]
    assert [(r.call_id, r.kind, r.command) for r in asked] == [
        (call.id, call.kind, call.command) for call in calls[:3]
    ]
    assert asked[2].paths == (work / "tests/b",)
    assert [denial.tool for denial in result_of(outcome).denials] == ["shell", "write"]
    assert sorted(path.name for path in work.rglob("*")) == ["a", "alias", "tests"]
    assert trio.current_time() == 0


async def test_an_async_policy_waits_on_the_mock_clock(run, autojump_clock):
    async def ponder(request):
        await trio.sleep(1000)
        return Allow()

    _, outcome = await run(WriteFile("a", ""), on_approval=lambda request: ponder(request))
    assert (result_of(outcome).denials, trio.current_time()) == ((), 1000)


@confining
async def test_both_tools_are_confined_until_the_sandbox_is_widened(run, home, autojump_clock):
    look = Shell("cat ~/.ssh/id 2>&1; echo $MY_TOKEN")
    steps = [WriteFile(home / "a", ""), Shell("touch ~/b"), look]
    events, outcome = await run(*steps)
    assert [path.name for path in home.glob("?")] == []
    assert "made-up" not in str(outputs(events))
    [denial], [notice] = result_of(outcome).denials, [e for e in events if isinstance(e, Notice)]
    assert "Sandbox(write=" in denial.reason
    assert "sandbox=False" in notice.message

    events, _ = await run(look, sandbox=Sandbox(pass_env=["MY_TOKEN"]))
    assert outputs(events)[0].endswith("\nmade-up token\n")
    events, _ = await run(*steps, sandbox=False, trust_project=True)
    assert sorted(path.name for path in home.glob("?")) == ["a", "b"]
    assert outputs(events)[2] == "made-up keymade-up token\n"


@confining
async def test_read_only_has_a_shell_that_can_only_look(run, work):
    (work / "a").write_text("text")
    events, outcome = await run(Shell("cat a"), Shell("rm a"), access="read-only")
    assert outputs(events)[0] == (work / "a").read_text() == "text"
    assert len(result_of(outcome).denials) == 1


@pytest.mark.default_sandbox
async def test_a_host_that_cannot_confine(run, work, home, monkeypatch, caplog):
    monkeypatch.setattr(host, "mechanism", lambda: host.Mechanism("it has no means"))
    events, outcome = await run(Shell("touch a; echo $MY_TOKEN"), WriteFile(home / "b", ""))
    assert ((work / "a").exists(), outputs(events)[0]) == (True, "\n")
    assert [denial.tool for denial in result_of(outcome).denials] == ["write"]
    assert "runs commands unconfined" in caplog.text

    _, outcome = await run(Shell("rm a"), access="read-only")
    assert [denial.tool for denial in result_of(outcome).denials] == ["shell"]
    _, outcome = await run(Shell("rm a"), sandbox=Sandbox())
    assert isinstance(outcome.error, UnsupportedFeature)
    assert (work / "a").exists()
