"""What `AgentProcess` does for every backend, shown on one that is written with public names."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest
import trio

import orca_trio
from orca_trio import Cancelled, Timeouts
from orca_trio._sandbox.host import mechanism
from orca_trio.adapter import (
    PROCESS_OPTIONS,
    AgentProcess,
    ApprovalRequest,
    Limits,
    Program,
    StaleTransport,
    TextDelta,
    ToolServer,
    TranslatingBackend,
    Translator,
    all_but,
)
from tests.support import failure_of, first, is_alive, result_of, until

AGENT = [sys.executable, "-IS", str(Path(__file__).with_name("fake_agent.py"))]
PROGRAM = Program("guppy", "guppy")

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can prove it")


class GuppyTranslator(Translator):
    was_reset = False

    def feed(self, message):
        self.was_reset |= "was_reset" in message
        if "text" in message:
            self.events.append(TextDelta(message["text"]))
        elif "end" in message:
            self.ended = True
            self.succeed(message["end"])


class GuppyProcess(AgentProcess):
    note = ""
    marks_commands = True

    async def drive(self, turn):
        mark = turn.run_id if self.marks_commands else None
        feed = self.follow(turn, GuppyTranslator.for_turn(turn), self.interrupt, mark=mark)
        await self.prepare(feed)
        order = {"run": turn.run_id, "prompt": turn.prompt, "note": self.note}
        if turn.options.tools:
            server = ToolServer(turn.options.tools, turn.call_tool)
            order["mcp"] = {"url": await turn.nursery.start(server.run), "headers": server.headers}
        self.send(order)
        return await feed.result()

    async def prepare(self, feed):
        pass

    async def interrupt(self, feed):
        self.send({"run": feed.turn.run_id, "stop": True})
        await feed.until(lambda: feed.translator.ended)

    async def decide(self, feed):
        return type(await feed.turn.ask(ApprovalRequest("shell", {}))).__name__

    def receive(self, message):
        def respond(response):
            self.send({"run": message["run"], "response": response})

        owner = message.get("owner", message["run"])
        feed = next((feed for feed in self.feeds if feed.turn.run_id == owner), None)
        if "request" in message:
            self.answer(feed, self.decide, respond, "refused")
        elif feed is not None:
            feed.push(message)


class Guppy(TranslatingBackend):
    tag = PROGRAM.tag
    translator = GuppyTranslator
    supports = PROCESS_OPTIONS | {"tools", "on_approval"}
    process = GuppyProcess

    def connect(self, options):
        return self.process(PROGRAM, options).running()


@pytest.fixture
def log(tmp_path):
    return tmp_path / "prompts"


@pytest.fixture
def guppy(log):
    def make(*, shared=False, command=AGENT, **overrides):
        backend = Guppy(command=command, env={"LOG": str(log)}, timeouts=Timeouts(total=30))
        backend.process = type("Process", (GuppyProcess,), overrides)
        if shared:
            backend.shares_transport, backend.fixed_at_launch = True, all_but("cwd")
        return backend

    return make


@pytest.fixture
def slow_clock():
    """Stretches the grace for an interrupt, after which a busy machine would lose the process."""
    return trio.testing.MockClock(rate=0.2)


async def answer_of(backend, prompt, **options):
    return json.loads(result_of(await backend.run(prompt, **options)).output)


async def pids_of(convo):
    return json.loads((await first(convo, TextDelta)).text)


@on_linux
@pytest.mark.parametrize("block", ["warm", "session"])
async def test_a_reused_process_that_dies_with_the_prompt_unread_is_replaced(guppy, log, block):
    async with getattr(guppy(), block)() as agent:
        assert await answer_of(agent, "go_deaf") != await answer_of(agent, "pid")
    assert log.read_text().split() == ["go_deaf", "pid"]


@pytest.mark.parametrize(
    ("before", "kind"), [([], "launch"), (["pid"], "crashed")], ids=["new", "reused"]
)
async def test_a_process_that_took_the_prompt_and_died_is_not_asked_again(guppy, log, before, kind):
    async with guppy().warm() as agent:
        for prompt in before:
            await answer_of(agent, prompt)
        assert failure_of(await agent.run("die"), kind).exit_code == 3
    assert log.read_text().split() == [*before, "die"]


async def test_unread_input_proves_nothing_if_prompts_take_another_way(guppy):
    async with guppy(prompts_on_stdin=False).warm() as agent:
        await answer_of(agent, "go_deaf")
        failure_of(await agent.run("pid"), "crashed")


async def test_a_reused_process_that_dies_as_it_is_prepared_is_replaced(guppy, log):
    async def reset(self, feed):
        with self.preparing(feed):
            self.send({"run": feed.turn.run_id, "reset": True})
            await feed.until(lambda: feed.translator.was_reset)

    async with guppy(prepare=reset).warm() as agent:
        before = await answer_of(agent, "pid")
        log.with_suffix(".fuse").touch()
        assert await answer_of(agent, "pid") != before
        failure_of(await agent.run("die"), "crashed")
    assert log.read_text().split() == ["pid", "pid", "die"]


@on_linux
async def test_a_program_that_outlives_its_killed_launcher_gets_no_prompt(guppy, log):
    # The more memory a process has, the longer it takes to exit.
    launcher = "import subprocess, sys; held = b'x' * 10**8; subprocess.run(sys.argv[1:])"
    async with guppy(command=[sys.executable, "-IS", "-c", launcher, *AGENT]).session() as session:
        programs = []
        for _ in range(3):
            programs.append(await answer_of(session, "pid"))
            [started] = [each for each in psutil.Process().children() if launcher in each.cmdline()]
            started.kill()
    assert len(set(programs)) == 3
    assert log.read_text().split() == ["pid"] * 3


@pytest.mark.parametrize("block", ["warm", "session"])
async def test_a_retired_process_finishes_its_turn_and_takes_no_other(guppy, block):
    async def retire(self, feed):
        self.retire("one turn is enough")

    async with getattr(guppy(prepare=retire), block)() as agent:
        one, two = [await answer_of(agent, "pid") for _ in range(2)]
        assert one != two
        assert not is_alive(one)


@pytest.mark.parametrize("block", ["warm", "session"])
async def test_each_run_has_its_own_line_limit(guppy, block):
    small = Limits(line_bytes=1000)
    async with getattr(guppy(), block)() as agent:
        assert await answer_of(agent, "pid", limits=small) == await answer_of(agent, "long 5000")
        failure_of(await agent.run("long 5000", limits=small), "limit")
        await answer_of(agent, "long 5000")


async def test_a_lone_surrogate_is_sent_as_a_question_mark(guppy):
    agent = guppy(note={"caf\udce9": ["é\ud83d", float("nan")]})
    assert await answer_of(agent, "echo") == {"caf?": ["é?", None]}


async def test_a_directory_that_json_cannot_name_fails_only_its_own_run(guppy, tmp_path):
    async with guppy(shared=True).warm() as agent:
        before = await answer_of(agent, "pid")
        outcome = await agent.run("pid", cwd=tmp_path / "caf\udce9")
        assert "not UTF-8" in failure_of(outcome, "launch").message
        assert await answer_of(agent, "pid") == before


async def test_a_cancel_kills_the_turns_commands_and_nothing_else(guppy, slow_clock):
    async with guppy().session() as session:
        daemon = await answer_of(session, "daemon")
        async with session.autonomous("stall") as convo:
            pids = await pids_of(convo)
            await convo.cancel()
            assert not is_alive(pids["command"])
        assert all(map(is_alive, (daemon, pids["helper"], pids["agent"])))


@pytest.mark.parametrize("marks", [True, False])
async def test_a_cancel_spares_the_commands_of_other_conversations(guppy, marks):
    async with guppy(shared=True, marks_commands=marks).warm() as agent:
        async with agent.autonomous("stall") as convo, agent.autonomous("stall") as other:
            ours, theirs = await pids_of(convo), await pids_of(other)
            await convo.cancel()
            assert (is_alive(ours["command"]), is_alive(theirs["command"])) == (not marks, True)
        assert (convo.outcome, ours["agent"]) == (Cancelled(), theirs["agent"])


async def test_a_conversations_leftovers_are_killed_by_its_mark(guppy):
    async def kill_the_first_runs(self, feed):
        marks.append(feed.turn.run_id)
        if len(marks) == 3:
            await self.kill_marked(marks[0])

    marks = []
    async with guppy(prepare=kill_the_first_runs).session() as session:
        pids = [await answer_of(session, prompt) for prompt in ("daemon", "daemon", "pid")]
        assert [is_alive(pid) for pid in pids] == [False, True, True]


async def test_a_tiny_cleanup_timeout_costs_the_others_nothing(guppy):
    hasty = Timeouts(cleanup=0.001)
    async with guppy(shared=True).warm() as agent, agent.autonomous("stall") as other:
        theirs = await pids_of(other)
        async with agent.autonomous("stall 0.1", timeouts=hasty) as convo:
            ours = await pids_of(convo)
        failure_of(convo.outcome, "cleanup")
        assert [is_alive(pid) for pid in (ours["command"], theirs["command"])] == [False, True]
        assert other.outcome is None


async def stop_for_ever(self, feed):
    await trio.sleep_forever()


async def stop_wrongly(self, feed):
    raise KeyError("a bug")


@pytest.mark.parametrize("interrupt", [None, stop_for_ever, stop_wrongly])
async def test_an_agent_that_is_not_stopped_is_ended_though_it_is_shared(guppy, interrupt):
    async with guppy(shared=True, interrupt=interrupt).warm() as agent, agent.session() as idle:
        await answer_of(idle, "pid")
        async with agent.autonomous("stall", timeouts=Timeouts(cleanup=0.001)) as convo:
            pids = await pids_of(convo)
        assert not any(map(is_alive, pids.values()))
        assert await answer_of(idle, "pid") != pids["agent"]


async def test_a_request_is_decided_by_its_turn_and_refused_without_one(guppy):
    async with guppy().warm() as agent:
        assert await answer_of(agent, "ask") == "Deny"
        assert await answer_of(agent, "ask_for_nobody") == "refused"


async def test_a_decision_that_raises_is_a_refusal_and_fails_only_its_run(guppy):
    async def decide(self, feed):
        raise KeyError("a bug")

    async with guppy(shared=True, decide=decide).warm() as agent:
        async with agent.autonomous("stall") as other:
            await pids_of(other)
            async with agent.autonomous("ask") as convo:
                failure_of(await convo.await_result(), "internal")
            assert await first(convo, TextDelta) == TextDelta("refused")
            assert other.outcome is None


async def test_a_decision_that_outlasts_its_turn_is_a_refusal(guppy):
    async def decide(self, feed):
        deciding.set()
        await trio.sleep_forever()

    async def stop_at_once(self, feed):
        await trio.lowlevel.checkpoint()

    def receive(self, message):
        heard.append(message.get("text"))
        GuppyProcess.receive(self, message)

    deciding, heard = trio.Event(), []
    async with guppy(decide=decide, interrupt=stop_at_once, receive=receive).session() as session:
        async with session.autonomous("ask"):
            await deciding.wait()
        await until(lambda: "refused" in heard)


async def test_a_decision_ends_with_its_attempt_though_the_run_goes_on(guppy):
    async def decide(feed):
        try:
            await trio.sleep_forever()
        finally:
            given_up.set()

    async def fail_once(self, feed):
        attempts.append(feed)
        if len(attempts) == 1:
            self.answer(feed, decide, lambda _: None, "refused")
            feed.translator.ended = True
            raise StaleTransport("try again")
        await given_up.wait()

    attempts, given_up = [], trio.Event()
    result_of(await guppy(prepare=fail_once).run("pid"))


async def test_an_outside_adapter_can_offer_a_python_tool(guppy):
    def double(number: int) -> int:
        return 2 * number

    (stranger, _), (status, body) = await answer_of(guppy(), "call_tool", tools=[double])
    result = json.loads(body.partition("data:")[2])["result"]
    assert (stranger, status) == (401, 200)
    assert result == {"content": [{"type": "text", "text": "42"}], "isError": False}


def test_a_data_file_reaches_the_agent_from_a_zipped_package(tmp_path):
    package = Path(orca_trio.__file__).parent
    with zipfile.ZipFile(archive := tmp_path / "orca.zip", "w") as zipped:
        for file in (*package.rglob("*.py"), *package.rglob("*.mjs")):
            zipped.write(file, file.relative_to(package.parent))
    fake_pi = Path(__file__).parents[1] / "backends/pi/fake_pi.py"  # it needs the extension's file
    program = f"""
import sys, trio, orca_trio
assert "orca.zip" in orca_trio.__file__
command = [sys.executable, "-SB", {str(fake_pi)!r}]
print(trio.run(orca_trio.pi(command=command, sandbox={not mechanism().lack}).run, "hello").type)
"""
    (scratch := tmp_path / "scratch").mkdir()
    env = {**os.environ, "PYTHONPATH": str(archive), "TMPDIR": str(scratch)}
    said = subprocess.check_output([sys.executable, "-c", program], env=env, cwd=tmp_path)
    assert (said.split(), list(scratch.iterdir())) == ([b"success"], [])
