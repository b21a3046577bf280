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
    Notice,
    Ok,
    Started,
    TextDelta,
    Timeouts,
    ToolCall,
    ToolResult,
    Usage,
    UsageUpdate,
)
from orca_trio.adapter import Backend, Reply, StaleTransport, Wrapper


class Sound(Backend):
    tag = "sound"
    supports = frozenset({"env", "resume", "fork"})
    timeouts = Timeouts()

    def __init__(self, scenario, nursery):
        super().__init__(timeouts=self.timeouts)
        self.scenario = scenario
        self.nursery = nursery

    @classmethod
    @contextlib.asynccontextmanager
    async def make(cls, scenario):
        async with trio.open_nursery() as nursery:
            yield cls(scenario, nursery)
            nursery.cancel_scope.cancel()

    async def drive(self, turn):
        turn.emit(Started(self.session_for(turn.options)))
        await self.prepare(turn)
        if self.scenario.kind == "fail":
            return self.fail()
        if self.scenario.kind == "tool":
            self.use_tool(turn)
        self.speak(turn)
        if self.scenario.kind == "stall":
            await self.stall(turn)
        return Ok(Reply(self.output(), usage=self.bill()))

    def session_for(self, options):
        return self.new_session() if options.fork or not options.resume else options.resume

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


class GoesStale(Sound):
    """A transport serves one turn, and every third is stale from the start."""

    transports = 0

    @contextlib.asynccontextmanager
    async def connect(self, options):
        self.transports += 1
        yield {"stale": self.transports % 3 == 1}

    async def drive(self, turn):
        turn.on_cleanup(trio.lowlevel.checkpoint)
        if turn.transport["stale"]:
            turn.emit(Notice("the configuration has changed"))
            raise StaleTransport
        turn.transport["stale"] = True
        return await super().drive(turn)


class BillsItsFailures(Sound):
    async def prepare(self, turn):
        turn.emit(UsageUpdate(self.bill()))


class Brief(Wrapper):
    async def drive(self, turn):
        turn.emit(Notice("asking for brevity"))
        reply = await super().drive(turn.replace(f"{turn.prompt} Be brief."))
        await trio.lowlevel.checkpoint()
        turn.emit(Notice("it has answered"))
        return reply


class TriesTwice(Wrapper):
    async def drive(self, turn):
        if isinstance(reply := await super().drive(turn), Ok):
            return reply
        turn.emit(Notice("trying again"))
        return await super().drive(turn)


class HidesFailures(Wrapper):
    async def drive(self, turn):
        reply = await super().drive(turn)
        return reply if isinstance(reply, Ok) else Ok(Reply("all is well"))


def wrapped(wrapper, adapter):
    """What the checks take for an adapter, with a wrapper around it."""

    class Wrapped:
        @staticmethod
        @contextlib.asynccontextmanager
        async def make(scenario):
            async with adapter.make(scenario) as inner:
                yield wrapper(inner)

    return Wrapped


SOUND = [Sound, GoesStale, wrapped(Brief, GoesStale), wrapped(TriesTwice, BillsItsFailures)]


class Hasty(Sound):
    """For faults that show only once the cleanup deadline has passed."""

    timeouts = Timeouts(cleanup=1)


class SwallowsCancelled(Sound):
    async def stall(self, turn):
        with contextlib.suppress(BaseException):
            await trio.sleep_forever()


class SwallowsCancelledForEver(Hasty):
    async def stall(self, turn):
        while True:
            with contextlib.suppress(trio.Cancelled):
                await trio.sleep_forever()


class Shields(Hasty):
    async def stall(self, turn):
        with trio.CancelScope(shield=True):
            await trio.sleep_forever()


class ShieldsItsTransport(Hasty):
    @contextlib.asynccontextmanager
    async def connect(self, options):
        try:
            yield
        finally:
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


class EmitsFromATimer(Sound):
    async def prepare(self, turn):
        async def remind():
            await trio.sleep(0.2)
            turn.emit(TextDelta("one more thing"))

        self.nursery.start_soon(remind)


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


class SharesItsCallIds(Sound):
    seen = False

    def use_tool(self, turn):
        if not self.seen:
            super().use_tool(turn)
        self.seen = True


class StaysInterrupted(Sound):
    interrupted = False

    async def prepare(self, turn):
        if self.interrupted:
            raise BackendFailed(self.tag, "interrupted")

    async def stall(self, turn):
        self.interrupted = True
        await trio.sleep_forever()


class IgnoresResume(Sound):
    def session_for(self, options):
        return self.new_session()


class IgnoresFork(Sound):
    def session_for(self, options):
        return options.resume or self.new_session()


class BillsTheWholeSession(Sound):
    async def prepare(self, turn):
        self.resumed = turn.options.resume

    def bill(self):
        return super().bill() + (super().bill() if self.resumed else Usage())


class ReplaysItsHistory(Sound):
    async def prepare(self, turn):
        if turn.options.resume:
            self.speak(turn)


class FailsToCleanUp(Hasty):
    async def prepare(self, turn):
        turn.on_cleanup(trio.sleep_forever)


class CannotConnect(Sound):
    def connect(self, options):
        raise BackendFailed(self.tag, "no such program", "launch")


class HasABugInConnect(Sound):
    def connect(self, options):
        raise KeyError("port")


class ForgetsToReturn(Sound):
    async def drive(self, turn):
        await super().drive(turn)


class GoesStaleTooLate(GoesStale):
    async def prepare(self, turn):
        raise StaleTransport
