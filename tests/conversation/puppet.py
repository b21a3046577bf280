"""An adapter that does nothing until it is told to, and the rules that tell it."""

import contextlib
import math
from collections import defaultdict

import trio
from hypothesis import strategies as st
from hypothesis.stateful import rule

from orca_trio import Err, Limits, Notice, Ok, Started, TextDelta, ToolCall, ToolResult
from orca_trio.adapter import Backend, Reply
from orca_trio.testing import backend_machine, strategies

EVENT_BYTES = 100_000
SLOW_UNWIND_SECONDS = 30
EVENTS = [Started("s"), TextDelta("a"), Notice("n"), ToolCall("t", "x", {}), ToolResult("t", "")]


class Puppet(Backend):
    """Awaits each order in its driver's task. An order that returns something ends the turn."""

    tag = "puppet"

    def __init__(self, scripts):
        self.scripts = scripts

    async def drive(self, turn):
        turn.on_cleanup(trio.lowlevel.checkpoint)
        async for order in self.scripts[turn.prompt][1]:
            if (reply := await order(turn)) is not None:
                return reply
        raise AssertionError("nobody closes the channel")


class PuppetMachine(backend_machine(None)):
    """The machine that every adapter gets, with rules for the adapter's side as well."""

    limits = Limits(event_bytes=EVENT_BYTES)

    def __init__(self):
        super().__init__()
        self.scripts = defaultdict(lambda: trio.open_memory_channel(math.inf))

    def open_backend(self, scenario):
        return contextlib.nullcontext(Puppet(self.scripts))

    def held_to(self, scenario):
        return None

    def live_run(self):
        """An order to a run that has ended would be a wasted step, so a new one takes it."""
        if self.run.conversation.outcome is not None:
            self.start("stall")
        return self.run

    def order(self, function):
        self.scripts[self.live_run().name][0].send_nowait(function)
        self.step()

    def order_plain(self, function):
        async def order(turn):
            return function(turn)

        self.order(order)

    @rule(events=st.lists(st.sampled_from(EVENTS) | strategies.events(), min_size=1, max_size=2))
    def emit(self, events):
        self.order_plain(lambda turn: turn.emit_all(events))

    @rule(event=st.sampled_from(EVENTS), seconds=st.sampled_from([3500, 1500]))
    def emit_and_fall_silent(self, event, seconds):
        self.emit([event])
        self.let_time_pass(seconds)

    @rule()
    def wait_for_a_slow_tool(self):
        self.emit_and_fall_silent(ToolCall("t", "x", {}), 3500)
        self.emit([ToolResult("t", "")])

    @rule(times=st.integers(1, 2))
    def emit_most_of_the_limit(self, times):
        flood = TextDelta("x" * (EVENT_BYTES * 2 // 3))
        self.order_plain(lambda turn: [turn.emit(flood) for _ in range(times)] and None)

    @rule()
    def succeed(self):
        self.order_plain(lambda turn: Ok(Reply("done")))

    @rule(error=strategies.errors())
    def fail(self, error):
        self.order_plain(lambda turn: Err(error))

    @rule(where=st.sampled_from(["drive", "drive's own nursery", "turn.nursery"]))
    def raise_an_exception(self, where):
        run, bug = self.live_run(), ValueError("a bug")

        async def crash():
            if where == "turn.nursery":
                run.side_errors.append(bug)
            raise bug

        async def order(turn):
            if where == "drive":
                await crash()
            async with trio.open_nursery() as own:
                (turn.nursery if where == "turn.nursery" else own).start_soon(crash)
                await trio.sleep_forever()

        self.order(order)

    @rule(seconds=st.sampled_from([0, 30, math.inf]), fails=st.booleans())
    def add_cleanup(self, seconds, fails):
        async def cleanup(turn):
            await trio.sleep(seconds)
            turn.emit(Notice("last words"))
            if fails:
                raise OSError("cannot clean up")

        self.order_plain(lambda turn: turn.on_cleanup(lambda: cleanup(turn)))

    @rule()
    def answer_slowly_once_stopped(self):
        async def order(turn):
            with contextlib.suppress(trio.Cancelled):
                await trio.sleep_forever()
            with trio.CancelScope(shield=True):
                await trio.sleep(SLOW_UNWIND_SECONDS)
            return Ok(Reply("too late"))

        self.order(order)

    @rule(call=st.sampled_from(["cancel", "await_result"]))
    def call_from_inside(self, call):
        run = self.live_run()

        async def order(turn):
            if call == "cancel":
                run.note_request("inside")
                await run.conversation.cancel("inside")
                run.misjudged_calls.append("cancel() returned to the run's own driver")
            # Were it not refused, it would wait for ever.
            with trio.CancelScope(deadline=-math.inf):
                with contextlib.suppress(RuntimeError):
                    try:
                        await run.conversation.await_result()
                    except trio.Cancelled:
                        run.misjudged_calls.append("the run's own driver could await its result")
                        raise

        self.order(order)
