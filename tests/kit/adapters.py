"""A sound in-memory adapter, and others that are each broken in one realistic way."""

import contextlib
import os
import subprocess
import time
import uuid

import trio

from orca_trio import (
    BackendFailed,
    Err,
    Ok,
    Started,
    TextDelta,
    Timeouts,
    ToolCall,
    ToolResult,
    Usage,
)
from orca_trio.adapter import Backend, Reply


class Sound(Backend):
    tag = "sound"
    supports = frozenset({"env", "resume"})

    def __init__(self, scenario, nursery):
        super().__init__(timeouts=Timeouts(cleanup=0.2))
        self.scenario = scenario
        self.nursery = nursery

    @classmethod
    @contextlib.asynccontextmanager
    async def make(cls, scenario):
        async with trio.open_nursery() as nursery:
            yield cls(scenario, nursery)
            nursery.cancel_scope.cancel()

    async def drive(self, turn):
        turn.emit(Started(self.new_session()))
        await self.prepare(turn)
        if self.scenario.kind == "fail":
            return self.fail()
        if self.scenario.kind == "tool":
            self.use_tool(turn)
        self.speak(turn)
        if self.scenario.kind == "stall":
            await self.stall(turn)
        return Ok(Reply(self.output(), usage=self.bill()))

    def new_session(self):
        return uuid.uuid4().hex

    async def prepare(self, turn):
        await trio.lowlevel.checkpoint()

    def fail(self):
        return Err(BackendFailed(self.tag, "the model refused", "model"))

    def use_tool(self, turn):
        turn.emit_all([ToolCall("1", "look", {}), ToolResult("1", "nothing")])

    def speak(self, turn):
        turn.emit_all(map(TextDelta, self.scenario.text.splitlines(keepends=True)))

    async def stall(self, turn):
        await trio.sleep_forever()

    def output(self):
        return self.scenario.text

    def bill(self):
        return Usage(10, 2)


class SwallowsCancelled(Sound):
    async def stall(self, turn):
        with contextlib.suppress(BaseException):
            await trio.sleep_forever()


class SwallowsCancelledForEver(Sound):
    async def stall(self, turn):
        while True:
            with contextlib.suppress(trio.Cancelled):
                await trio.sleep_forever()


class Shields(Sound):
    async def stall(self, turn):
        with trio.CancelScope(shield=True):
            await trio.sleep_forever()


class BlocksTheLoop(Sound):
    async def prepare(self, turn):
        time.sleep(0.25)  # noqa: ASYNC251


class LeaksATask(Sound):
    async def prepare(self, turn):
        self.nursery.start_soon(trio.sleep_forever, name="heartbeat")


class LeaksAProcess(Sound):
    started = None

    async def prepare(self, turn):
        env = turn.options.environ if self.supports else os.environ
        type(self).started = subprocess.Popen(["sleep", "600"], env=env)  # noqa: ASYNC220


class LeaksAnUnmarkedProcess(LeaksAProcess):
    supports = frozenset()


class EmitsAfterReturning(Sound):
    def speak(self, turn):
        async def flush():
            Sound.speak(self, turn)

        turn.on_cleanup(flush)


class CallsFailureSuccess(Sound):
    def fail(self):
        return Ok(Reply("API Error: 400"))


class RaisesItsFailure(Sound):
    def fail(self):
        raise KeyError("result")


class RepeatsText(Sound):
    def speak(self, turn):
        super().speak(turn)
        turn.emit(TextDelta(self.scenario.text))


class ResultWithoutCall(Sound):
    def use_tool(self, turn):
        turn.emit(ToolResult("1", "nothing"))


class CallWithoutResult(Sound):
    def use_tool(self, turn):
        turn.emit(ToolCall("1", "look", {}))


class SharesItsBuffer(Sound):
    buffer = ""

    def output(self):
        self.buffer += self.scenario.text
        return self.buffer


class SharesItsMeter(Sound):
    meter = Usage()

    def bill(self):
        self.meter += super().bill()
        return self.meter


class SharesItsSession(Sound):
    def new_session(self):
        return "the only one"


class FailsToCleanUp(Sound):
    async def prepare(self, turn):
        turn.on_cleanup(trio.sleep_forever)
