"""A Claude that misbehaves: hangs, wrong outcomes, launch failures and bad framing."""

import json
import logging
import os
import sys

import pytest
import trio

from orca_trio import (
    Cancelled,
    Denial,
    Limits,
    Notice,
    Retrying,
    Started,
    TextDelta,
    Timeouts,
    Usage,
    claude,
)
from orca_trio.testing import Delay, FakeClaude, Fault, HttpError, Say, Shell, Stall
from tests.support import collect, failure_of, first, result_of


def delta(text):
    event = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}}
    return {"type": "stream_event", "event": event}


def texts(events):
    return [event.text for event in events if isinstance(event, TextDelta)]


def state(name):
    return Fault.write({"type": "system", "subtype": "session_state_changed", "state": name})


async def test_a_plain_run():
    events, outcome = await collect(FakeClaude(Shell("echo hi"), Say("ab", repeat=2)), "go")
    assert result_of(outcome).output == "abab"
    assert result_of(outcome).usage == Usage(200, 14, 80, cost_usd=0.002)
    assert texts(events) == ["ab", "ab"]


@pytest.mark.parametrize("silence", [Stall(), Fault.heartbeats()], ids=["silent", "heartbeats"])
async def test_no_progress_is_a_timeout_that_names_the_last_event(silence):
    agent = FakeClaude(Shell("true"), silence, timeouts=Timeouts(idle=0.3))
    async with agent.autonomous("go") as convo:
        assert "last event: " in failure_of(await convo.await_result(), "timeout").message
    assert not convo.signal.aborted
    assert convo.outcome.usage == Usage(100, 7, 40, cost_usd=0.001)


async def test_a_silent_tool_is_not_idle():
    agent = FakeClaude(Shell("sleep 1"), Say("ok"), timeouts=Timeouts(idle=0.5))
    assert result_of(await agent.run("go")).output == "ok"


@pytest.mark.parametrize(
    ("asked", "answer", "denials"),
    [
        ({"subtype": "can_use_tool", "tool_name": "WebFetch", "input": {}}, "deny", ["WebFetch"]),
        ({"subtype": "can_use_tool", "tool_name": "Bash", "agent_id": "a1"}, "deny", ["Bash"]),
        ({"subtype": "elicitation"}, "decline", []),
        ({"subtype": "from_the_future"}, '"error"', []),
        ({}, '"error"', []),
    ],
)
async def test_a_blocking_request_is_refused(asked, answer, denials):
    result = result_of(await FakeClaude(Fault.request(**asked)).run("go"))
    assert answer in result.output
    assert [denial.tool for denial in result.denials] == denials


@pytest.mark.parametrize(
    ("status", "kind", "retries"),
    [(400, "model", 0), (401, "auth", 1), (429, "rate_limited", 5), (529, "model", 5)],
)
async def test_api_errors(status, kind, retries):
    events, outcome = await collect(FakeClaude(HttpError(status, retry_after=2)), "go")
    error = failure_of(outcome, kind)
    attempts = [event.attempt for event in events if isinstance(event, Retrying)]
    assert attempts == list(range(1, retries + 1))
    assert error.retryable == (status >= 429)
    assert error.retry_after == (2 if retries else None)


async def test_retries_that_end_well_are_a_success():
    steps = [HttpError(500, times=4), Shell("true")] * 2
    assert result_of(await FakeClaude(*steps, Say("ok")).run("go")).output == "ok"


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"is_error": True, "result": "Not logged in · Please run /login"}, "auth"),
        ({"is_error": True, "result": "Prompt is too long", "api_error_status": 400}, "limit"),
        ({"subtype": "error_max_turns", "result": None, "errors": ["too many turns"]}, "limit"),
        ({"stop_reason": "max_tokens"}, "limit"),
        ({"stop_reason": "refusal"}, "model"),
    ],
)
async def test_a_failure_dressed_as_a_result(fields, kind):
    failure_of(await FakeClaude(Say("partial"), Fault.result(**fields)).run("go"), kind)


async def test_of_several_results_the_last_is_the_answer():
    agent = FakeClaude(
        Fault.result(user_message_uuid="an earlier prompt", result="stale"),
        state("running"),
        Fault.result(result="I have started a subagent"),
        Fault.result(result="the real answer", user_message_uuid=None),
        state("idle"),
    )
    assert result_of(await agent.run("go")).output == "the real answer"


@pytest.mark.parametrize("last_words", [b"", b'{"type":"result","subtype":"succ'])
async def test_exit_0_with_no_result_is_a_crash(last_words):
    outcome = await FakeClaude(Say("so"), Fault.write(last_words), Fault.exit(0)).run("go")
    assert failure_of(outcome, "crashed").exit_code == 0
    assert outcome.session_id is not None


async def test_a_result_stands_though_the_process_then_fails_or_omits_the_newline():
    assert result_of(await FakeClaude(Say("ok"), Fault.result(), Fault.exit(1)).run("go"))
    unended = Fault.write(b'{"type":"result","subtype":"success","result":"ok"}')
    assert result_of(await FakeClaude(unended, Fault.exit(1)).run("go")).output == "ok"


async def test_an_interrupt_answered_with_success_is_still_a_cancellation():
    async with FakeClaude(Fault.complete_on_interrupt(), Stall("so")).autonomous("go") as convo:
        await first(convo, TextDelta)
        await convo.cancel("stop")
    assert convo.outcome == Cancelled("stop")


async def test_a_denial_that_the_cli_made_itself_is_listed():
    denied = [{"tool_name": "Write", "tool_use_id": "t1"}]
    outcome = await FakeClaude(Fault.result(permission_denials=denied)).run("go")
    assert result_of(outcome).denials == (Denial("Write", "denied by Claude's permission rules"),)


async def test_an_unknown_session():
    failure_of(await FakeClaude().run("go", resume="unheard-of"), "session_not_found")


async def test_the_turn_after_an_interrupt_gets_its_own_answer():
    async with FakeClaude().session() as session:
        for number in range(20):
            async with session.autonomous(FakeClaude.prompt(Delay(30), Say("stale"))) as convo:
                if number % 2:
                    await first(convo, Started)
                for _ in range(number):
                    await trio.lowlevel.checkpoint()
            outcome = await session.run(FakeClaude.prompt(Say(f"#{number}")))
            assert result_of(outcome).output == f"#{number}"


@pytest.mark.parametrize("opening", ["/clear", "--help", "!ls", "@secret", "é" * 10**6], ids=len)
async def test_a_prompt_is_text_and_never_on_argv(opening):
    prompt = FakeClaude.prompt(Shell("ps -ww -o args= -p $PPID"), Say("read"), text=opening)
    events, outcome = await collect(FakeClaude(system_prompt="Be brief. " * 20_000), prompt)
    assert result_of(outcome).output == "read"
    [argv] = [event.output for event in events if hasattr(event, "output")]
    assert "--print" in argv
    assert opening not in argv
    assert "Be brief" not in argv


async def test_launch_failures_are_told_apart(tmp_path):
    (tmp_path / "plain").write_text("not a program")

    async def message(backend, **options):
        return str(failure_of(await backend.run("go", **options), "launch"))

    assert "npm install -g @anthropic-ai" in await message(claude(env={"PATH": str(tmp_path)}))
    assert "not executable" in await message(claude(command=tmp_path / "plain"))
    assert "cannot work in the directory" in await message(FakeClaude(), cwd=tmp_path / "absent")
    assert "cannot work in the directory" in await message(FakeClaude(), cwd=tmp_path / "plain")
    unknown_flag = await message(FakeClaude(), extra_args=["--newer"])
    assert "unknown option '--newer'" in unknown_flag
    assert "upgrade it if it is older than" in unknown_flag


async def test_a_warm_process_does_not_serve_a_directory_that_has_gone(tmp_path):
    (folder := tmp_path / "work").mkdir()
    async with FakeClaude(cwd=folder).warm() as warm:
        result_of(await warm.run("go"))
        folder.rmdir()
        assert "cannot work in the directory" in failure_of(await warm.run("go"), "launch").message


async def test_a_login_error_is_not_hidden_by_a_broken_pipe():
    login = [Fault.write(b"Invalid API key. Please run /login\n", stderr=True), Fault.exit(1)]
    agent = FakeClaude(at_launch=login, system_prompt="x" * 500_000)
    assert "Invalid API key" in failure_of(await agent.run("y" * 10**6), "auth").stderr


async def test_it_starts_in_the_right_directory_under_another_claude(tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDECODE", "1")
    monkeypatch.setenv("PWD", "/")
    monkeypatch.setenv("DROPPED", "x")
    code = "import os, json; json.dump(dict(os.environ), open('seen', 'w'))"
    agent = FakeClaude(Shell(f'exec {sys.executable} -c "{code}"'), env={"DROPPED": None})
    result_of(await agent.run("go", cwd=tmp_path))
    seen = json.loads((tmp_path / "seen").read_text())
    assert seen["PWD"] == str(tmp_path)
    assert not {"CLAUDECODE", "DROPPED"} & seen.keys()


async def test_a_key_is_in_no_repr_log_error_or_notice(caplog):
    key = "sk-" + os.urandom(12).hex()
    agent = FakeClaude(env={"ANTHROPIC_API_KEY": key})
    leak = Fault.spawn("echo bad $ANTHROPIC_API_KEY; echo bad $ANTHROPIC_API_KEY >&2; kill $PPID")
    with caplog.at_level(logging.DEBUG, "orca_trio"):
        events, outcome = await collect(agent, FakeClaude.prompt(leak, Stall()))
    assert "bad <ANTHROPIC_API_KEY>" in failure_of(outcome, "crashed").stderr
    assert Notice("bad <ANTHROPIC_API_KEY>") in events
    assert key not in repr((agent, events, outcome, str(outcome.error), caplog.text))


async def test_a_64_mib_line_arrives_exactly():
    opening, closing = json.dumps(delta("@")).encode().split(b"@")
    piece = "é\u2028".encode() + b"x" * 1019
    line = [Fault.write(opening), Fault.write(piece, repeat=65536), Fault.write(closing + b"\r\n")]
    events, outcome = await collect(FakeClaude(*line), "go")
    result_of(outcome)
    assert texts(events) == [piece.decode() * 65536]


async def test_a_line_past_the_limit_fails_without_waiting_for_its_end():
    agent = FakeClaude(Say("ok"), Fault.write(b"x" * 1000, repeat=200), Stall())
    events, outcome = await collect(agent, "go", limits=Limits(line_bytes=100_000))
    assert "line_bytes" in failure_of(outcome, "limit").message
    assert texts(events) == ["ok"]


async def test_bad_lines_cost_no_good_ones():
    def raw(text):
        return Fault.write(json.dumps(delta("@")).encode().replace(b"@", text) + b"\n")

    agent = FakeClaude(
        Fault.write(b"\n\r\n{broken\n[1]\n"),
        raw(b"a\xffb"),
        raw(rb"c\ud83dd \ud83d\ude00 \\ud83d"),
        Fault.write({"type": "from_the_future", "event": "?"}),
        Fault.write({"type": "assistant", "message": None}),
        Fault.write({"type": "stream_event", "event": {"delta": None}}),
        Say("ok"),
        at_launch=[Fault.write(b"Welcome!\n")],
    )
    events, outcome = await collect(agent, "go")
    assert result_of(outcome).output == "ok"
    assert texts(events) == ["a\ufffdb", "c\ufffdd 😀 \\ud83d", "ok"]
    assert [e.message for e in events if isinstance(e, Notice)] == ["Welcome!", "{broken", "[1]"]


async def test_stderr_is_drained_bounded_and_never_parsed():
    fake_result = {"type": "result", "subtype": "success", "result": "from stderr"}
    flood = Fault.write(fake_result, repeat=200_000, stderr=True)
    assert result_of(await FakeClaude(flood, Say("ok")).run("go")).output == "ok"
    error = failure_of(await FakeClaude(flood, Fault.exit(3)).run("go"), "crashed")
    assert (error.exit_code, len(error.stderr) <= 8192) == (3, True)
