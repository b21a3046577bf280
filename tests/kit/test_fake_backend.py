import attrs
import pytest
import trio

from orca_trio import (
    Allow,
    BackendFailed,
    Cancelled,
    Denial,
    Deny,
    Failed,
    Limits,
    Notice,
    Retrying,
    Started,
    StructuredOutputValidationFailed,
    TextDelta,
    ThinkingDelta,
    Timeouts,
    ToolCall,
    ToolResult,
    Usage,
    UsageUpdate,
)
from orca_trio.testing import (
    Answer,
    Ask,
    CallTool,
    Cut,
    Delay,
    FakeBackend,
    HttpError,
    Say,
    Shell,
    Stall,
    Think,
    WriteFile,
)
from tests.support import collect, failure_of, first, is_alive, result_of, until


@attrs.frozen
class Review:
    approved: bool


def results_in(events):
    return [(event.output, event.is_error) for event in events if isinstance(event, ToolResult)]


async def test_replies_serve_one_turn_each_and_then_run_out():
    error = BackendFailed("fake", "busy", "rate_limited")
    fake = FakeBackend("one", error, Say("ab", repeat=2))
    assert result_of(await fake.run("a")).output == "one"
    assert await fake.run("b") == Failed(error)
    assert result_of(await fake.run("c")).output == "abab"
    assert "no reply left for turn 4 ('d')" in failure_of(await fake.run("d"), "internal").message
    assert [call.prompt for call in fake.calls] == ["a", "b", "c", "d"]


async def test_only_a_function_in_last_place_goes_on_serving():
    async def shout(call):
        return [Think("hm"), call.prompt.upper()]

    fake = FakeBackend(lambda call: call.options.model, shout, model="small")
    assert [result_of(await fake.run(prompt)).output for prompt in "abc"] == ["small", "B", "C"]


async def test_what_is_no_reply_is_refused():
    with pytest.raises(TypeError, match="not 42"):
        FakeBackend(["fine", 42])
    error = failure_of(await FakeBackend(lambda call: None).run("go"), "internal")
    assert isinstance(error.__cause__, TypeError)


async def test_steps_and_raw_events_arrive_in_order(autojump_clock):
    usage = Usage(1, 2)
    script = [Think("hm"), Notice("psst"), Delay(30), TextDelta("a"), TextDelta("b")]
    events, outcome = await collect(FakeBackend(script, usage=usage), "go")
    assert events == [
        Started(outcome.session_id),
        ThinkingDelta("hm"),
        Notice("psst"),
        TextDelta("a"),
        TextDelta("b"),
        UsageUpdate(usage),
    ]
    assert (result_of(outcome).output, trio.current_time()) == ("ab", 30)


async def test_usage_can_be_set_between_turns_and_by_the_script():
    fake = FakeBackend(HttpError(400), [UsageUpdate(Usage(7))])
    fake.usage = Usage(5)
    assert not fake.reports_cost
    assert [(await fake.run("go")).usage for _ in range(2)] == [Usage(5), Usage(7)]


async def test_a_stall_meets_the_idle_timeout(autojump_clock):
    outcome = await FakeBackend(Stall("so")).run("go", timeouts=Timeouts(idle=7))
    assert "idle" in failure_of(outcome, "timeout").message
    assert trio.current_time() == 7


@pytest.mark.parametrize(
    ("step", "kind", "retries"),
    [
        (HttpError(401), "auth", 0),
        (HttpError(429), "rate_limited", 2),
        (HttpError(500, times=3), "model", 2),
        (Cut("ha"), "model", 2),
        (Say("half", truncated=True), "limit", 0),
    ],
)
async def test_model_faults_fail_as_on_a_real_backend(step, kind, retries):
    events, outcome = await collect(FakeBackend(step), "go", limits=Limits(retries=2))
    failure_of(outcome, kind)
    assert sum(isinstance(event, Retrying) for event in events) == retries


async def test_a_passing_fault_is_retried():
    events, outcome = await collect(FakeBackend([Cut("ha", times=1), "whole"]), "go")
    assert events[1].message_id == events[2].message_id is not None
    assert result_of(outcome).output == "whole"


async def test_files_and_commands_are_real_under_a_mock_clock(autojump_clock, tmp_path):
    script = [WriteFile("a/b.txt", "é"), Shell("sleep 0.05; cat a/b.txt; echo $WHO; exit 1")]
    fake = FakeBackend([*script, Delay(200)], cwd=tmp_path, env={"WHO": "me"})
    events, outcome = await collect(fake, "go")
    assert results_in(events) == [("wrote a/b.txt", False), ("éme\n", True)]
    assert result_of(outcome).output == "done"
    assert 200 < trio.current_time() < 260


async def test_cancel_ends_a_running_command(tmp_path):
    fake = FakeBackend(Shell("echo $$ > new; mv new pid; exec sleep 600"), cwd=tmp_path)
    async with fake.autonomous("go") as convo:
        assert (await first(convo, ToolCall)).input["command"].startswith("echo")
        await until((tmp_path / "pid").exists)
        await convo.cancel("enough")
    assert convo.outcome == Cancelled("enough")
    assert not is_alive(int((tmp_path / "pid").read_text()))


async def test_read_only_cannot_write(tmp_path):
    fake = FakeBackend([WriteFile("a", ""), Shell("touch b")], cwd=tmp_path, access="read-only")
    assert [denial.tool for denial in result_of(await fake.run("go")).denials] == ["write", "shell"]
    assert not list(tmp_path.iterdir())


async def test_handlers_and_tools_are_asked(tmp_path):
    async def approve(request):
        return Allow() if request.input["path"] == "yes" else Deny("not that")

    async def answer(question):
        return question.options[1]

    async def double(number: int) -> int:
        return number * 2

    script = [WriteFile("yes", ""), WriteFile("no", ""), Ask("?", ["a", "b"])]
    fake = FakeBackend([*script, CallTool("double", {"number": 4})], cwd=tmp_path, tools=[double])
    async with fake.interactive("go", on_approval=approve, on_question=answer) as convo:
        events = [event async for event in convo.events()]
    assert results_in(events)[1:] == [("not that", True), ("b", False), ("8", False)]
    assert result_of(convo.outcome).denials == (Denial("write", "not that"),)
    assert [path.name for path in tmp_path.iterdir()] == ["yes"]


async def test_sessions_resume_and_fork():
    fake = FakeBackend(lambda call: " ".join(call.history) or "nothing")
    async with fake.warm() as warm, warm.session() as session:
        await session.run("a")
        assert result_of(await session.run("b")).output == "a"
        assert (await session.run("x", access="full")).error.feature == "access"
    fork = result_of(await fake.run("c", resume=session.id, fork=True))
    assert (fork.output, fork.session_id != session.id) == ("a b", True)
    assert result_of(await fake.run("d", resume=session.id)).output == "a b"
    assert result_of(await fake.run("e")).output == "nothing"
    failure_of(await fake.run("f", resume="unknown"), "session_not_found")


async def test_a_missing_directory_is_a_launch_failure(tmp_path):
    failure_of(await FakeBackend("hi").run("go", cwd=tmp_path / "absent"), "launch")


async def test_a_wrong_answer_takes_the_next_reply_or_else_is_repeated():
    fake = FakeBackend("prose", Answer(Review(True)), "more prose")
    assert result_of(await fake.run("go", schema=Review)).structured == Review(True)
    error = (await fake.run("go", schema=Review)).error
    assert isinstance(error, StructuredOutputValidationFailed)
    assert error.raw == "more prose"
