from __future__ import annotations

from functools import partial, wraps

import attrs
import pytest
import trio
import trio.testing

from orca_trio import (
    AnyError,
    BackendResult,
    Cancelled,
    Err,
    Failed,
    FileSystemError,
    LoopOutcome,
    NothingToCommit,
    Ok,
    Outcome,
    Result,
    Success,
    Usage,
    flow,
    stage,
)
from orca_trio._conversation.records import StageEnded, observing
from orca_trio.testing import Answer, FakeBackend
from tests.flows.support import Memory


@attrs.frozen
class Plan:
    tasks: tuple[str, ...]


PLAN = Plan(("a", "b"))
ANSWERED = Success(BackendResult("fake", "s1", "text", PLAN, Usage(input=1)))
ERROR = NothingToCommit()


@pytest.fixture
def memory():
    return Memory()


@pytest.fixture
async def store(memory):
    return await memory.open()


async def give(value):
    return value


async def never(*arguments):
    raise AssertionError("a saved stage ran again")


async def in_flow(store, *arguments, **options):
    async with flow(store=store):
        return await stage(*arguments, **options)


@pytest.mark.parametrize(
    ("returns", "value"),
    [
        (Plan, PLAN),
        (None, None),
        (Plan | None, None),
        (Plan | Cancelled, PLAN),
        (Result[Plan, AnyError], Ok(PLAN)),
        (Result[None, str], Ok(None)),
        (Outcome[Plan], ANSWERED),
        (Outcome, Success(BackendResult("fake", None, "text"))),
        (Result[LoopOutcome[Plan], AnyError], Ok(LoopOutcome(PLAN, "converged", 1, Usage()))),
    ],
)
async def test_a_success_comes_back_as_its_type_without_running_again(store, returns, value):
    assert await in_flow(store, "s", give, value, returns=returns) is value
    assert await in_flow(store, "s", never, value, returns=returns) == value


async def test_the_type_comes_from_the_annotation_through_a_partial(store):
    async def plan(value: OnlyForTheTypeChecker) -> Result[Plan, AnyError]:  # noqa: F821
        return Ok(answers.pop())

    answers = [PLAN]
    await in_flow(store, "s", partial(plan, 1))
    assert await in_flow(store, "s", partial(plan, 1)) == Ok(PLAN)


async def test_a_stage_with_no_type_is_refused_before_it_runs(store):
    async def unresolvable() -> Missing:  # noqa: F821
        raise AssertionError

    for fn in (never, unresolvable):
        with pytest.raises(TypeError, match="returns="):
            await in_flow(store, "s", fn)
    assert await in_flow(None, "s", give, 1) == 1


@pytest.mark.parametrize(
    "failure",
    [Err(ERROR), Failed(ERROR), Cancelled("no"), Ok(LoopOutcome(0, "stuck", 3, Usage()))],
)
async def test_a_failure_is_not_saved_and_may_be_retried(store, failure):
    async with flow(store=store):
        assert await stage("s", give, failure, returns=Result[int, AnyError]) is failure
        assert await stage("s", give, Ok(1), returns=Result[int, AnyError]) == Ok(1)


async def test_a_retried_stage_skips_its_finished_inner_stages(store):
    async def outer(fails) -> int:
        value = await stage("inner", give if fails else never, 1, returns=int)
        if fails:
            raise KeyError
        return value

    async with flow(store=store):
        with pytest.raises(KeyError):
            await stage("outer", outer, True)
        assert await stage("outer", outer, False) == 1
        assert await stage("inner", give, 2, returns=int) == 2
        assert await stage("outer/inner", give, 3, returns=int) == 3


async def test_finished_work_and_its_cost_are_saved_despite_a_cancellation(memory, store):
    async def work() -> int:
        await FakeBackend("done", usage=Usage(input=7)).run("go")
        scope.cancel()
        return 1

    async with flow(store=store):
        with trio.CancelScope() as scope:
            await stage("s", work)
        after_a_kill = Memory(memory.records)
    async with flow(store=await after_a_kill.open()) as f:
        assert await stage("s", work) == 1
    assert f.usage.total == 7


async def test_a_name_used_twice_raises_even_from_a_nested_flow(store):
    async with flow(store=store):
        await stage("s", give, 1, returns=int)
        async with flow():
            with pytest.raises(ValueError, match="'s' is used twice"):
                await stage("s", never, returns=int)


async def test_a_failing_store_is_told_in_the_stage_s_own_terms(memory, store):
    memory.full = True
    result = await in_flow(store, "s", give, Ok(1), returns=Result[int, AnyError])
    assert isinstance(result.err_value, FileSystemError)
    assert isinstance(await in_flow(store, "s", give, ANSWERED, returns=Outcome[Plan]), Failed)
    with pytest.raises(FileSystemError):
        await in_flow(store, "s", give, 1, returns=int)


async def test_a_value_that_does_not_fit_its_type_is_an_error(store):
    with pytest.raises(FileSystemError, match="would not load back"):
        await in_flow(store, "s", give, "one", returns=int)
    await in_flow(store, "s", give, 1, returns=int)
    with pytest.raises(FileSystemError, match="does not fit Plan"):
        await in_flow(store, "s", never, 1, returns=Plan)


async def test_watchers_hear_how_each_stage_ends(store):
    def listen(record):
        if record.path:
            ended = isinstance(record.what, StageEnded)
            heard.append(record.what.ending if ended else record.path[-1].name)

    heard = []
    with observing(listen):
        await in_flow(store, "s", give, Cancelled(), returns=int)
        await in_flow(store, "s", give, 1, returns=int)
        await in_flow(store, "s", never, 1, returns=int)
    assert heard == ["s", "failed", "s", "done", "s", "skipped"]


async def test_a_stage_is_a_checkpoint():
    with trio.testing.assert_checkpoints():
        await stage("s", give, 1)


async def test_a_backends_run_is_a_stage_as_it_is():
    store = await Memory().open()
    backend = FakeBackend("text", Answer([1, 2]), Answer({"a": 1}))
    for _ in range(2):
        async with flow(store=store):
            plain = await stage("plain", backend.run, "go")
            typed = await stage("typed", partial(backend.run, schema=tuple[int, ...]), "go")
            loose = await stage("loose", partial(backend.run, "go", schema={"type": "object"}))
        assert plain.result.output == "text"
        assert (typed.result.structured, loose.result.structured) == ((1, 2), {"a": 1})
    assert len(backend.calls) == 3


async def test_an_error_that_a_saved_stage_raises_stays_an_exception():
    async def fail() -> Result[int, AnyError]:
        raise FileSystemError("the user's file", "is gone")

    async with await Memory().open() as store, flow(store=store):
        with pytest.raises(FileSystemError, match="is gone"):
            await stage("fail", fail)


async def test_an_annotation_is_looked_up_in_its_own_module_each_time(store):
    source = "async def work() -> 'Kind': return Kind()"
    for _ in range(2):
        async with flow(store=store):
            for kind in (int, str, list):
                exec(source, module := {"Kind": kind})
                assert await stage(kind.__name__, module["work"]) == kind()


async def test_a_decorated_function_has_the_type_and_the_guards_of_what_it_wraps(store):
    async def work(timeout: float) -> float:
        return timeout

    @wraps(work)
    async def decorated(*arguments):
        return await work(*arguments)

    for timeout in (1.5, 2.5):
        async with flow(store=store):
            assert await stage("work", decorated, timeout) == 1.5
