"""A user's program, which mypy checks against the installed wheel: types reach the caller."""

from functools import partial
from typing import Any, Unpack, assert_never, assert_type

import attrs

from orca_trio import (
    AnyError,
    ApprovalHandler,
    Backend,
    BackendFailed,
    BranchAlreadyExists,
    Cancelled,
    CommandFailed,
    Err,
    Failed,
    FailureKind,
    FileSystemError,
    Finding,
    LoopOutcome,
    NothingToCommit,
    Ok,
    Options,
    Outcome,
    PushRejected,
    QuestionHandler,
    Result,
    Rule,
    SessionOptions,
    StopReason,
    StructuredOutputValidationFailed,
    Success,
    TextDelta,
    TurnOptions,
    UnsupportedFeature,
    claude,
    fan_out,
    flow,
    git,
    loop,
    open_sqlite_store,
    or_throw,
    review_and_fix,
    show_progress,
    stage,
    times,
    until_gates_green,
)
from orca_trio.adapter import Reply, Turn, Wrapper


async def plain(n: int) -> str:
    raise NotImplementedError


async def fallible() -> Result[int, KeyError]:
    raise NotImplementedError


async def answer(n: int) -> Outcome[int]:
    raise NotImplementedError


async def double(n: int) -> Result[int, AnyError]:
    raise NotImplementedError


async def flows() -> None:
    assert_type(await stage("a", plain, 1), str)
    assert_type(await stage("b", fallible), Result[int, KeyError | AnyError])
    assert_type(await stage("c", answer, 1), Outcome[int])
    assert_type(await fan_out([partial(answer, 1)]), list[Outcome[int]])
    assert_type(await fan_out([fallible], first=1), list[Result[int, KeyError] | Cancelled])
    assert_type(await fan_out([partial(stage, "e", answer, 1)]), list[Any])
    await stage("d", plain, "one")  # type: ignore[arg-type]


async def loops(agent: Backend) -> None:
    counting = (
        loop("count", int)
        .reason(
            agent,
            lambda cycle: f"{assert_type(cycle.state, int)}",
            schema=str,
            fold=lambda n, result: n + len(assert_type(result.structured, str)),
        )
        .step("add", lambda n: assert_type(n, int) + 1)
        .step("double", double)
        .until(lambda n: 10 - n)
    )
    assert_type(or_throw(await counting.run(0)), LoopOutcome[int])
    counting.step("wrong", plain)  # type: ignore[arg-type]
    await counting.run("zero")  # type: ignore[arg-type]
    stateless = loop("x").reason(agent, "go").until(times(2))
    assert_type(or_throw(await stateless.run()), LoopOutcome[None])
    assert_type(or_throw(await review_and_fix(agent)).state, tuple[Finding, ...])


@attrs.frozen
class Review:
    approved: bool


class Echo(Backend):
    tag = "echo"

    async def drive(self, turn: Turn) -> Result[Reply, AnyError]:
        turn.emit(TextDelta(turn.prompt))
        return Ok(Reply(output=turn.prompt, session_id="s1"))


class Brief(Wrapper):
    def __init__(self, inner: Backend, words: int, **options: Unpack[Options]) -> None:
        super().__init__(inner, **options)
        self.words = words

    async def drive(self, turn: Turn) -> Result[Reply, AnyError]:
        assert_type((self.tag, turn.run_id, turn.is_repair), tuple[str, str, bool])
        return await super().drive(turn.replace(f"{turn.prompt} Use {self.words} words."))


async def forwards_what_it_is_given(
    approve: ApprovalHandler,
    answer: QuestionHandler,
    rule: Rule,
    of_session: SessionOptions,
    **options: Unpack[TurnOptions],
) -> FailureKind | StopReason:
    async with Brief(claude(on_approval=approve), 50).session(**of_session) as agent:
        async with agent.interactive("go", on_question=answer, **options) as c:
            outcome = await c.await_result()
        if isinstance(outcome, Failed) and isinstance(outcome.error, BackendFailed):
            return outcome.error.kind
        return or_throw(await loop("x").reason(agent, "go").until(rule).run()).stop_reason


async def runs() -> None:
    async with claude(access="read-only").autonomous("review", schema=Review) as convo:
        async for event in convo.events():
            match event:
                case TextDelta(text):
                    assert_type(text, str)
        match await convo.await_result():
            case Success(result):
                assert_type(result.structured, Review)
            case Cancelled(reason):
                assert_type(reason, str | None)
            case Failed(error):
                assert_type(error, AnyError)
            case other:
                assert_never(other)
    async with Echo().session() as session:
        assert_type(await session.run("list", schema=list[str]), Outcome[list[str]])
    await Echo().run("go", access="everything")  # type: ignore[arg-type]


def is_about_git(error: AnyError) -> bool:
    match error:
        case NothingToCommit() | BranchAlreadyExists() | PushRejected():
            return True
        case BackendFailed() | StructuredOutputValidationFailed() | UnsupportedFeature():
            return False
        case CommandFailed() | FileSystemError():
            return False


async def repair(agent: Backend) -> Result[str, object]:
    store = or_throw(await open_sqlite_store(".orca/state.db", int))
    async with store, flow(store=store, token_budget=10**6), show_progress():
        fixing = loop("fix").reason(agent, "Fix it.").until(until_gates_green(["pytest"]))
        if not or_throw(await fixing.run()).converged:
            return Err("still failing")
        or_throw(await git().add(["."]))
        return await stage("commit", git().commit, "Fix it")
