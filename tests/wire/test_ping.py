"""A shared process on which a run gave up before its prompt is asked whether it still answers."""

import math
import time

import pytest
import trio

from orca_trio.adapter import AgentProcess, Ok, Program, Reply, TranslatingBackend
from tests.support import result_of


class Server(AgentProcess):
    async def drive(self, turn):
        if turn.prompt == "give up":
            self.owner.stalled.set()
            await trio.sleep_forever()
        return Ok(Reply("new" if turn.transport_is_new else "reused"))

    async def ping(self):
        await trio.lowlevel.checkpoint()
        time.sleep(self.owner.pause)  # noqa: ASYNC251  # as if the host were suspended
        await trio.sleep(self.owner.delay)


class Shared(TranslatingBackend):
    tag = "shared"
    shares_transport = True

    def __init__(self, pause, delay):
        self.pause, self.delay, self.stalled = pause, delay, trio.Event()

    def connect(self, options):
        server = Server(Program(self.tag, "cat"), options)
        server.owner = self
        return server.running()


@pytest.mark.parametrize(
    ("pause", "delay", "next_one"),
    [(0, math.inf, "new"), (1, 0.01, "reused")],
    ids=["the process is frozen", "the host was paused"],
)
async def test_only_its_own_silence_ends_it(pause, delay, next_one, monkeypatch):
    monkeypatch.setattr("orca_trio._wire.agent._PING_SECONDS", 0.2)
    backend = Shared(pause, delay)
    async with backend.warm() as warm:
        async with warm.autonomous("give up"):
            await backend.stalled.wait()
        assert result_of(await warm.run("go")).output == next_one
