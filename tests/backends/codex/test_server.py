"""The driver, against a fake app server."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import trio
import trio.testing

from orca_trio import (
    Allow,
    Cancelled,
    Limits,
    Notice,
    TextDelta,
    Timeouts,
    ToolCall,
    UnsupportedFeature,
    codex,
)
from orca_trio._backends.codex import launch
from orca_trio._backends.codex.threads import CodexThreads
from tests.backends.codex import wire
from tests.support import collect, failure_of, first, processes_with, result_of, until

FAKE = Path(__file__).with_name("fake_codex.py")
ANSWER = [*wire.says("done"), wire.ends()]


class Fake:
    def __init__(self, folder):
        self.log = folder / "log"
        self.log.touch()
        command = [sys.executable, "-S", "-B", FAKE]
        self.options = {"command": command, "cwd": folder, "inherit_env": False}

    def backend(self, quirk=None, **env):
        return codex(**self.options, env={"LOG": str(self.log), "QUIRK": quirk, **env})

    def heard(self):
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]

    def params(self, method):
        return [message["params"] for message in self.heard() if message.get("method") == method]

    def answers(self):
        return {m["id"]: m.get("result", "error") for m in self.heard() if "method" not in m}


@pytest.fixture
def fake(tmp_path):
    fake = Fake(tmp_path)
    yield fake
    assert processes_with("LOG", str(fake.log)) == []


def script(*steps):
    return json.dumps([*wire.begins(), *steps])


def request(id, method, **params):
    return {"id": id, **wire.note(method, **params)}


async def test_a_thread_starts_read_only_so_that_the_project_is_not_marked_trusted(fake):
    events, outcome = await collect(fake.backend(), script(*ANSWER), access="full")
    assert result_of(outcome).output == "done"
    assert Notice("no bubblewrap") in events
    assert fake.params("thread/start")[0]["sandbox"] == "read-only"
    assert fake.params("turn/start")[0]["permissions"] == ":danger-full-access"


async def test_a_thread_is_told_its_profile_until_a_turn_has_run_with_it(fake):
    async with fake.backend().session() as session:
        assert (await session.run(script(wire.ends("failed")))).type == "failed"
        for _ in range(2):
            result_of(await session.run(script(*ANSWER)))
    assert ["permissions" in turn for turn in fake.params("turn/start")] == [True, True, False]


@pytest.mark.default_sandbox
async def test_threads_that_load_together_try_the_sandbox_once(fake):
    async with fake.backend().warm() as warm, trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(warm.run, script(*ANSWER))
    assert (len(fake.params("turn/start")), len(fake.params("command/exec"))) == (4, 1)


async def test_every_blocking_request_is_refused_when_nobody_can_be_asked(fake):
    child = {"thread": "child", "turn": "child-turn"}
    prompt = script(
        *wire.spawns("child"),
        request(0, "item/commandExecution/requestApproval", command="sh -c ls", **child),
        request(1, "item/fileChange/requestApproval"),
        request(2, "item/permissions/requestApproval"),
        request(3, "item/tool/requestUserInput", questions=[{"id": "q", "question": "Why?"}]),
        request(4, "mcpServer/elicitation/request"),
        request(5, "item/tool/call", tool="absent"),
        request(6, "item/commandExecution/requestApproval", thread="nobody's"),
        request(7, "some/new/dialog"),
        *ANSWER,
    )
    result = result_of(await fake.backend().run(prompt))
    answers = fake.answers()
    assert answers[0] == answers[1] == answers[6] == {"decision": "decline"}
    assert answers[2]["permissions"] == {}
    assert "Nobody" in answers[3]["answers"]["q"]["answers"][0]
    assert answers[4] == {"action": "decline"}
    assert answers[5]["success"] is False
    assert answers[7] == "error"
    tools = [denial.tool for denial in result.denials]
    assert tools == ["exec_command", "apply_patch", "request_permissions"]


@pytest.mark.parametrize(("access", "decision"), [("write", "decline"), ("full", "accept")])
@pytest.mark.default_sandbox
async def test_a_command_that_cannot_be_checked_is_approved_only_with_no_sandbox(
    fake, access, decision
):
    async def allow(_):
        return Allow()

    prompt = script(request(0, "item/commandExecution/requestApproval", command="ls"), *ANSWER)
    async with fake.backend().interactive(prompt, on_approval=allow, access=access) as convo:
        result = result_of(await convo.await_result())
    assert fake.answers() == {0: {"decision": decision}}
    assert len(result.denials) == (decision == "decline")


async def test_an_early_cancel_waits_for_the_turn_to_start(fake, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    async with fake.backend().warm() as warm:
        async with warm.autonomous(
            json.dumps([{"await_file": str(gate)}, *wire.begins()])
        ) as convo:
            await until(lambda: fake.params("turn/start"))
            convo.cancel_nowait()
            await trio.to_thread.run_sync(gate.write_text, "")
        assert convo.outcome == Cancelled()
        assert result_of(await warm.run(script(*ANSWER))).output == "done"
    assert fake.params("turn/interrupt") == [{"threadId": "thread-1", "turnId": "turn-1"}]
    assert len(fake.params("initialize")) == 1


async def test_a_thread_that_loads_after_its_run_was_cancelled_is_unloaded(fake):
    async with fake.backend("slow first thread").warm() as warm:
        async with warm.autonomous(script(*ANSWER)):
            await until(lambda: fake.params("thread/start"))
        assert result_of(await warm.run(script(*ANSWER))).session_id == "thread-2"
        await until(lambda: {"threadId": "thread-1"} in fake.params("thread/unsubscribe"))
    assert [params["threadId"] for params in fake.params("turn/start")] == ["thread-2"]


@pytest.mark.parametrize("quirk", [None, "completes when interrupted"])
async def test_cancel_waits_for_terminals_and_the_next_turn_has_its_own_answer(fake, quirk):
    async with fake.backend(quirk).session() as session:
        running = script(*wire.says("stale"), {"terminals": 2}, wire.runs("sleep 9")[0])
        async with session.autonomous(running) as convo:
            await first(convo, ToolCall)
            await convo.cancel()
        assert convo.outcome == Cancelled()
        assert len(fake.params("thread/backgroundTerminals/list")) == 4
        assert result_of(await session.run(script(*ANSWER))).output == "done"
    assert len(fake.params("thread/start")) == 1


async def test_a_server_that_ignores_an_interrupt_is_ended(fake):
    async with fake.backend("deaf").warm() as warm:
        async with warm.autonomous(script(wire.delta("so far"))) as convo:
            await first(convo, TextDelta)
            await convo.cancel()
        assert convo.outcome == Cancelled()
        assert processes_with("LOG", str(fake.log)) == []


async def test_a_turn_that_would_retry_for_ever_is_interrupted(fake):
    prompt = script(*[wire.retries("too many", 429)] * 2)
    failure_of(await fake.backend().run(prompt, limits=Limits(retries=1)), "rate_limited")
    assert len(fake.params("turn/interrupt")) == 1


async def test_a_turn_that_codex_starts_by_itself_is_interrupted(fake):
    async with fake.backend().session() as session:
        result_of(await session.run(script(*ANSWER, *wire.begins(turn="for-a-goal"))))
        await until(lambda: fake.params("turn/interrupt"))
    assert fake.params("turn/interrupt")[0]["turnId"] == "for-a-goal"


async def test_a_subagent_that_speaks_before_it_is_named_is_heard_and_then_stopped(fake):
    child = {"thread": "child", "turn": "child-turn"}
    called, named = wire.spawns("child")
    prompt = script(called, *wire.begins(**child), wire.delta("early", **child), named, *ANSWER)
    events, outcome = await collect(fake.backend(), prompt)
    assert result_of(outcome).output == "done"
    assert TextDelta("early", parent_id="spawn", message_id="message") in events
    assert fake.params("turn/interrupt") == [{"threadId": "child", "turnId": "child-turn"}]


async def test_an_exit_is_a_crash_only_before_the_result(fake):
    failure_of(await fake.backend().run(script(*wire.says("half"), {"exit": 0})), "crashed")
    async with fake.backend().warm() as warm:
        assert result_of(await warm.run(script(*ANSWER, {"exit": 1}))).output == "done"


@pytest.mark.parametrize("method", ["initialize", "thread/start", "turn/start"])
async def test_a_cli_that_is_too_old(fake, method):
    outcome = await fake.backend(f"lacks {method}").run(script(*ANSWER))
    assert "upgrade" in failure_of(outcome, "launch").message


async def test_an_unknown_session(fake):
    failure_of(await fake.backend().run(script(*ANSWER), resume="unknown"), "session_not_found")


async def test_what_cannot_be_honoured_is_refused_before_a_thread_is_opened(fake):
    def lookup() -> None:
        """Look."""

    proxied = fake.backend(HTTP_PROXY="http://127.0.0.1:9")
    tools = await proxied.run("x", tools=[lookup], resume="thread-1")
    schema = await fake.backend().run("x", schema=dict[str, int])
    assert [type(outcome.error) for outcome in (tools, schema)] == [UnsupportedFeature] * 2
    assert (tools.error.feature, schema.error.feature) == ("tools", "schema")
    assert fake.params("thread/start") == fake.params("thread/resume") == []


@pytest.mark.parametrize(
    ("quirk", "feature", "words"),
    [("no sandbox", "sandbox", "sandbox=False"), ("no hooks", "on_approval", "managed")],
)
@pytest.mark.default_sandbox
async def test_what_this_codex_cannot_enforce_is_refused(fake, quirk, feature, words):
    error = (await fake.backend(quirk).run("x", on_approval=lambda _: Allow())).error
    assert (type(error), error.feature) == (UnsupportedFeature, feature)
    assert words in error.reason
    assert fake.params("thread/start") == []


def daemon(name):
    return {"daemon": str(name), "thread": wire.THREAD}


async def test_a_conversations_daemons_end_with_it_and_no_sooner(fake, tmp_path):
    kept, ended = str(tmp_path / "kept"), str(tmp_path / "ended")
    async with fake.backend().warm() as warm, warm.session() as session:
        result_of(await session.run(script(daemon(kept), *wire.runs("a"), *ANSWER)))
        result_of(await warm.run(script(daemon(ended), *wire.runs("b"), *ANSWER)))
        assert processes_with("DAEMON", ended) == []
        assert processes_with("DAEMON", kept)
    assert processes_with("DAEMON", kept) == []


async def test_daemons_end_with_a_run_that_never_had_a_session_id(fake, tmp_path):
    started, raw_call = wire.begins()[0], wire.raw("exec_command", "{}", "")[0]
    async with fake.backend().warm() as warm, warm.session() as session:
        result_of(await session.run(script(*ANSWER)))
        async with warm.autonomous(json.dumps([started, raw_call, daemon(tmp_path)])) as convo:
            await until(lambda: processes_with("DAEMON", str(tmp_path)))
        assert convo.session_id is None
        assert processes_with("DAEMON", str(tmp_path)) == []


@pytest.mark.parametrize(
    ("owner", "name", "kind"),
    [(launch, "for_thread", "internal"), (CodexThreads, "_unsubscribe", "cleanup")],
)
async def test_a_bug_in_a_threads_task_fails_only_its_run(fake, monkeypatch, owner, name, kind):
    async with fake.backend().warm() as warm, warm.autonomous(script(wire.delta("a"))) as other:
        await first(other, TextDelta)
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *_: 1 / 0)
            failure_of(await warm.run(script(*ANSWER)), kind)
        await other.cancel()
    assert isinstance(other.outcome, Cancelled)
    assert len(fake.params("turn/interrupt")) == 1


async def test_the_configuration_is_read_again_only_when_it_has_changed(fake, tmp_path):
    async with fake.backend(CODEX_HOME=str(tmp_path)).warm() as warm:
        for _ in range(2):
            result_of(await warm.run(script(*ANSWER)))
        assert len(fake.params("config/read")) == 1
        (tmp_path / "config.toml").touch()
        result_of(await warm.run(script(*ANSWER)))
        assert len(fake.params("config/read")) == 2


@pytest.fixture
def clock():
    return trio.testing.MockClock(rate=1)


async def test_an_idle_session_leaves_a_server_that_another_run_found_frozen(fake, clock):
    async with fake.backend().warm() as warm, warm.session() as session:
        result_of(await session.run(script(*ANSWER)))
        [frozen] = processes_with("LOG", str(fake.log))
        frozen.send_signal(signal.SIGSTOP)
        failure_of(await warm.run("x", timeouts=Timeouts(startup=0.05)), "timeout")
        clock.jump(5)
        await until(lambda: not frozen.is_running())  # it may hold locks
        # The fake keeps no threads, so this is how a new server answers a resume.
        failure_of(await session.run("x"), "session_not_found")
