"""Ctrl-C reaches the main task through any shield, so it can land in the middle of a cleanup."""

import contextlib
import signal

import pytest
import trio
import trio.testing

from orca_trio._tasks import open_plain_nursery
from tests.conversation.adapters import Driven, Echo


@pytest.fixture(autouse=True)
def _handle_sigint():
    """A shell has its background jobs ignore SIGINT, and Trio then leaves it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@trio.lowlevel.enable_ki_protection
async def press_ctrl_c():
    await trio.testing.wait_all_tasks_blocked()
    signal.raise_signal(signal.SIGINT)
    await trio.testing.wait_all_tasks_blocked()


class Interrupted(Driven):
    """Ctrl-C comes during the named stage."""

    def __init__(self, stage):
        super().__init__(self.work)
        self.stage = stage
        self.working = trio.Event()
        self.connected = False

    async def reach(self, stage):
        if stage == self.stage:
            await press_ctrl_c()

    async def work(self, turn):
        turn.on_cleanup(lambda: self.reach("cleanup"))
        self.working.set()
        await trio.sleep_forever()

    @contextlib.asynccontextmanager
    async def connect(self, options):
        self.connected = True
        try:
            # A transport that nobody closes would hang the test.
            with trio.fail_after(1000):
                yield None
            await self.reach("disconnect")
        finally:
            self.connected = False


def run_until_interrupted(main):
    clock = trio.testing.MockClock(autojump_threshold=0.01)
    with pytest.raises(BaseException) as caught:  # noqa: PT011
        trio.run(main, clock=clock)
    assert caught.type is KeyboardInterrupt
    assert clock.current_time() == 0


def test_a_second_ctrl_c_comes_out_as_one():
    async def main():
        async with Echo().autonomous("go"):
            trio.lowlevel.enable_ki_protection(lambda: signal.raise_signal(signal.SIGINT))()
            signal.raise_signal(signal.SIGINT)

    run_until_interrupted(main)


@pytest.mark.parametrize("stage", ["cleanup", "disconnect"])
@pytest.mark.parametrize("block", ["session", "warm"])
def test_ctrl_c_while_a_block_closes(block, stage):
    agent = Interrupted(stage)

    async def main():
        async with open_plain_nursery() as nursery, getattr(agent, block)() as backend:
            backend.start_soon(nursery, "go")
            await agent.working.wait()

    run_until_interrupted(main)
    assert not agent.connected
