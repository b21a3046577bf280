import pytest
import trio

from orca_trio import Command, CommandFailed, Err, flow, loop, or_throw, times, until_gates_green
from orca_trio.testing import FakeBackend, Shell, WriteFile

RED = until_gates_green(["false"])


async def run(backend, rule, **guards):
    return await loop("repair").reason(backend, "Fix it.").until(rule).guard(**guards).run()


def editing(**options):
    backend = FakeBackend(lambda call: WriteFile("answer.py", f"{len(backend.calls)}"), **options)
    return backend


async def test_each_prompt_gets_the_output_of_the_gates_that_fail(project):
    backend = FakeBackend(WriteFile("a", ""), WriteFile("b", ""))
    gates = until_gates_green(["cat", "a"], ["sh", "-c", "echo $((6 * 7)); test -e b"])
    outcome = or_throw(await run(backend, gates))
    first, second = (call.prompt for call in backend.calls)
    assert (outcome.stop_reason, outcome.iterations) == ("converged", 2)
    assert first.startswith("Fix it.\n\n`cat a` exited with 1\ncat: a:")
    assert "cat a" not in second
    assert second.endswith("exited with 1\n42")
    assert or_throw(await run(backend, gates)).iterations == 0


async def test_a_gate_that_cannot_start_is_an_error(project):
    backend = FakeBackend()
    result = await run(backend, until_gates_green(["no-such-program"]))
    assert (type(result.err_value), backend.calls) == (CommandFailed, [])


async def test_a_gate_that_hangs_is_feedback(project):
    gate = until_gates_green(["sleep", "600"], timeout=0.05)
    outcome = or_throw(await run(FakeBackend("tried"), gate, max_iterations=1))
    assert outcome.feedback.startswith("`sleep 600` timed out")


async def test_long_output_keeps_its_start_and_its_end(project):
    class Loud(Command):
        async def run(self, argv, **options):
            await trio.lowlevel.checkpoint()
            return Err(CommandFailed(argv, 1, f"start{'.' * 10**6}end", ""))

    async with flow(command=Loud()):
        feedback = or_throw(await run(FakeBackend("tried"), RED, max_iterations=1)).feedback
    assert ("start" in feedback, feedback[-3:], len(feedback) < 17_000) == (True, "end", True)


async def test_an_agent_that_succeeds_for_ever_and_changes_nothing_is_stuck(project):
    outcome = or_throw(await run(FakeBackend(lambda call: "all fixed!"), RED))
    assert (outcome.stop_reason, outcome.iterations, outcome.converged) == ("stuck", 3, False)


async def test_changing_files_or_committing_under_a_red_gate_is_not_stuck(project):
    committing = FakeBackend(lambda call: Shell("git commit --allow-empty -m again"))
    for backend in (editing(), committing):
        assert or_throw(await run(backend, RED, max_iterations=4)).stop_reason == "ceiling"


async def test_changes_that_git_cannot_see_are_not_stuck(project, tmp_path_factory):
    elsewhere = editing(cwd=tmp_path_factory.mktemp("no-repository"))
    assert or_throw(await run(elsewhere, RED, max_iterations=4)).stop_reason == "ceiling"


async def test_neither_times_nor_a_state_changed_in_place_is_stuck(project):
    assert or_throw(await run(FakeBackend(lambda call: "same"), times(5))).converged
    growing = loop("grow").step("append", lambda items: items.append(0)).until(lambda _: 1)
    assert or_throw(await growing.run([])).stop_reason == "ceiling"


@pytest.mark.parametrize("commands", [(), ("pytest -q",), ([],)])
def test_gates_must_be_argvs(commands):
    with pytest.raises((TypeError, ValueError)):
        until_gates_green(*commands)
