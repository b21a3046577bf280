"""Runs that arrive while a warm transport is being swept."""

from contextlib import nullcontext

import pytest
import trio
import trio.testing

from orca_trio import Ok
from orca_trio.adapter import Backend, Reply, Transport
from tests.support import result_of


class SlowToTidy(Backend, Transport):
    tag = "slow"

    def __init__(self, shared):
        self.shares_transport = shared
        self.may_finish = trio.Event()

    def connect(self, options):
        return nullcontext(self)

    async def tidy(self):
        await self.may_finish.wait()

    async def drive(self, turn):
        return Ok(Reply(turn.prompt))


@pytest.mark.parametrize("shared", [False, True])
async def test_several_that_wait_for_one_sweep_all_go_on(shared):
    backend = SlowToTidy(shared)
    with trio.fail_after(5):
        async with backend.warm() as warm, trio.open_nursery() as nursery:
            convos = []
            for prompt in "abcd":
                convos.append(warm.start_soon(nursery, prompt))
                await trio.testing.wait_all_tasks_blocked()
            backend.may_finish.set()
    assert [result_of(convo.outcome).output for convo in convos] == list("abcd")
