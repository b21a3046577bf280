import contextlib
import signal
import subprocess
import threading

import pytest
import trio

from orca_trio.testing import FakeBackend, FakeClaude, check_backend
from tests.kit import adapters


def fake(scenario):
    return contextlib.nullcontext(FakeBackend(lambda call: scenario.steps))


@pytest.mark.parametrize("make_backend", [fake, *(each.make for each in adapters.SOUND)])
async def test_a_sound_backend_passes_under_any_clock(make_backend, autojump_clock):
    await check_backend(make_backend)


async def test_a_process_backend_passes_though_its_runs_cannot_be_marked():
    class TakesNoEnv(FakeClaude):
        supports = FakeClaude.supports - {"env"}

    await check_backend(lambda scenario: contextlib.nullcontext(TakesNoEnv(*scenario.steps)))


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        (adapters.SwallowsCancelled, '"cancel stops the agent".* swallowed trio.Cancelled'),
        (adapters.SwallowsCancelledForEver, "swallows trio.Cancelled and carries on"),
        (adapters.Shields, "drive is still running far past the cleanup deadline: it shields"),
        (adapters.ShieldsItsTransport, "the transport is still running far past"),
        (adapters.BlocksTheLoop, "blocks the event loop: the task 'orca_trio driver"),
        (adapters.LeaksATask, "leaks a task: heartbeat$"),
        (adapters.EmitsAfterReturning, "emitted TextDelta.* after drive had returned"),
        (adapters.EmitsFromATimer, "emitted TextDelta.* after drive had returned"),
        (adapters.CallsFailureSuccess, "reports a failure as success"),
        (adapters.RaisesItsFailure, "drive raised KeyError"),
        (adapters.RepeatsText, "repeats text"),
        (adapters.ResultWithoutCall, "ToolResult with no ToolCall"),
        (adapters.CallWithoutResult, "ToolCall with no ToolResult"),
        (adapters.SharesItsBuffer, '"runs share no state".* the output is'),
        (adapters.SharesItsMeter, '"runs share no state".* usage adds up'),
        (adapters.SharesItsSession, '"runs share no state".* one session id'),
        (adapters.SharesItsCallIds, '"runs share no state".* there is no ToolCall'),
        (adapters.StaysInterrupted, '"a cancel does not reach the next run".* interrupted'),
        (adapters.IgnoresResume, '"a session goes on".* ignores resume'),
        (adapters.IgnoresFork, '"a session goes on".* ignores fork'),
        (adapters.BillsTheWholeSession, '"a session goes on".* usage adds up'),
        (adapters.ReplaysItsHistory, '"a session goes on".* repeats text'),
        (adapters.CannotConnect, "it failed, though the agent did not.* no such program"),
        (adapters.HasABugInConnect, "connect or drive raised KeyError"),
        (adapters.ForgetsToReturn, "drive must return Ok.* not None"),
        (adapters.GoesStaleTooLate, "StaleTransport is valid only"),
        (adapters.wrapped(adapters.Brief, adapters.SwallowsCancelled), "swallowed trio.Cancelled"),
        (adapters.wrapped(adapters.Brief, adapters.RepeatsText), "repeats text"),
        (adapters.wrapped(adapters.HidesFailures, adapters.Sound), "reports a failure as success"),
        (adapters.FailsToCleanUp, "cleanup took longer"),
    ],
)
async def test_a_broken_adapter_is_caught(adapter, message):
    threads = set(threading.enumerate())
    with trio.fail_after(40), pytest.raises(AssertionError, match=message):
        await check_backend(adapter.make, patience=3600)
    assert "orca_trio check" not in [each.name for each in set(threading.enumerate()) - threads]


async def test_an_adapter_that_only_claims_a_sandbox_is_caught():
    class ClaimsASandbox(adapters.Sound):
        supports = adapters.Sound.supports | {"sandbox"}

        async def prepare(self, turn):
            await trio.run_process(self.scenario.command or "true", shell=True)

    with pytest.raises(AssertionError, match=r"stays in the sandbox.* wrote to a hidden folder"):
        await check_backend(ClaimsASandbox.make)


async def test_a_leaked_process_is_ended_and_a_bystander_is_not():
    bystanders = []

    class WithBystander(adapters.LeaksAProcess):
        async def prepare(self, turn):
            bystanders.append(await trio.to_thread.run_sync(subprocess.Popen, ["sleep", "600"]))
            await super().prepare(turn)

    try:
        with pytest.raises(AssertionError, match=r"leaks a process: sleep \(pid \d+\)$"):
            await check_backend(WithBystander.make)
        assert WithBystander.started.wait(30) == -signal.SIGKILL
        assert bystanders[0].poll() is None
    finally:
        for process in (*bystanders, WithBystander.started):
            process.kill()
            process.wait()


async def test_a_process_that_is_only_suspected_is_reported_and_spared():
    adapter = adapters.LeaksAnUnmarkedProcess
    try:
        with pytest.raises(AssertionError, match="leaks a process: sleep"):
            await check_backend(adapter.make)
        assert adapter.started.poll() is None
    finally:
        adapter.started.kill()
        adapter.started.wait()


async def test_a_loop_that_is_blocked_for_good_is_abandoned():
    class Deadlocks(adapters.Sound):
        async def prepare(self, turn):
            unblocked.wait()

    unblocked = threading.Event()
    with pytest.raises(AssertionError, match=r"(?s)blocks the event loop, at.* in prepare"):
        await check_backend(Deadlocks.make, patience=2)
    unblocked.set()


async def test_cancelling_the_check_closes_the_backend():
    token, scope, closed = trio.lowlevel.current_trio_token(), trio.CancelScope(), []

    @contextlib.asynccontextmanager
    async def never_opens(scenario):
        try:
            token.run_sync_soon(scope.cancel)
            await trio.sleep_forever()
            yield
        finally:
            closed.append(scenario.kind)

    with scope:
        await check_backend(never_opens)
    assert (scope.cancelled_caught, closed) == (True, ["answer"])
