"""One run, from its request to its outcome.

The driver's task is shielded. This one is not: when the owner is cancelled it turns that into a
request to cancel, so that every way of stopping a run is the same transition. It also keeps the
timeouts, and publishes the outcome once every task of the run has ended.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, get_args

import attrs
import trio

from .._logs import logger
from .._tasks import in_thread, open_plain_nursery
from .._values.errors import AnyError, BackendFailed, Err, Ok, Result
from .._values.outcomes import BackendResult, Reply, Usage
from .._values.requests import Denial
from .adapter import Adapter, unsupported
from .callbacks import Callbacks
from .conversation import Conversation
from .deadlines import Deadlines
from .link import Link
from .log import EventLog
from .options import RunOptions, unhonoured
from .request import Request
from .sources import Source
from .state import RunState
from .turn import Cleanup, Recorder, Turn
from .watchers import current_watchers


class Run:
    """Make one, arrange for `supervise` to be awaited, and then call `announce`."""

    def __init__(self, source: Source, request: Request, *, keep_events: bool) -> None:
        source.check_available()
        options = request.resolve()
        self._source = source
        self._request = request
        self._state = state = RunState(source.adapter.tag, options)
        self._log = EventLog(keep=keep_events)
        self._deadlines = Deadlines(options.timeouts)
        self._nursery: trio.Nursery | None = None
        self._watchers = current_watchers()
        self._stop_listening: Callable[[], object] | None = None
        self.conversation: Conversation[Any] = Conversation(
            state, self._log, options.questions, self._is_inside
        )
        recorder = Recorder(state, self._log, self._deadlines, options)
        recorder.listeners = [functools.partial(w.saw, self.conversation) for w in self._watchers]
        taps = [functools.partial(w.heard, self.conversation) for w in self._watchers]
        self._driver = Driver(source, request, options, state, recorder, self._deadlines, taps)

    def announce(self) -> None:
        """Tell everybody who may cancel or refuse the run, before it has done anything."""
        self._source.enrol(self._state)
        if (signal := self._request.signal) is not None:
            self._stop_listening = signal._listen(lambda: self._state.request_cancel(signal.reason))
        if (refusal := self._refusal()) is not None:
            self._state.fail(refusal)
        for watcher in self._watchers:
            watcher.started(self.conversation, self._request.prompt)
        logger.debug("%s: run started", self._state.tag)

    @trio.lowlevel.enable_ki_protection
    async def supervise(self) -> None:
        """See the run through to its outcome."""
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            async with open_plain_nursery() as self._nursery:
                await self._keep_watch(self._nursery)
        except BaseException as error:
            self._state.request_cancel(owner_reason(error))
            raise
        finally:
            self._settle()

    async def _keep_watch(self, nursery: trio.Nursery) -> None:
        async def work() -> None:
            try:
                await self._driver.work(nursery)
            finally:
                watch.cancel()

        with trio.CancelScope() as watch:
            name = f"orca_trio driver ({self._state.tag})"
            nursery.start_soon(trio.lowlevel.enable_ki_protection(work), name=name)
            try:
                message = await self._deadlines.expired()
                self._state.fail(BackendFailed(self._state.tag, message, "timeout"))
                await trio.sleep_forever()
            except BaseException as error:
                if not watch.cancel_called:
                    self._state.request_cancel(owner_reason(error))
                raise

    def _settle(self) -> None:
        if self._stop_listening is not None:
            self._stop_listening()
        self._nursery = None
        self._state.publish()
        self._log.close()
        self._source.withdraw(self._state)
        logger.debug("%s: run ended: %r", self._state.tag, self.conversation)
        for watcher in self._watchers:
            watcher.ended(self.conversation)

    def _refusal(self) -> AnyError | None:
        adapter = self._source.adapter
        if names := unhonoured(self._request.given, adapter.supports):
            return unsupported(adapter, names[0])
        refusals = (watcher.refusal(adapter) for watcher in self._watchers)
        return next((refusal for refusal in refusals if refusal is not None), None)

    def _is_inside(self) -> bool:
        nursery = trio.lowlevel.current_task().parent_nursery
        while nursery is not None and nursery is not self._nursery:
            nursery = nursery.parent_task.parent_nursery
        return nursery is not None


def owner_reason(error: BaseException) -> str:
    """Why a run is cancelled when its owner ends with `error`."""
    if isinstance(error, trio.Cancelled):
        return "its owner was cancelled"
    return f"interrupted by {type(error).__name__}"


@attrs.define(eq=False)
class Driver:
    """Reports all that happens to `state`. The owner's cancellation reaches it only that way."""

    _source: Source
    _request: Request
    _options: RunOptions
    _state: RunState
    _recorder: Recorder
    _deadlines: Deadlines
    _wire_taps: Sequence[Callable[[Turn[Any], Sequence[Any]], None]]

    _cleanups: list[Cleanup] = attrs.field(init=False, factory=list)
    _reported_denials: list[Denial] = attrs.field(init=False, factory=list)
    _link: Link | None = attrs.field(init=False, default=None)
    _leave_place: Callable[[], None] | None = attrs.field(init=False, default=None)
    _fatal: BaseException | None = attrs.field(init=False, default=None)

    @trio.lowlevel.enable_ki_protection
    async def work(self, transports: trio.Nursery) -> None:
        """Raises nothing but a KeyboardInterrupt or its like, and that only after cleanup."""
        try:
            with trio.CancelScope(shield=True):
                await self._work(transports)
        except BaseException as error:  # noqa: ASYNC103  # from a task in the turn's nursery
            self._blame(error)
        finally:
            if self._leave_place is not None:
                self._leave_place()
        if self._fatal is not None:
            raise self._fatal

    async def _work(self, transports: trio.Nursery) -> None:
        async with open_plain_nursery() as nursery:
            try:
                with self._state.stopping.scope():
                    await self._converse(nursery, transports)
            except BaseException as error:  # noqa: ASYNC103  # `work` raises what is fatal
                self._blame(error)
            finally:
                self._state.stopping._abort(None)
                self._deadlines.stop()
                await self._clean_up()  # noqa: ASYNC102  # it shields itself
                nursery.cancel_scope.cancel()

    async def _converse(self, nursery: trio.Nursery, transports: trio.Nursery) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._leave_place = await self._source.admit()
        self._deadlines.start()
        options = self._source.adapt(self._options)
        if images := await self._request.load_images():
            options = attrs.evolve(options, images=images)
        callbacks = Callbacks(self._request, self._state, self._deadlines, nursery)
        turn = Turn(
            self._request.prompt,
            options,
            None,
            nursery,
            self._state.signal,
            self._recorder,
            self._deadlines,
            callbacks,
            self._cleanups,
            self._wire_taps,
        )
        answer = await self._validate(turn, await self._first_turn(turn, transports))
        if isinstance(answer, Err):
            self._state.fail(answer.err_value)
        else:
            self._succeed(*answer.ok_value, callbacks.denials)

    async def _first_turn(self, turn: Turn[Any], nursery: trio.Nursery) -> Result[Reply, AnyError]:
        if not self._source.connects:
            return await self._drive(turn)
        while True:
            self._link = link = await self._source.lease(turn.options, nursery)
            reused = link.turns > 0
            link.turns += 1
            reply = await self._drive(turn)
            # It died while idle, and nobody had noticed yet. The prompt never reached an agent.
            if not (reused and _crashed(reply) and not self._deadlines.past_startup):
                return reply
            await self._release_link(healthy=False)

    async def _drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        try:
            if (link := self._link) is not None:
                await link.wait_until_ready()
                turn = attrs.evolve(turn, transport=link.transport)
            with nullcontext() if link is None else link.serving():
                await trio.lowlevel.checkpoint_if_cancelled()
                reply = await _call_adapter(self._source.adapter, turn)
        except _ERROR_VALUES as error:
            return Err(error)
        if isinstance(reply, Ok):
            self._note(reply.ok_value)
        return reply

    def _note(self, reply: Reply) -> None:
        self._state.session_id = reply.session_id or self._state.session_id
        self._reported_denials += reply.denials
        if reply.usage is not None:
            self._recorder.set_usage(reply.usage)

    async def _validate(
        self, turn: Turn[Any], reply: Result[Reply, AnyError], *, may_repair: bool = True
    ) -> Result[tuple[str, Any], AnyError]:
        if isinstance(reply, Err):
            return reply
        if (schema := turn.options.schema) is None:
            return Ok((reply.ok_value.output, None))
        if schema.is_slow_to_validate(reply.ok_value):
            checked = await in_thread(schema.validate, reply.ok_value)
        else:
            checked = schema.validate(reply.ok_value)
        if isinstance(checked, Ok):
            return Ok((reply.ok_value.output, checked.ok_value))
        # Without the context, a repair would have to do the work again, or make an answer up.
        session_id = self._state.session_id
        if not may_repair or session_id is None or "resume" not in self._source.adapter.supports:
            return checked
        self._recorder.begin_next_turn()
        options = attrs.evolve(turn.options, resume=session_id, fork=False, images=())
        repair = attrs.evolve(turn, prompt=schema.repair_prompt(checked.err_value), options=options)
        return await self._validate(repair, await self._drive(repair), may_repair=False)

    def _succeed(self, output: str, structured: Any, our_denials: Sequence[Denial]) -> None:
        state = self._state
        denials = _without_echoes(our_denials, self._reported_denials)
        usage = state.usage or Usage()
        state.succeed(
            BackendResult(state.tag, state.session_id, output, structured, usage, denials)
        )

    def _blame(self, raised: BaseException) -> None:
        error = _essence(raised)
        if error is None:
            return  # a task in the turn's nursery crashed, and the nursery is about to say how
        if isinstance(error, _ERROR_VALUES):
            self._state.fail(error)
        elif isinstance(error, Exception):
            self._state.crash("the adapter", error)
        else:
            self._fatal = self._fatal or error
            self._state.request_cancel(f"interrupted by {type(error).__name__}")

    async def _clean_up(self) -> None:
        seconds = self._options.timeouts.cleanup
        with trio.CancelScope(shield=True, relative_deadline=seconds) as budget:
            # Each is called even when time is up, and gets as far as its first checkpoint.
            while self._cleanups:
                await self._attempt(self._cleanups.pop(), budget)
            if self._link is not None:
                healthy = not self._state.cleanup_failed
                await self._attempt(lambda: self._release_link(healthy=healthy), budget)

    async def _attempt(self, cleanup: Cleanup, budget: trio.CancelScope) -> None:
        try:
            with trio.CancelScope(shield=True, deadline=budget.deadline):
                await cleanup()
        except Exception as error:
            self._state.fail_cleanup(error)
        except BaseException as error:  # noqa: ASYNC103  # `work` raises what is fatal
            self._blame(error)
        if budget.cancel_called and not self._state.cleanup_failed:
            seconds = self._options.timeouts.cleanup
            message = f"cleanup took longer than Timeouts.cleanup ({seconds:g} s)"
            self._state.fail_cleanup(trio.TooSlowError(message))

    async def _release_link(self, *, healthy: bool) -> None:
        link, self._link = self._link, None
        assert link is not None
        await self._source.release(link, self._state.session_id, healthy=healthy)


_ERROR_VALUES: tuple[type[AnyError], ...] = get_args(AnyError)


@trio.lowlevel.disable_ki_protection
async def _call_adapter(adapter: Adapter, turn: Turn[Any]) -> Result[Reply, AnyError]:
    match reply := await adapter.drive(turn):
        case Ok(Reply(output=str(), session_id=str() | None, usage=Usage() | None)):
            return reply
        case Err(error) if isinstance(error, _ERROR_VALUES):
            return reply
    raise TypeError(f"drive must return Ok(Reply(...)) or Err(an OrcaError), not {reply!r:.200}")


def _essence(error: BaseException) -> BaseException | None:
    """What is left without cancellations, and without the groups of the adapter's nurseries."""
    left = BaseExceptionGroup("", [error]).split(trio.Cancelled)[1]
    while isinstance(left, BaseExceptionGroup) and len(left.exceptions) == 1:
        left = left.exceptions[0]  # type: ignore[assignment]
    return left


def _crashed(reply: Result[Reply, AnyError]) -> bool:
    return isinstance(error := reply.err(), BackendFailed) and error.kind == "crashed"


def _without_echoes(ours: Sequence[Denial], reported: Iterable[Denial]) -> tuple[Denial, ...]:
    # An adapter may well report back the refusals that it was given.
    return (*ours, *(Counter(reported) - Counter(ours)).elements())
