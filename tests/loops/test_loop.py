import math
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing

from orca_trio import (
    AbortController,
    BackendFailed,
    Cancelled,
    Err,
    Failed,
    Git,
    LoopOutcome,
    NothingToCommit,
    Ok,
    TerminationContractError,
    Usage,
    flow,
    loop,
    or_throw,
    times,
)
from orca_trio._conversation.records import CycleEnded, LoopStopped, SectionStarted, observing
from orca_trio.testing import Answer, Delay, FakeBackend, Stall

TEN = Usage(input=10)
COUNTING = loop("count", int).step("add", lambda n: n + 1)


def agent(*replies):
    return FakeBackend(*replies, lambda call: "done", usage=TEN)


def never_done(state):
    return 1


async def stop_of(description, initial=0, **options):
    outcome = or_throw(await description.run(initial, **options))
    return outcome.stop_reason, outcome.iterations, outcome.state


async def test_prompts_see_the_cycle_and_answers_fold_into_the_state():
    backend, cycles = agent(Answer(2), Answer(3)), []
    summing = (
        loop("sum", int)
        .reason(
            backend,
            lambda cycle: f"{cycle.iteration} {cycle.state} {cycle.feedback}",
            schema=int,
            fold=lambda total, result: total + result.structured,
            model="small",
        )
        .step("double", lambda total: Ok(total * 2))
        .until(lambda total: (14 - total, f"short by {14 - total}"))
    )
    result = await summing.run(0, on_cycle=cycles.append)
    assert result == Ok(LoopOutcome(14, "converged", 2, Usage(input=20)))
    assert [call.prompt for call in backend.calls] == ["1 0 short by 14", "2 4 short by 10"]
    assert backend.calls[0].options.model == "small"
    assert [(c.iteration, c.state, c.remaining) for c in cycles] == [(1, 4, 10), (2, 14, 0)]


async def test_a_step_done_for_its_effect_keeps_the_state():
    effects = loop("x").step("none", lambda _: None).step("run", lambda _: agent().run("go"))
    assert await stop_of(effects.until(times(2)), "kept") == ("converged", 2, "kept")


async def test_no_stop_rule_is_an_err_before_anything_runs():
    backend = agent()
    with trio.testing.assert_checkpoints():
        result = await loop("x").reason(backend, "go").guard(max_iterations=1).run()
    assert isinstance(result.err_value, TerminationContractError)
    assert backend.calls == []


async def test_work_that_is_already_done_takes_no_cycle():
    with trio.testing.assert_checkpoints():
        assert await stop_of(COUNTING.until(lambda n: 3 - n), 5) == ("converged", 0, 5)


async def test_the_ceiling_is_ten_unless_set_or_implied_by_times():
    assert await stop_of(COUNTING.until(never_done)) == ("ceiling", 10, 10)
    assert await stop_of(COUNTING.until(times(25))) == ("converged", 25, 25)
    assert await stop_of(COUNTING.until(times(25)).guard(max_iterations=4)) == ("ceiling", 4, 4)


async def test_an_infinite_measure_is_unfixable():
    hopeless = COUNTING.until(lambda n: math.inf if n == 2 else 1)
    assert await stop_of(hopeless) == ("unfixable", 2, 2)


async def test_the_wall_clock_interrupts_a_cycle(autojump_clock):
    slow = COUNTING.reason(agent(Delay(30), Stall()), "go").until(never_done)
    outcome = or_throw(await slow.guard(wall_clock=45).guard(max_iterations=3).run(0))
    assert outcome == LoopOutcome(1, "timeout", 1, Usage(input=20))
    assert trio.current_time() == 45


async def test_the_wall_clock_bounds_the_first_measure(autojump_clock):
    hanging = COUNTING.until(lambda n: trio.Event().wait()).guard(wall_clock=5)
    assert await stop_of(hanging) == ("timeout", 0, 0)


async def test_the_token_budget_interrupts_even_a_step_that_ignores_outcomes():
    async def spend(state):
        while True:
            await backend.run("go")

    backend = agent()
    spending = loop("x").step("spend", spend).until(never_done).guard(token_budget=25)
    assert await spending.run(0) == Ok(LoopOutcome(0, "budget_exhausted", 0, Usage(input=30)))


async def test_a_flow_s_budget_stops_the_loop():
    async with flow(token_budget=15):
        stop = await stop_of(COUNTING.reason(agent(), "go").until(never_done))
    assert stop == ("budget_exhausted", 2, 2)


async def test_a_signal_or_a_cancelled_run_is_cancelled():
    def abort(call):
        controller.abort()
        return Stall()

    controller = AbortController()
    backend = agent("one", abort)
    counting = COUNTING.reason(backend, "go").until(never_done)
    assert await stop_of(counting, signal=controller.signal) == ("cancelled", 1, 1)
    assert await stop_of(counting, signal=controller.signal) == ("cancelled", 0, 0)
    by_run = COUNTING.reason(backend, "go", signal=controller.signal).until(never_done)
    assert await stop_of(by_run) == ("cancelled", 0, 0)
    assert await stop_of(COUNTING.until(lambda n: Cancelled())) == ("cancelled", 0, 0)
    assert len(backend.calls) == 2


async def test_an_outer_cancellation_propagates(autojump_clock):
    with pytest.raises(trio.TooSlowError), trio.fail_after(5):
        await COUNTING.reason(agent(Stall()), "go").until(never_done).guard(wall_clock=9).run(0)


async def test_failures_are_errs():
    error = BackendFailed("fake", "broke")
    assert await COUNTING.reason(agent("ok", error), "go").until(times(3)).run(0) == Err(error)
    for failure in (Err(NothingToCommit()), Failed(NothingToCommit())):
        failing = COUNTING.step("fail", lambda n, failure=failure: failure).until(times(1))
        assert await failing.run(0) == Err(NothingToCommit())


async def test_an_exception_names_its_step_and_is_not_wrapped():
    crashing = COUNTING.reason(agent(), "go").step("divide", lambda n: n / 0).until(times(1))
    with pytest.raises(ZeroDivisionError, match="step 'divide' of cycle 1"):
        await crashing.run(0)


class Connected(FakeBackend):
    opened = closed = 0
    closing_fails = False

    @asynccontextmanager
    async def connect(self, options):
        self.opened += 1
        yield
        self.closed += 1
        if self.closing_fails:
            raise OSError("it would not hang up")


async def test_the_backend_is_warm_and_each_run_is_fresh():
    backend = Connected(lambda call: "done")
    await loop("x").reason(backend, "one").reason(backend, "two").until(times(3)).run()
    assert (backend.opened, backend.closed) == (1, 1)
    assert [call.history for call in backend.calls] == [()] * 6


async def test_a_backend_that_fails_to_close_is_no_success():
    backend = Connected("done")
    backend.closing_fails = True
    assert (await loop("x").reason(backend, "go").until(times(1)).run()).err_value.kind == "cleanup"


async def test_a_session_keeps_its_context_over_cycles():
    backend = agent()
    async with backend.session() as session:
        await loop("x").reason(session, "go").until(times(2)).run()
    assert backend.calls[1].history == ("go",)


async def test_watchers_hear_of_every_cycle_and_stop():
    def listen(record):
        cycle = [fact for section in record.path for fact in (section.name, section.iteration)]
        match record.what:
            case SectionStarted():
                heard.append((*cycle,))
            case CycleEnded(remaining):
                heard.append((*cycle, remaining))
            case LoopStopped(name, reason, iterations):
                heard.append((name, reason, iterations))

    heard = []
    with observing(listen):
        await COUNTING.until(times(1)).run(0)
        await loop("x").step("fail", lambda _: Err(NothingToCommit())).until(times(1)).run()
    assert heard[:3] == [("count", 1), ("count", 1, 0), ("count", "converged", 1)]
    assert heard[3:] == [("x", 1), ("x", 1, None), ("x", None, 0)]


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda: loop(""), "empty"),
        (lambda: times(0), "greater than zero"),
        (lambda: COUNTING.reason(FakeBackend, "go"), "expected a backend"),
        (lambda: COUNTING.reason(agent(), " "), "empty"),
        (lambda: COUNTING.reason(agent(), "go", modle="x"), "unexpected option"),
        (lambda: COUNTING.guard(max_iterations=1.5), "must be int"),
        (lambda: COUNTING.guard(wall_clock=-1), "greater than zero"),
        (lambda: COUNTING.until(times(1)).until(times(2)), "one stop rule"),
        (lambda: COUNTING.until(lambda n: n > 3).run(0), "how much is left"),
        (lambda: COUNTING.until(lambda n: math.nan).run(0), "NaN"),
        (lambda: COUNTING.until(times(1)).run(0, signal=AbortController()), "AbortSignal"),
        (lambda: loop("x").until(times(1)).run(), "nothing to do"),
    ],
)
async def test_misuse_raises(misuse, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        await misuse()


async def test_a_cycle_that_ends_on_the_budget_is_kept():
    counting = COUNTING.reason(agent(), "go").guard(token_budget=20)
    assert await stop_of(counting.until(times(2))) == ("converged", 2, 2)
    assert await stop_of(counting.until(times(3))) == ("budget_exhausted", 2, 2)


@pytest.mark.parametrize("base", [object, Git])
async def test_a_fake_git_needs_only_what_its_owner_calls(base, tmp_path):
    class Fake(base):
        def __init__(self):
            self.commits = []

    idle = loop("idle").step("idle", lambda n: None).until(never_done).guard(max_iterations=4)
    async with flow(cwd=tmp_path, git=Fake()):
        assert await stop_of(idle) == ("ceiling", 4, 0)


def fail(*_):
    raise NothingToCommit


def through_each_hook(hook):
    """A run of a loop for each place that takes a function of the user's."""
    once = COUNTING.until(times(1))
    return [
        lambda: once.step("step", hook).run(0),
        lambda: once.reason(agent(), hook).run(0),
        lambda: once.reason(agent(), "go", fold=hook).run(0),
        lambda: COUNTING.until(hook).run(0),
        lambda: once.run(0, on_cycle=hook),
    ]


@pytest.mark.parametrize("run", through_each_hook(fail))
async def test_an_error_that_the_users_function_raises_stays_an_exception(run):
    with pytest.raises(NothingToCommit):
        await run()


@pytest.mark.parametrize("run", through_each_hook(lambda *_: Err("no exception")))
async def test_any_err_that_the_users_function_gives_is_the_result(run):
    assert await run() == Err("no exception")


@pytest.mark.parametrize("run", through_each_hook(lambda *_: Cancelled()))
async def test_a_cancelled_from_the_users_function_stops_the_loop(run):
    assert or_throw(await run()).stop_reason == "cancelled"


async def test_an_inner_loop_that_fell_short_is_a_state_like_any_other():
    inner = COUNTING.until(never_done).guard(max_iterations=1)
    outer = loop("outer").step("inner", lambda _: inner.run(0)).until(times(1))
    assert or_throw(await outer.run()).state.stop_reason == "ceiling"
