"""Small adapters for the example tests."""

import contextlib

import trio

from orca_trio import Ok, TextDelta
from orca_trio.adapter import Backend, Reply


class Echo(Backend):
    tag = "echo"

    async def drive(self, turn):
        turn.emit(TextDelta(turn.prompt))
        return Ok(Reply(output=turn.prompt, session_id="s1"))


class Driven(Backend):
    """Drives with the function that it is given. If that returns nothing, the answer is "done"."""

    tag = "driven"
    supports = frozenset({"env", "tools", "on_approval", "on_question"})

    def __init__(self, function, **options):
        super().__init__(**options)
        self.function = function

    async def drive(self, turn):
        return await self.function(turn) or Ok(Reply("done"))


class Connected(Driven):
    """Its transport is a nursery, which stands for a process's shared reader."""

    shares_transport = True

    @contextlib.asynccontextmanager
    async def connect(self, options):
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
