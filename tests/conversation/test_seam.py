"""The seam fails closed, and a prompt is sent at most once."""

import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import attrs
import pytest
import trio

import orca_trio
from orca_trio import (
    BackendFailed,
    Deny,
    Err,
    Notice,
    Ok,
    Started,
    TurnOptions,
    UnsupportedFeature,
)
from orca_trio._conversation.state import RunState
from orca_trio.adapter import Backend, Reply, RunOptions, StaleTransport, Transport, all_but
from tests.conversation.adapters import Echo
from tests.support import collect, failure_of, result_of

TRY_A_NEW_OPTION = """
import trio
import orca_trio as o
from orca_trio.adapter import Wrapper
from orca_trio.testing import FakeBackend, FakeClaude

async def main():
    makers = [o.claude, o.codex, o.opencode, o.pi, lambda **given: o.acp(command="a", **given)]
    makers += [FakeBackend, FakeClaude, lambda **given: Wrapper(o.claude(), **given)]
    for make in makers:
        async with make().warm() as warm, make().session(colour="red") as session:
            outcomes = [
                await make(colour="red").run("go"),
                await make().run("go", colour=False),
                await warm.run("go", colour="red"),
                await session.run("go"),
            ]
        refused = [outcome.error.feature for outcome in outcomes]
        print(*refused, "colour" in make().fixed_at_launch)

trio.run(main)
"""


def test_an_option_that_is_only_declared_is_refused_by_every_backend(tmp_path):
    package = shutil.copytree(Path(orca_trio.__file__).parent, tmp_path / "orca_trio")
    source = package / "_conversation/options.py"
    last = "    keep_daemons: bool | None\n"
    assert source.read_text().count(last) == 1
    source.write_text(source.read_text().replace(last, f"    colour: str | None\n{last}"))
    printed = subprocess.check_output(
        [sys.executable, "-c", TRY_A_NEW_OPTION], cwd=tmp_path, env={"PATH": ""}, text=True
    )
    assert printed.splitlines() == ["colour colour colour colour True"] * 8


def test_an_adapter_can_read_every_option_that_it_can_name():
    assert TurnOptions.__annotations__.keys() - attrs.fields_dict(RunOptions).keys() == {
        "signal",
        "on_approval",
    }


@pytest.mark.parametrize("handler", ["on_approval", "on_question"])
async def test_a_handler_that_the_adapter_has_not_named_is_refused(handler):
    async def refuse(request):
        return Deny()

    async with Echo().interactive("go", **{handler: refuse}) as convo:
        outcome = await convo.await_result()
    assert outcome.error == UnsupportedFeature(handler, "the echo backend cannot honour it")
    async with Echo().interactive("go") as convo:
        result_of(await convo.await_result())


@pytest.mark.parametrize("attribute", ["supports", "fixed_at_launch"])
async def test_a_name_that_is_no_option_raises(attribute):
    complaint = f"{attribute} names 'modle', which is no option"
    with pytest.raises(ValueError, match=complaint):
        type("Misspelt", (Echo,), {attribute: frozenset({"modle"})})
    setattr(backend := Echo(), attribute, {"modle"})
    with pytest.raises(ValueError, match=complaint):
        await backend.run("go")
    with pytest.raises(ValueError, match="'modle'"):
        all_but("modle")


def test_only_the_state_module_can_change_a_runs_state():
    state = RunState("tag", RunOptions(cwd=Path()))
    for field in ("outcome", "usage", "session_id", "cleanup_failed"):
        with pytest.raises(AttributeError):
            setattr(state, field, None)


@attrs.define(eq=False)
class Line(Transport):
    options: RunOptions
    prompts: list = attrs.Factory(list)
    open: bool = True
    stale_in: str = ""

    async def release(self, session_id):
        if self.stale_in == "release":
            raise StaleTransport

    async def tidy(self):
        if self.stale_in == "tidy":
            raise StaleTransport


class Lines(Backend):
    """Does what the prompt says."""

    tag = "lines"
    supports = frozenset({"cwd", "model", "resume", "on_approval"})

    def __init__(self, **options):
        super().__init__(**options)
        self.lines = []

    @asynccontextmanager
    async def connect(self, options):
        if not options.cwd.is_dir():
            await trio.lowlevel.checkpoint()
            raise BackendFailed(self.tag, "no such directory", "launch")
        self.lines.append(line := Line(options))
        yield line
        line.open = False

    async def drive(self, turn):
        line = turn.transport
        assert turn.transport_is_new == (line.options is turn.options)
        if line.stale_in == "drive" or turn.prompt == "always stale":
            turn.emit(Notice("a notice is no sign that the prompt was sent"))
            raise StaleTransport("it is out of date")
        line.prompts.append(turn.prompt)
        if turn.prompt == "crash":
            return Err(BackendFailed(self.tag, "it died", "crashed"))
        if turn.prompt == "stale too late":
            turn.emit(Started("s"))
            raise StaleTransport
        return Ok(Reply(turn.prompt, turn.options.resume or turn.run_id))


@pytest.mark.parametrize("hook", ["drive", "release", "tidy"])
async def test_a_stale_transport_is_replaced_unnoticed(hook):
    agent = Lines()
    async with agent.warm() as warm:
        result_of(await warm.run("one"))
        agent.lines[0].stale_in = hook
        for prompt in ("two", "three"):
            assert result_of(await warm.run(prompt)).output == prompt
        assert [line.open for line in agent.lines] == [False, True]
    assert [prompt for line in agent.lines for prompt in line.prompts] == ["one", "two", "three"]


async def test_a_session_resumes_on_the_replacement():
    agent = Lines()
    async with agent.session() as session:
        id = result_of(await session.run("one")).session_id
        agent.lines[0].stale_in = "drive"
        assert result_of(await session.run("two")).session_id == id
    assert [line.options.resume for line in agent.lines] == [None, id]


@pytest.mark.parametrize("reuse", ["warm", "session"])
@pytest.mark.parametrize(("prompt", "kind"), [("crash", "crashed"), ("stale too late", "internal")])
async def test_a_prompt_that_may_have_been_seen_is_never_sent_again(reuse, prompt, kind):
    agent = Lines()
    async with getattr(agent, reuse)() as reused:
        result_of(await reused.run("one"))
        failure_of(await reused.run(prompt), kind)
    assert [line.prompts for line in agent.lines] == [["one", prompt]]


async def test_transports_that_are_stale_from_the_start_are_not_tried_for_ever():
    agent = Lines()
    assert "out of date" in failure_of(await agent.run("always stale"), "launch").message
    assert [line.open for line in agent.lines] == [False] * 3


async def test_what_an_adapter_has_not_named_is_fixed_at_launch():
    async def refuse(request):
        return Deny()

    class SetsTheModel(Lines):
        fixed_at_launch = all_but("model")

    for agent, expected in ((Lines(), 3), (SetsTheModel(), 2)):
        async with agent.warm() as warm:
            await warm.run("one", model="small")
            await warm.run("two", model="large")
            async with warm.interactive("three", model="large", on_approval=refuse) as convo:
                result_of(await convo.await_result())
        assert len(agent.lines) == expected


async def test_a_transport_is_not_reused_once_its_cwd_leads_elsewhere(tmp_path):
    old, new, current = (tmp_path / name for name in ("old", "new", "current"))
    old.mkdir(), new.mkdir(), current.symlink_to(old)
    agent = Lines(cwd=current)
    async with agent.warm() as warm:
        await warm.run("one"), await warm.run("two")
        current.unlink(), current.symlink_to(new)
        await warm.run("three")
        new.rmdir()
        failure_of(await warm.run("four"), "launch")
    assert [line.prompts for line in agent.lines] == [["one", "two"], ["three"]]


async def test_one_runs_options_do_not_keep_a_shared_transport_from_others(tmp_path):
    class Shared(Lines):
        shares_transport = True
        fixed_at_launch = all_but("cwd")

    async with Shared().warm() as warm, trio.open_nursery() as nursery:
        culprit = warm.start_soon(nursery, "go", cwd=tmp_path / "missing")
        await trio.lowlevel.checkpoint()
        others = [warm.start_soon(nursery, "go") for _ in range(3)]
    failure_of(culprit.outcome, "launch")
    assert [convo.outcome.type for convo in others] == ["success"] * 3


async def test_each_run_has_an_id_that_its_turn_knows():
    agent, ids = Lines(), set()
    for _ in range(3):
        async with agent.autonomous("go") as convo:
            assert result_of(await convo.await_result()).session_id == convo.run_id
        ids.add(convo.run_id)
    assert len(ids) == 3
    assert (await collect(agent, "go"))[1].session_id not in ids
