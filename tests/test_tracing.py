"""OpenTelemetry spans, as the SDK's in-memory exporter gets them."""

import json
import subprocess
import sys
from functools import partial
from types import NoneType

import pytest
import trio
import trio.testing
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import SpanKind, StatusCode

from orca_trio import (
    Allow,
    BackendFailed,
    CommandFailed,
    Err,
    Ok,
    ToolCall,
    ToolResult,
    Usage,
    fallback,
    flow,
    loop,
    open_sqlite_store,
    or_throw,
    stage,
    times,
)
from orca_trio._conversation.records import current_reporter
from orca_trio.adapter import Reply
from orca_trio.testing import CallTool, Delay, FakeBackend, Shell, Stall
from tests.spans import CONTENT_SWITCH, Spans
from tests.support import result_of

RUN = "invoke_agent fake"
SECRET = 'the "quoted" passphrase'


@pytest.fixture
def spans(monkeypatch, caplog):
    monkeypatch.delenv(CONTENT_SWITCH, raising=False)
    yield Spans()
    assert caplog.get_records("call") == []  # neither the SDK nor we had anything to complain of


def call(id, name="Bash", **facts):
    return [ToolCall(id, name, {}, **facts), ToolResult(id, "")]


def ending(span):
    failed = span.status.status_code is StatusCode.ERROR
    assert failed == ("error.type" in span.attributes)
    return span.attributes["orca_trio.outcome"], span.attributes.get("error.type")


async def test_spans_nest_across_tasks_and_among_the_applications_own(spans, autojump_clock):
    async def work(name) -> None:
        agent = FakeBackend(lambda _: [Delay(1), *call("1", name), "ok"])
        with spans.own(f"in {name}"):
            await loop("polish").reason(agent, "go").until(times(1)).run(None)

    with spans.own("request"):
        async with flow(), trio.open_nursery() as nursery:
            for name in "ab":
                nursery.start_soon(stage, name, work, name)
        with spans.own("afterwards"):
            pass
    assert spans.lineages() == [
        "request > afterwards",
        *(
            f"request > invoke_workflow > stage {name} > in {name} > cycle polish > {RUN}"
            f" > execute_tool {name}"
            for name in "ab"
        ),
    ]
    [stopped] = spans["stage a"].events
    assert stopped.attributes["orca_trio.loop.stop_reason"] == "converged"
    assert spans["in a"].events == ()


async def test_a_run_outside_any_flow_has_the_conventional_attributes(spans):
    agent = FakeBackend([*call("c1", kind="shell"), "ok"], usage=Usage(1, 20, 300, 4000, 0.5))
    result = result_of(await agent.run("go", model="openai/gpt-5"))
    run, tool = spans[RUN], spans["execute_tool Bash"]
    assert (run.parent, run.kind, tool.kind) == (None, SpanKind.CLIENT, SpanKind.INTERNAL)
    usage = result.usage
    assert usage.cache_read and usage.cache_write  # noqa: PT018
    assert {name: value for name, value in run.attributes.items() if "gen_ai" in name} == {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "fake",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "openai/gpt-5",
        "gen_ai.conversation.id": result.session_id,
        "gen_ai.output.type": "text",
        "gen_ai.usage.input_tokens": usage.total - usage.output,
        "gen_ai.usage.output_tokens": usage.output,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write,
    }
    assert run.attributes["orca_trio.usage.cost_usd"] == usage.cost_usd
    assert dict(tool.attributes) == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "Bash",
        "gen_ai.tool.call.id": "c1",
        "gen_ai.tool.type": "extension",
        "orca_trio.tool.kind": "shell",
        "orca_trio.outcome": "done",
    }


async def test_tools_and_handlers_are_inside_the_run_and_its_caller_is_not(spans):
    def blocking() -> None:
        with spans.own("query"):
            pass

    async def consult() -> None:
        await FakeBackend("advice", tag="other").run("help")

    async def approve(_):
        with spans.own("policy"):
            return Allow()

    agent = FakeBackend([CallTool("blocking"), CallTool("consult"), Shell("true"), "ok"])
    options = {"tools": [blocking, consult], "on_approval": approve, "sandbox": False}
    async with agent.autonomous("go", **options) as convo:
        with spans.own("meanwhile"):
            result_of(await convo.await_result())
    assert spans.lineages() == [
        f"{RUN} > execute_tool blocking > query",
        f"{RUN} > execute_tool consult > invoke_agent other",
        f"{RUN} > execute_tool shell",
        f"{RUN} > policy",
        "meanwhile",
    ]


@pytest.mark.parametrize("announced", ["before", "after", "never"])
async def test_parallel_calls_of_one_tool_each_get_their_own_span(announced, spans):
    async def look(at: str) -> None:
        trace.get_current_span().set_attribute("at", at)

    class Announcing(FakeBackend):
        async def drive(self, turn):
            def announce(when):
                for id in "ab" if announced == when else "":
                    turn.emit(ToolCall(id, "look", {"at": id}))

            announce("before")
            for id in "ba":
                await turn.call_tool("look", {"at": id})
            announce("after")
            for id in "ab":
                turn.emit(ToolResult(id, ""))
            return Ok(Reply("ok"))

    result_of(await Announcing().run("go", tools=[look]))
    assert spans.lineages() == [f"{RUN} > execute_tool look"] * 2
    ids = {s.attributes["at"]: s.attributes.get("gen_ai.tool.call.id") for s in spans.ended[:2]}
    assert ids == {id: None if announced == "never" else id for id in "ab"}


async def test_a_subagents_calls_nest_under_its_call_even_after_that_has_ended(spans):
    script = [
        ToolCall("1", "Agent", {}, kind="agent"),
        *call("2", "Spawn", kind="agent", parent_id="1"),
        ToolResult("1", ""),
        *call("3", "Read", parent_id="2"),
        *call("4", "Lost", parent_id="unknown"),
    ]
    result_of(await FakeBackend([*script, "ok"]).run("go"))
    assert spans.lineages() == [
        f"{RUN} > execute_tool Agent > execute_tool Spawn > execute_tool Read",
        f"{RUN} > execute_tool Lost",
    ]


async def give(value):
    return value


async def test_every_span_ends_on_cancel_and_none_is_an_error(spans):
    agent = FakeBackend([ToolCall("1", "Bash", {}), ToolCall("1", "Bash", {}), Stall()])

    calls = trio.Semaphore(0)

    def count_calls(record):
        if isinstance(record.what, ToolCall):
            calls.release()

    async def work():
        async with flow(on_event=count_calls):
            await stage("s", loop("l").reason(agent, "go").until(times(1)).run, None)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(work)
        for _ in range(2):
            await calls.acquire()
        nursery.cancel_scope.cancel()
    assert [(span.name, *ending(span)) for span in spans.ended] == [
        *[("execute_tool Bash", "unfinished", None)] * 2,
        (RUN, "cancelled", None),
        ("cycle l", "unfinished", None),
        ("stage s", "cancelled", None),
        ("invoke_workflow", "cancelled", None),
    ]


async def test_each_failure_has_its_type(spans):
    async def crash():
        async with trio.open_nursery():
            raise KeyError("k")

    failing = [ToolCall("1", "Bash", {}), ToolResult("1", "no", True)]
    agent = FakeBackend([*failing, BackendFailed("fake", "slow", "timeout")])
    endless = loop("l").step("s", lambda _: None).until(lambda _: 1).guard(max_iterations=1)
    with pytest.raises(ExceptionGroup):  # noqa: PT012
        async with flow():
            await stage("agent", agent.run, "go")
            await stage("command", give, Err(CommandFailed("make", 2, "", "")))
            await stage("text", give, Err("no"))
            await stage("loop", endless.run, None)
            await stage("crash", crash)
    assert {span.name: ending(span)[1] for span in spans.ended} == {
        "execute_tool Bash": "tool_error",
        RUN: "timeout",
        "stage agent": "timeout",
        "stage command": "CommandFailed",
        "stage text": "_OTHER",
        "cycle l": None,
        "stage loop": "ceiling",
        "stage crash": "KeyError",
        "invoke_workflow": "KeyError",
    }


async def test_a_job_names_its_spans_and_tells_of_work_that_is_done_again(spans, tmp_path):
    for prompt in ("private", "also private"):
        async with flow(job="nightly", cwd=tmp_path):
            await stage("s", FakeBackend("ok").run, prompt)
    assert spans.lineages() == [f"invoke_workflow nightly > stage s > {RUN}"] * 2
    assert {span.attributes["orca_trio.job.name"] for span in spans.ended} == {"nightly"}
    assert spans.ended[-1].attributes["gen_ai.agent.name"] == "nightly"
    events = [(event.name, dict(event.attributes)) for span in spans.ended for event in span.events]
    assert events == [("orca_trio.done_again", {"orca_trio.name": "s"})]


async def test_a_saved_stage_is_marked_as_skipped(spans, tmp_path):
    for _ in range(2):
        store = or_throw(await open_sqlite_store(tmp_path / "db", NoneType))
        async with store, flow(store=store, cwd=tmp_path):
            await stage("s", partial(give, 1), returns=int)
    assert [ending(s)[0] for s in spans.ended if s.name == "stage s"] == ["done", "skipped"]


async def test_a_fallback_ends_open_calls_and_names_the_backend_that_answered(spans):
    first = FakeBackend(
        [ToolCall("1", "Bash", {}), BackendFailed("a", "spent", "rate_limited")], tag="a", model="m"
    )
    result_of(await fallback(first, FakeBackend([*call("2", "Read"), "ok"], tag="b")).run("go"))
    run = spans["invoke_agent b"]
    assert run.attributes["gen_ai.agent.name"] == "b"
    assert "gen_ai.request.model" not in run.attributes
    assert [event.name for event in run.events] == ["orca_trio.retry"]
    assert spans["execute_tool Bash"].end_time <= spans["execute_tool Read"].start_time


async def talk(text):
    """Put the text in every place from which it could reach a span."""
    script = [
        ToolCall("1", "Bash", {"command": text, "password": "hunter2"}, command=text),
        ToolResult("1", text),
        ToolCall("2", f"echo {text}", {}, kind="shell"),
        ToolResult("2", text, True),
        *call("3", "private", kind="shell", command="private"),
        *call("4", "private", kind="read", paths=["private"]),
        text,
    ]
    agent = fallback(FakeBackend(BackendFailed("fake", text, "auth")), FakeBackend(script))
    with pytest.raises(RuntimeError):  # noqa: PT012
        async with flow():
            result_of(await agent.run(text, system_prompt=text, env={"MY_TOKEN": SECRET}))
            await stage("s", give, Err(CommandFailed(text, 1, text, text)))
            raise RuntimeError(text)


@pytest.mark.parametrize("switch", [None, "", "false", "NO_CONTENT", "EVENT_ONLY"])
async def test_no_content_is_recorded_unless_it_is_asked_for(switch, spans, monkeypatch):
    if switch is not None:
        monkeypatch.setenv(CONTENT_SWITCH, switch)
    await talk("private words")
    assert len(spans.ended) == 7
    directory = spans[RUN].attributes["orca_trio.directory"]
    assert "private" not in spans.text().replace(directory, "")


@pytest.mark.parametrize("switch", ["true", "SPAN_ONLY", "span_and_event"])
async def test_content_that_is_asked_for_is_redacted(switch, spans, monkeypatch):
    monkeypatch.setenv(CONTENT_SWITCH, switch)
    await talk(f"say {SECRET}")
    assert "passphrase" not in spans.text()
    said, run, tool = "say <MY_TOKEN>", spans[RUN].attributes, spans["execute_tool Bash"].attributes
    parts = [{"type": "text", "content": said}]
    assert json.loads(run["gen_ai.system_instructions"]) == parts
    assert json.loads(run["gen_ai.input.messages"]) == [{"role": "user", "parts": parts}]
    assert json.loads(run["gen_ai.output.messages"])[0]["parts"] == parts
    arguments = json.loads(tool["gen_ai.tool.call.arguments"])
    assert arguments == {"command": said, "password": "<redacted>"}
    assert tool["gen_ai.tool.call.result"] == spans["invoke_workflow"].status.description == said


async def test_huge_and_undecodable_content_can_be_exported(spans, monkeypatch):
    monkeypatch.setenv(CONTENT_SWITCH, "true")
    script = [ToolCall("1", "Bash", {"odd": object()}), ToolResult("1", "\udcff word" * 100_000)]
    await stage("\udcff", FakeBackend([*script, "ok"]).run, "go")
    assert len(spans["execute_tool Bash"].attributes["gen_ai.tool.call.result"].encode()) < 33_000
    assert ending(spans["stage ?"]) == ("done", None)


@pytest.mark.parametrize("method", ["on_start", "on_end"])
async def test_a_failing_processor_fails_nothing_and_is_logged_once(method, caplog):
    def fail(*_, **__):
        raise OSError("the collector is down")

    async def ping() -> str:
        return "pong"

    # Some versions of the SDK guard the processors that are added later, and none guards this one.
    broken = type("Broken", (SpanProcessor,), {method: fail})()
    trace.set_tracer_provider(TracerProvider(active_span_processor=broken, shutdown_on_exit=False))
    async with flow():
        agent = FakeBackend([CallTool("ping"), "ok"])
        assert result_of(await stage("s", partial(agent.run, tools=[ping]), "go")).output == "ok"
    assert trace.get_current_span() is trace.INVALID_SPAN
    assert ["collector is down" in message for message in caplog.messages] == [True]


async def test_a_sampler_may_drop_everything(caplog):
    spans = Spans(sampler=ALWAYS_OFF)
    result_of(await stage("s", FakeBackend([*call("1"), "ok"]).run, "go"))
    assert (spans.ended, caplog.messages) == ((), [])


async def test_nobody_observes_until_a_provider_is_set_even_halfway_through_a_flow(caplog):
    assert current_reporter().observers == ()
    async with flow():
        spans = await stage("set up", lambda: give(Spans()))
        await stage("s", FakeBackend("ok").run, "go")
    assert (spans.lineages(), caplog.messages) == ([f"stage s > {RUN}"], [])


def test_a_program_without_opentelemetry_never_loads_it():
    program = """
import sys, trio, orca_trio.testing
trio.run(orca_trio.stage, "s", orca_trio.testing.FakeBackend("ok").run, "go")
assert not [name for name in sys.modules if "opentelemetry" in name or ".tracing." in name]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("code", "expected"), [(0, ("cancelled", None)), (2, ("failed", "SystemExit"))]
)
async def test_a_span_and_on_event_agree_about_an_exit(code, expected, spans):
    seen = []
    with pytest.raises(SystemExit):
        async with flow(on_event=seen.append):
            sys.exit(code)
    assert (ending(spans.ended[-1]), seen[-1].what.status) == (expected, expected[0])


async def test_a_run_that_is_replayed_has_a_span_with_no_tokens(spans, tmp_path):
    agent = FakeBackend("a plan")

    async def plan() -> None:
        await agent.run("Plan.")
        scope.cancel()
        await trio.sleep_forever()

    for _ in range(2):
        async with flow(job="nightly", cwd=tmp_path):
            with trio.CancelScope() as scope:
                await stage("plan", plan)
    runs = [span.attributes for span in spans.ended if span.name == RUN]
    assert [run.get("gen_ai.usage.input_tokens", 0) for run in runs] == [100, 0]
