"""Handlers and Python tools."""

import contextvars
import threading

import pytest
import trio

from orca_trio import ApprovalRequest, Cancelled, Question, Timeouts, ToolResult
from orca_trio.testing import Ask, CallTool, FakeBackend, WriteFile
from tests.conversation.adapters import Connected, Driven
from tests.support import collect, failure_of, result_of

who = contextvars.ContextVar("who")


async def test_an_autonomous_run_refuses_and_never_waits():
    async def drive(turn):
        assert await turn.ask(Question("which?")) is None
        await turn.ask(ApprovalRequest("shell", {}))

    async with Driven(drive).autonomous("go") as convo:
        assert not convo.can_ask_user
        assert [denial.tool for denial in result_of(await convo.await_result()).denials] == [
            "shell"
        ]


async def test_idle_pauses_while_a_question_is_open(autojump_clock):
    async def drive(turn):
        assert await turn.ask(Question("which?")) == "that"

    async def ponder(question):
        await trio.sleep(1000)
        return "that"

    async with Driven(drive).interactive("go", on_question=ponder) as convo:
        assert convo.can_ask_user
        result_of(await convo.await_result())


async def raises(request):
    raise KeyError("oops")


async def returns_a_bool(request):
    return True


@pytest.mark.parametrize(
    ("handler", "cause"),
    [(raises, KeyError), (returns_a_bool, TypeError), (lambda request: "yes", TypeError)],
)
async def test_a_broken_handler_denies_the_call_and_fails_the_run(handler, cause, tmp_path):
    fake = FakeBackend(WriteFile("made", ""), cwd=tmp_path)
    async with fake.interactive("go", on_approval=handler) as convo:
        assert isinstance(failure_of(await convo.await_result(), "internal").__cause__, cause)
    assert not (tmp_path / "made").exists()


async def test_cancel_from_a_handler_makes_the_request_and_raises_cancelled():
    seen = []

    async def give_up(question):
        try:
            await convo.cancel("from inside")
        except BaseException as error:
            seen.append(type(error))
            raise

    async with FakeBackend(Ask("?")).interactive("go", on_question=give_up) as convo:
        assert await convo.await_result() == Cancelled("from inside")
    assert seen == [trio.Cancelled]


async def test_what_goes_wrong_in_a_tool_goes_back_to_the_agent():
    def divide(a: int, b: int = 0) -> dict:
        if a < 0:
            raise ValueError("bad name \udc80")
        return {"is": a / b, "in a thread": threading.current_thread() != threading.main_thread()}

    inputs = [{"a": 1, "b": 2}, {"a": "x"}, {"a": 1}, {"a": -1}]
    script = [*(CallTool("divide", each) for each in inputs), CallTool("absent")]
    events, outcome = await collect(FakeBackend(script), "go", tools=[divide])
    good, *bad = (event for event in events if isinstance(event, ToolResult))
    assert (good.output, good.is_error) == ('{"is":0.5,"in a thread":true}', False)
    starts = ["invalid arguments", "ZeroDivisionError", "ValueError: bad name ?", "there is no"]
    assert all(r.is_error and r.output.startswith(s) for r, s in zip(bad, starts, strict=True))
    result_of(outcome)


def calling_from_the_shared_reader(outputs):
    async def drive(turn):
        async def call():
            outputs.append(await turn.call_tool("tool", {}))
            done.set()

        done = trio.Event()
        turn.transport.start_soon(call)
        await done.wait()

    return Connected(drive)


async def test_a_tool_sees_the_context_of_whoever_started_its_run():
    async def tool() -> str:
        return who.get()

    async with calling_from_the_shared_reader(outputs := []).warm() as warm:
        for name in ("first", "second"):
            who.set(name)
            await warm.run("go", tools=[tool])
    assert [output.text for output in outputs] == ["first", "second"]


async def test_a_tool_cannot_await_its_own_run(autojump_clock):
    async def tool() -> str:
        return str(await convo.await_result())

    async with calling_from_the_shared_reader(outputs := []).warm() as warm:
        async with warm.autonomous("go", tools=[tool]) as convo:
            result_of(await convo.await_result())
    assert outputs[0].text.startswith("RuntimeError")


async def test_a_tool_has_ended_before_its_run_has(autojump_clock):
    async def tool() -> None:
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(3)

    async with calling_from_the_shared_reader([]).warm() as warm:
        failure_of(await warm.run("go", tools=[tool], timeouts=Timeouts(total=5)), "timeout")
        assert trio.current_time() == 8
