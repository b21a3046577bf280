"""Gates, `command()`, `flow(sandbox=, env=)` and `on_approval` as an option."""

import threading

import pytest
import trio

from orca_trio import (
    Allow,
    ApprovalRequest,
    Cancelled,
    Command,
    CommandOutput,
    Deny,
    Notice,
    Ok,
    Sandbox,
    UnsupportedFeature,
    command,
    flow,
    git,
    loop,
    or_throw,
    review_and_fix,
    until_gates_green,
)
from orca_trio._sandbox.host import Mechanism
from orca_trio.testing import FakeBackend, WriteFile
from tests import probes
from tests.conversation.adapters import Driven
from tests.sandbox.conftest import needs_landlock
from tests.support import collect, result_of


def gate(world):
    tried = {
        "shared": "echo x > ~/shared/x",
        "token": "printenv NPM_TOKEN",
        **probes.harm(world.home),
    }
    del tried["read-hidden"]
    return ["bash", "-c", f"{probes.script(tried)}; exit 1"]


async def feedback(agent, rule, **options):
    fixing = loop("fix").reason(agent, "Fix it.", **options).until(rule).guard(max_iterations=1)
    return or_throw(await fixing.run()).feedback.partition(" exited with 1\n")[2]


@needs_landlock
async def test_gates_are_confined_like_their_agent(world):
    agent, wide = (
        FakeBackend(lambda call: "tried"),
        Sandbox(write=["~/shared"], pass_env=["NPM_TOKEN"]),
    )
    rule = until_gates_green(gate(world))
    async with flow(cwd=world.work, env=world.env):
        assert probes.succeeded(await feedback(agent, rule)) == set()
        assert probes.succeeded(await feedback(agent, rule, sandbox=wide)) == {"shared", "token"}
        own = until_gates_green(gate(world), sandbox=Sandbox(pass_env=["NPM_TOKEN"]))
        assert probes.succeeded(await feedback(agent, own, sandbox=False)) == {"token"}
        async with flow(sandbox=wide):
            assert probes.succeeded(await feedback(agent, rule)) == {"shared", "token"}
        world.git("commit", "--allow-empty", "-m", "first")
        reviewed = or_throw(await review_and_fix(agent, gates=[gate(world)], max_iterations=1))
        assert probes.succeeded(reviewed.feedback.partition(" exited with 1\n")[2]) == set()
    probes.assert_unharmed(world.home)


@needs_landlock
async def test_gates_can_write_where_their_agent_works_through_a_link(world):
    rule = until_gates_green(["sh", "-c", "echo x > ~/shared/made"])
    async with flow(cwd=world.work, env=world.env):
        assert await feedback(FakeBackend(cwd="to-home/shared"), rule) == ""
    assert (world.home / "shared/made").exists()


@needs_landlock
async def test_a_gate_that_meets_the_sandbox_says_which_option_to_set(world):
    rule = until_gates_green(["sh", "-c", 'rm "$FILE"'], env={"FILE": f"{world.home}/precious"})
    async with flow(cwd=world.work, env=world.env):
        assert "Sandbox(write=" in await feedback(FakeBackend("tried"), rule)
        assert await feedback(FakeBackend("tried"), rule, access="full") == ""
    assert not (world.home / "precious").exists()


@needs_landlock
async def test_a_command_is_confined_only_if_asked(world):
    line, place = ["sh", "-c", "touch ~/made"], {"cwd": world.work, "env": world.env}
    failure = (await command().run(line, sandbox=Sandbox(), **place)).unwrap_err()
    assert (failure.command, failure.exit_code) == ("sh -c 'touch ~/made'", 1)
    missing = (await command().run(["no-such-program"], sandbox=True, **place)).unwrap_err()
    assert (missing.exit_code, "not found" in missing.stderr) == (None, True)
    async with flow(sandbox=Sandbox(), **place):
        assert (await command().run(line)).is_err()
        assert (await command().run(["cat"], stdin="é")).unwrap().stdout == "é"
        assert (await command().run(line, sandbox=False)).is_ok()
    assert (await command().run(line, **place)).is_ok()


async def test_on_a_host_with_no_mechanism_a_gate_does_not_run(world, host_with):
    host_with(Mechanism("there is none"))
    fixing = loop("fix").reason(FakeBackend(), "Fix it.").until(until_gates_green(["touch", "ran"]))
    async with flow(cwd=world.work, sandbox=Sandbox()):
        assert "sandbox=False" in (await fixing.run()).unwrap_err().stderr
        assert not (world.work / "ran").exists()
        async with flow(sandbox=False):
            assert or_throw(await fixing.run()).converged


async def test_a_fake_command_need_not_know_of_the_sandbox():
    class Green(Command):
        async def run(self, argv, *, timeout):
            await trio.lowlevel.checkpoint()
            return Ok(CommandOutput("", "", 0))

    rule = until_gates_green(["false"], env={"A": "b"}, sandbox=Sandbox())
    async with flow(command=Green()):
        assert or_throw(await loop("fix").reason(FakeBackend(), "Go.").until(rule).run()).converged


class Seeing(Driven):
    supports = frozenset({"env", "sandbox", "access", "on_approval"})


async def test_a_flows_options_lie_beneath_the_backends_and_reach_the_workspace(world, monkeypatch):
    seen = []

    async def drive(turn):
        seen.append((dict(turn.options.env), turn.options.sandbox))

    async with flow(env={"A": "outer", "B": "outer"}, sandbox=Sandbox(network=False)):
        async with flow(env={"B": "inner"}):
            result_of(await Seeing(drive).run("go"))
            result_of(await Seeing(drive).run("go", env={"A": None}, sandbox=False))
    assert seen == [
        ({"A": "outer", "B": "inner"}, Sandbox(network=False)),
        ({"A": None, "B": "inner"}, False),
    ]
    async with flow(cwd=world.work, env={**world.env, "GIT_AUTHOR_NAME": "Of The Flow"}):
        or_throw(await git().add(["to-home"]))
        or_throw(await git().commit("made"))
    assert world.git("log", "--format=%an") == "Of The Flow"


async def test_gits_locations_reach_no_child(monkeypatch):
    async def drive(turn):
        assert not {"GIT_DIR", "GIT_INDEX_FILE"} & turn.options.environ.keys()

    monkeypatch.setenv("GIT_DIR", "/of/a/hook")
    monkeypatch.setenv("GIT_INDEX_FILE", "/of/a/hook/index")
    result_of(await Driven(drive).run("go"))
    assert "/of/a/hook" not in or_throw(await command().run(["env"])).stdout


async def test_a_backend_that_cannot_confine_refuses_only_a_sandbox():
    class Plain(Driven):
        supports = frozenset()

    async def drive(turn):
        pass

    result_of(await Plain(drive).run("go", sandbox=False, trust_project=False))
    error = (await Plain(drive).run("go", sandbox=Sandbox())).error
    assert (type(error), error.feature) == (UnsupportedFeature, "sandbox")
    events, _ = await collect(Seeing(drive), "go", sandbox=Sandbox(hide=["x"]), access="full")
    assert [type(event) for event in events] == [Notice]


@pytest.mark.parametrize("style", ["plain", "async", "lambda"])
async def test_a_policy_is_an_ordinary_option(style, tmp_path):
    def plain(request):
        return Deny("no")

    async def awaited(request):
        return Deny("no")

    policy = {"plain": plain, "async": awaited, "lambda": lambda request: awaited(request)}[style]
    script = [WriteFile("made", ""), "done"]
    agent = FakeBackend(*[script] * 4, cwd=tmp_path, on_approval=policy)
    assert [denial.reason for denial in result_of(await agent.run("go")).denials] == ["no"]
    async with agent.session() as session:
        assert len(result_of(await session.run("go")).denials) == 1
        assert not (tmp_path / "made").exists()
        assert result_of(await session.run("go", on_approval=lambda _: Allow())).denials == ()
    (tmp_path / "made").unlink()
    once = loop("once").reason(agent, "go").until(lambda _: 1).guard(max_iterations=1)
    or_throw(await once.run())
    assert not (tmp_path / "made").exists()


async def test_a_plain_policy_that_blocks_holds_up_neither_the_loop_nor_a_cancel():
    entered, release = threading.Event(), threading.Event()

    def policy(request):
        entered.set()
        release.wait()
        return Allow()

    async def drive(turn):
        await turn.ask(ApprovalRequest("shell", {}))

    try:
        async with Seeing(drive).autonomous("go", on_approval=policy) as convo:
            await trio.to_thread.run_sync(entered.wait)
            await convo.cancel("enough")
        assert convo.outcome == Cancelled("enough")
    finally:
        release.set()
