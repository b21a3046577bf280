"""`check_backend` blames no sound adapter for its style or its neighbours, and disturbs nobody."""

import codecs
import contextlib
import contextvars
import os
import shutil
import signal
import subprocess
import sys

import pytest
import trio

from orca_trio import BackendFailed, Err, Ok, TextDelta, Timeouts
from orca_trio.adapter import Backend, Reply
from orca_trio.testing import check_backend
from tests.kit import adapters
from tests.kit.faulty import Pike, factory

MISSING = "a missing program is a failure to launch"
ONE_ANSWER = "an answer arrives once and whole"
PRINTS_TEXT = """
import sys, time
sys.stdout.buffer.write(sys.argv[2].encode())
sys.stdout.flush()
time.sleep(600 if sys.argv[1] == "stall" else 0)
"""


class Plain(Backend):
    """Its agent prints plain text, and tells that it is done only by exiting with 0."""

    tag = "plain"

    @classmethod
    def make(cls, scenario):
        backend = cls()
        backend.argv = [sys.executable, "-IS", "-c", PRINTS_TEXT, scenario.kind, scenario.text]
        return contextlib.nullcontext(backend)

    async def open(self, argv):
        return await trio.lowlevel.open_process(argv, stdout=subprocess.PIPE)

    async def launch(self, argv):
        try:
            return await self.open(argv)
        except OSError as error:
            raise BackendFailed(self.tag, str(error), "launch") from error

    async def drive(self, turn):
        process = await self.launch(turn.options.command or self.argv)
        decoder, said = codecs.getincrementaldecoder("utf-8")(), ""
        try:
            async for data in process.stdout:
                said += (text := decoder.decode(data))
                turn.emit(TextDelta(text))
            code = await process.wait()
            return Err(BackendFailed(self.tag, "it died", "crashed")) if code else Ok(Reply(said))
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()
                await process.stdout.aclose()


class LooksFirst(Plain):
    async def launch(self, argv):
        if not shutil.which(argv[0]):
            raise BackendFailed(self.tag, "install it", "launch")
        return await self.open(argv)


class LooksFirstForItsCommand(LooksFirst):
    supports = frozenset({"command"})


class RunsAHelper(Plain):
    async def launch(self, argv):
        await trio.run_process(["true"])
        return await super().launch(argv)


@pytest.mark.parametrize(
    ("adapter", "rule"),
    [
        (Plain, "an exit with no result is a crash"),
        (LooksFirstForItsCommand, MISSING),
        (RunsAHelper, MISSING),
    ],
)
async def test_a_sound_style_passes(adapter, rule):
    assert (await check_backend(adapter.make, only=[rule])).checked == (rule,)


async def test_a_program_that_only_seems_missing_convicts_only_an_adapter_that_never_looks():
    class NeverLooks(Plain):
        launch = Plain.open

    report = await check_backend(LooksFirst.make, only=[MISSING])
    assert report.unchecked[MISSING] == "it looks for its program by itself"
    with pytest.raises(AssertionError, match=r"missing program.*'internal'"):
        await check_backend(NeverLooks.make, only=[MISSING])


def with_a_neighbour(act):
    """A sound adapter whose runs cannot be marked. During each, the test's own code calls `act`."""
    context = contextvars.copy_context()

    class Neighboured(adapters.Sound):
        supports = frozenset()

        async def prepare(self, turn):
            context.run(act)

    return Neighboured.make


async def test_a_neighbours_process_is_no_leak_and_is_not_relayed():
    started = []
    try:
        make = with_a_neighbour(lambda: started.append(subprocess.Popen(["sleep", "600"])))
        assert (await check_backend(make, only=[ONE_ANSWER])).checked == (ONE_ANSWER,)
        assert [(each.args, each.poll()) for each in started] == [(["sleep", "600"], None)]
    finally:
        for process in started:
            process.kill()
            process.wait()


async def test_a_process_that_is_started_without_popen_is_still_a_leak():
    class Spawns(adapters.Sound):
        supports = frozenset()

        async def prepare(self, turn):
            pids.append(os.posix_spawnp("sleep", ["sleep", "600"], os.environ))  # noqa: ASYNC221

    pids = []
    try:
        with pytest.raises(AssertionError, match="leaks a process: sleep"):
            await check_backend(Spawns.make, only=[ONE_ANSWER])
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)  # noqa: ASYNC222  # it has just been killed


async def test_a_neighbours_descriptors_are_no_leak():
    rule = "no descriptor or file is left"

    async def keep_opening(stack):
        while True:
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
            await trio.sleep(0.05)

    with contextlib.ExitStack() as stack:
        make = with_a_neighbour(lambda: stack.callback(os.close, os.dup(2)))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_opening, stack)
            report = await check_backend(make, only=[rule])
            nursery.cancel_scope.cancel()
    assert "keeps opening descriptors" in report.unchecked[rule]


async def test_the_hosts_environment_is_left_alone():
    seen = []

    def make_backend(scenario):
        seen.append(dict(os.environ))
        return factory(Pike)(scenario)

    assert (await check_backend(make_backend, only=["inherit_env"])).checked == ("inherit_env",)
    assert all(each == os.environ for each in seen)


async def test_popen_is_restored_though_the_backend_is_abandoned():
    class NeverStops(adapters.Shields):
        timeouts = Timeouts(cleanup=0.01)

    construct = subprocess.Popen.__init__
    with pytest.raises(AssertionError, match="shields"):
        # This rule's warm block never closes, so the code around it is never unwound.
        await check_backend(NeverStops.make, only=["a cancel does not reach the next run"])
    assert subprocess.Popen.__init__ is construct
