"""One run, from its request to its outcome.

A run has two tasks. The *supervisor* belongs to the run's owner: it waits for a place, keeps the
timeouts, turns the owner's cancellation into a request to cancel, and publishes the outcome once
every other task has ended. The *driver* is shielded, so that every way of stopping a run reaches it
the same way, through the state. It has the backend answer, checks the answer and cleans up.

A turn goes down through the backend's wrappers, if it has any, to the adapter. There an *attempt*
begins: a transport is leased and `drive` is called. There is usually one attempt. A stale
transport or a wrapper can bring on another, which first cleans up after the one before. A repair
and a follow-up are attempts too, and keep the transport. A wrapper may wait before it tries again,
so beneath one, an attempt that fails is cleaned up at once. If that wrapper handles timeouts, the
supervisor ends just the attempt for `startup` or `idle`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from contextvars import Context, copy_context
from typing import Any, get_args

import attrs
import trio

from .._logs import logger
from .._process.descriptors import keep_rank, nested
from .._tasks import QueueTime, open_plain_nursery
from .._values.errors import AnyError, BackendFailed, Err, Ok, Result, UnsupportedFeature, failed_as
from .._values.events import Event, Notice
from .._values.outcomes import BackendResult, Reply, Usage
from .._values.requests import Denial
from .adapter import Adapter, StaleTransport, check_declarations, unsupported
from .answers import final_answer
from .callbacks import Callbacks
from .cleanups import Cleanups
from .conversation import Conversation
from .deadlines import Deadlines
from .git_watch import watch_git
from .inbox import Inbox
from .leases import Leases
from .log import EventLog
from .options import RunOptions, out_of_requests, unhonoured
from .records import RunEnded, RunEvents, RunMessages, RunStarted, current_reporter
from .request import Request, resolve_options
from .sink import EventSink
from .sources import BlockSource, SessionSource, Source
from .state import RunState
from .tracing import enter_run_span
from .turn import Turn

_ERROR_VALUES: tuple[type[AnyError], ...] = get_args(AnyError)


@attrs.define
class _Attempt:
    """One call of an adapter's `drive`, while it lasts."""

    scope: trio.CancelScope | None
    """What a timeout cancels, if it is to end only this attempt."""
    timeout: BackendFailed | None = None


class Run:
    """Make one, arrange for `supervise` to be awaited, and then call `announce`."""

    def __init__(
        self, backend: Adapter, source: Source, request: Request, *, keep_events: bool
    ) -> None:
        check_declarations(backend)
        source.check_available()
        self._backend = backend
        self._source = source
        self._request = request
        self._options = options = request.resolve()
        self._state = state = RunState(backend.tag, options)
        self._log = EventLog(keep=keep_events)
        self._deadlines = Deadlines(options.timeouts)
        self._reporter = current_reporter()
        report = self._report_events if self._reporter.observers else None
        steers = backend.steers and "resume" in backend.supports
        self._inbox = Inbox(state, self._lack_of_requests, steers=steers)
        self._sink: EventSink = EventSink(
            state, self._log, self._inbox, self._deadlines, options, report
        )
        self.conversation: Conversation[Any] = Conversation(
            state, self._log, self._inbox, options.questions, self._is_inside
        )
        self._nursery: trio.Nursery | None = None
        self._drivers_context: Context | None = None
        self._stop_listening: Callable[[], object] | None = None
        self._leases = Leases(source, state, self._deadlines, self._sink)
        self._at_own_rank = keep_rank()
        self._attempt: _Attempt | None = None
        self._wrappers_waiting: list[Adapter] = []
        self._handed_to: Adapter = backend
        self._usage_noted = False
        self._cleanups = Cleanups(state, options.timeouts.cleanup, self._note_exception)
        self._reported_denials: list[Denial] = []
        self._our_denials: list[Denial] = []
        self._interrupt: BaseException | None = None

    def announce(self) -> None:
        """Tell everybody who may cancel or refuse the run, before it has done anything."""
        state, request = self._state, self._request
        self._leases.enrol()
        if (signal := request.signal) is not None:
            self._stop_listening = signal._listen(lambda: state.request_cancel(signal.reason))
        if names := unhonoured(request.given, self._backend.supports):
            state.fail(unsupported(self._backend, names[0]))
        started = RunStarted(
            self.conversation, request.prompt, self._options, self._backend, state.fail
        )
        self._reporter.report(started, state.run_id)
        logger.debug("%s: run %s started", state.tag, state.run_id)

    # The supervisor's task

    @trio.lowlevel.enable_ki_protection
    async def supervise(self) -> None:
        """See the run through to its outcome."""
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            if (claim := self._leases.claim) is not None:  # first, so that a queued run is small
                await claim.wait(self._state.stopping)
            async with open_plain_nursery() as self._nursery:
                await self._keep_timeouts(self._nursery)
        except BaseException as error:
            self._state.request_cancel(owner_reason(error))
            raise
        finally:
            self._settle()

    async def _keep_timeouts(self, nursery: trio.Nursery) -> None:
        with trio.CancelScope() as until_driver_ends:
            name = f"orca_trio driver ({self._state.tag})"
            nursery.start_soon(self._drive_to_the_end, until_driver_ends, name=name)
            try:
                while self._time_out(*await self._deadlines.expired()):
                    pass
                await trio.sleep_forever()
            except BaseException as error:
                if not until_driver_ends.cancel_called:
                    self._state.request_cancel(owner_reason(error))
                raise

    def _time_out(self, name: str, message: str) -> bool:
        """End the attempt or the run, and tell whether the run goes on."""
        error = BackendFailed(self._state.tag, message, "timeout")
        self._leases.note_timeout()
        if name == "total" or (attempt := self._attempt) is None or attempt.scope is None:
            self._state.fail(error)
            return False
        attempt.timeout = error
        attempt.scope.cancel()
        self._deadlines.rest()
        return True

    def _settle(self) -> None:
        state = self._state
        if self._stop_listening is not None:
            self._stop_listening()
        self._nursery = self._drivers_context = None
        state.publish()
        self._log.close()
        self._leases.withdraw()
        logger.debug("%s: run %s ended: %r", state.tag, state.run_id, self.conversation)
        denials = _without_echoes(self._our_denials, self._reported_denials)
        self._reporter.report(RunEnded(self.conversation, denials), state.run_id)

    # The driver's task

    @trio.lowlevel.enable_ki_protection
    async def _drive_to_the_end(self, supervisor: trio.CancelScope) -> None:
        """Raises nothing but a KeyboardInterrupt or its like, and that only after cleanup."""
        try:
            with trio.CancelScope(shield=True):
                async with open_plain_nursery() as nursery:
                    await self._converse_and_clean_up(nursery)
        except BaseException as error:  # noqa: ASYNC103  # from a task in the turn's nursery
            self._note_exception(error)
        finally:
            self._leases.leave_places()
            supervisor.cancel()
        if self._interrupt is not None:
            raise self._interrupt

    async def _converse_and_clean_up(self, nursery: trio.Nursery) -> None:
        (queue_time := QueueTime()).adopt_task()
        enter_run_span(self._state.run_id)
        self._drivers_context = copy_context() if self._reporter.observers else None
        try:
            with self._state.stopping.scope(), self._deadlines.excusing(queue_time):
                await self._converse(nursery)
        except BaseException as error:  # noqa: ASYNC103  # an interrupt is raised after cleanup
            self._note_exception(error)
        finally:
            self._state.stop()
            self._deadlines.stop()
            await self._clean_up(of_attempt_only=False)  # noqa: ASYNC102  # it shields itself
            nursery.cancel_scope.cancel()

    async def _converse(self, nursery: trio.Nursery) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        if (claim := self._leases.claim) is not None:
            claim.adopt_task()
        self._deadlines.start()
        callbacks = Callbacks(self._request, self._state, self._deadlines, nursery)
        self._our_denials = callbacks.denials
        turn = self._first_turn(await self._adapted_options(), nursery, callbacks)
        if turn.options.sandbox and not turn.options.confined:
            turn.emit(Notice('the Sandbox that was given does not apply to access="full"'))
        reply = await self._pass_to(self._backend, turn)
        if failed_as(reply, "session_not_found") and self._source.start_over():
            turn.emit(Notice("the agent had not saved this session's first turn; starting afresh"))
            turn = attrs.evolve(turn, options=await self._adapted_options())
            reply = await self._pass_to(self._backend, turn)
        answer = await final_answer(turn, reply, self._resumable_session, self._take_next_turn)
        if isinstance(answer, Err):
            self._state.fail(answer.err_value)
        else:
            self._succeed(*answer.ok_value, callbacks.denials)

    async def _adapted_options(self) -> RunOptions:
        options = self._source.adapt(self._options)
        images = await self._request.load_images()
        return attrs.evolve(options, images=images) if images else options

    def _first_turn(
        self, options: RunOptions, nursery: trio.Nursery, callbacks: Callbacks
    ) -> Turn[Any]:
        return Turn(
            prompt=self._request.prompt,
            options=options,
            run_id=self._state.run_id,
            backend=self._state.tag,
            nursery=nursery,
            signal=self._state.signal,
            so_far=self._sink.so_far,
            memory=self._source.memory(),
            given=self._request.given,
            inbox=self._inbox,
            sink=self._sink,
            callbacks=callbacks,
            add_cleanup=lambda cleanup: self._cleanups.add(
                cleanup, of_attempt=self._attempt is not None
            ),
            pass_to=self._pass_to,
            as_turn_of=self._as_turn_of,
            take_back=self._take_back,
            wait=self._wait,
            id_of=self._sink.id_of,
            report_messages=self._report_messages if self._reporter.observers else None,
        )

    def _resumable_session(self) -> str | None:
        return self._state.session_id if "resume" in self._handed_to.supports else None

    async def _take_next_turn(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        self._sink.begin_turn(turn.options)
        return await self._pass_to(self._backend, turn)

    def _succeed(self, output: str, structured: Any, our_denials: Sequence[Denial]) -> None:
        state = self._state
        denials = _without_echoes(our_denials, self._reported_denials)
        usage = state.usage or Usage()
        state.succeed(
            BackendResult(state.tag, state.session_id, output, structured, usage, denials)
        )

    # Attempts

    @trio.lowlevel.enable_ki_protection
    async def _pass_to(self, backend: Adapter, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Have a wrapper or an adapter answer a turn."""
        if (refusal := _refusal(backend, turn)) is not None:
            await trio.lowlevel.checkpoint()
            return Err(refusal)
        if not backend._is_wrapper:
            return await self._make_attempt(backend, turn)
        if backend._only_passes_on:
            return await _drive(backend, turn)
        self._state.begin_next_turn()
        self._usage_noted = False
        self._wrappers_waiting.append(backend)
        try:
            with nested():  # it may start other runs, while this one holds its transport
                reply = await _drive(backend, turn)
        finally:
            self._wrappers_waiting.pop()
        self._note_reply(reply, from_wrapper=True)
        return reply

    async def _as_turn_of(self, backend: Adapter, source: Source, turn: Turn[Any]) -> Turn[Any]:
        """Hand the run to a backend that has a source and options of its own."""
        # The backends of a `fallback` that is itself warm or a session draw on that one's source.
        borrowed = source if isinstance(source, BlockSource) else turn._borrowed
        if backend is not self._handed_to:
            await self._hand_to(backend, borrowed or source, backend.tag, session_id=None)
        kept = {
            name: getattr(turn.options, name) for name in ("schema", "images", "resume", "fork")
        }
        options = resolve_options(turn._given, **kept)
        if source is borrowed and not options.resume:
            options = self._leases.adapt(options)
        self._deadlines.use(options.timeouts)
        self._cleanups.seconds = options.timeouts.cleanup
        memory = source.memory() if isinstance(source, SessionSource) else turn.memory
        return attrs.evolve(turn, options=options, memory=memory, borrowed=borrowed)

    async def _take_back(self, tag: str, session_id: str | None) -> None:
        """Undo a handover that came to nothing, so that the run names an earlier context again."""
        await self._hand_to(self._backend, self._source, tag, session_id)

    async def _hand_to(
        self, backend: Adapter, source: Source, tag: str, session_id: str | None
    ) -> None:
        await self._end_attempt()
        await self._leases.move_to(source)
        self._handed_to = backend
        self._state.note_backend(tag, session_id)
        self._sink.so_far.session_id = session_id

    async def _wait(self, seconds: float) -> None:
        with self._deadlines.suspended():
            await trio.sleep(seconds)

    async def _make_attempt(self, adapter: Adapter, turn: Turn[Any]) -> Result[Reply, AnyError]:
        if self._attempt is not None:
            raise trio.BusyResourceError("a wrapper must pass on one turn at a time")
        handled = any(getattr(each, "handles_timeouts", False) for each in self._wrappers_waiting)
        self._attempt = attempt = _Attempt(trio.CancelScope() if handled else None)
        reply = None
        if turn.options.env is not self._options.env or turn.options.mcp_servers:
            self._state.note_environ(turn.options.secrets)
        try:
            with self._at_own_rank(), attempt.scope or nullcontext():
                reply = await self._drive_afresh(adapter, turn)
            if reply is None:
                assert attempt.timeout is not None
                reply = Err(attempt.timeout)
        except Exception as error:  # from `connect`, or from a transport that has gone
            reply = _as_failure(error)
        finally:
            self._usage_noted = True
            gave_up = not isinstance(reply, Ok) and not self._state.stopping.aborted
            if gave_up and handled:
                self._deadlines.rest()
            if gave_up and self._wrappers_waiting:
                await self._clean_up(of_attempt_only=True)  # noqa: ASYNC102  # it shields itself
            self._attempt = None
        self._note_reply(reply, from_wrapper=False)
        if isinstance(reply, Ok):
            self._leases.note_answer()
            self._sink.take(self._inbox.take_those_in_prompt())
            self._inbox.note_answer()
        return reply.map(lambda answer: attrs.evolve(answer, session_id=self._state.session_id))

    async def _drive_afresh(self, adapter: Adapter, turn: Turn[Any]) -> Result[Reply, AnyError]:
        assert self._nursery is not None
        if not self._leases.can_keep(adapter, turn):
            await self._end_attempt()
        self._sink.begin_turn(turn.options)
        return await self._leases.drive(adapter, turn, self._nursery, _steered, self._end_attempt)

    def _note_reply(self, reply: Result[Reply, AnyError], *, from_wrapper: bool) -> None:
        if (answer := reply.ok()) is None:
            return
        self._state.note_session(answer.session_id)
        # A wrapper's reply mostly repeats what the attempts beneath it have reported already.
        known = self._reported_denials if from_wrapper else ()
        self._reported_denials += (Counter(answer.denials) - Counter(known)).elements()
        if answer.usage is not None and not (from_wrapper and self._usage_noted):
            self._state.note_usage(answer.usage)
        self._usage_noted = True

    # Cleanup

    async def _end_attempt(self) -> None:
        await self._clean_up(of_attempt_only=True)
        await trio.lowlevel.checkpoint_if_cancelled()

    async def _clean_up(self, *, of_attempt_only: bool) -> None:
        assert self._nursery is not None
        release = self._leases.release if self._leases.held else None
        await self._cleanups.call(self._nursery, release, of_attempt_only=of_attempt_only)

    def _note_exception(self, raised: BaseException) -> None:
        error = _without_cancellations(raised)
        if error is None:
            return  # a task in the turn's nursery crashed, and the nursery is about to say how
        if isinstance(error, _ERROR_VALUES):
            self._state.fail(error)
        elif isinstance(error, Exception):
            self._state.crash("the adapter", error)
        else:
            self._interrupt = self._interrupt or error
            self._state.request_cancel(f"interrupted by {type(error).__name__}")

    # For the conversation and the observers

    def _report_events(self, events: Sequence[Event]) -> None:
        from_wrapper = bool(self._wrappers_waiting) and self._attempt is None
        # The task that reads a reused transport has the context variables of its first run.
        context = copy_context() if self._drivers_context is None else self._drivers_context.copy()
        what = RunEvents(self.conversation, events, from_wrapper)
        context.run(self._reporter.report, what, self._state.run_id)

    def _report_messages(self, turn: Turn[Any], messages: Sequence[Any]) -> None:
        self._reporter.report(RunMessages(turn, messages), self._state.run_id)

    def _lack_of_requests(self) -> AnyError | None:
        limits = self._options.limits
        is_spent = limits.requests is not None and self._sink.so_far.requests >= limits.requests
        return out_of_requests(self._state.tag, limits) if is_spent else None

    def _is_inside(self) -> bool:
        """Whether the current task is one that this run waits for."""
        nursery = trio.lowlevel.current_task().parent_nursery
        while nursery is not None and nursery is not self._nursery:
            nursery = nursery.parent_task.parent_nursery
        return nursery is not None


def owner_reason(error: BaseException) -> str:
    """Why a run is cancelled when its owner ends with `error`."""
    if isinstance(error, trio.Cancelled):
        return "its owner was cancelled"
    return f"interrupted by {type(error).__name__}"


def _refusal(backend: Adapter, turn: Turn[Any]) -> AnyError | None:
    """Why the backend must not be given this turn, if there is a reason."""
    if names := unhonoured(turn._given, backend.supports):
        return unsupported(backend, names[0])
    if turn.requests_left is not None and not backend.counts_requests:
        return UnsupportedFeature("limits", f"the {backend.tag} backend cannot bound its requests")
    if turn.requests_left == 0:
        return out_of_requests(backend.tag, turn.options.limits)
    return None


async def _steered(adapter: Adapter, turn: Turn[Any]) -> Result[Reply, AnyError]:
    await watch_git(adapter, turn)
    return await _drive(adapter, turn._with_messages())


@trio.lowlevel.disable_ki_protection
async def _drive(backend: Adapter, turn: Turn[Any]) -> Result[Reply, AnyError]:
    """Call `drive`, which is not our code, and check what it gives."""
    try:
        reply = await backend.drive(turn)
    except Exception as raised:
        return _as_failure(raised)
    match reply:
        case Ok(Reply(output=str(), session_id=str() | None, usage=Usage() | None)):
            return reply
        case Err(error) if isinstance(error, _ERROR_VALUES):
            return reply
    raise TypeError(f"drive must return Ok(Reply(...)) or Err(an OrcaError), not {reply!r:.200}")


def _as_failure(raised: Exception) -> Err[AnyError]:
    """The error value that was raised, even from inside a nursery. All else is raised again."""
    error = _without_cancellations(raised)
    if isinstance(error, _ERROR_VALUES):
        return Err(error)
    raise error if isinstance(error, StaleTransport) else raised


def _without_cancellations(error: BaseException) -> BaseException | None:
    """What is left without cancellations, and without the groups of the adapter's nurseries."""
    left = BaseExceptionGroup("", [error]).split(trio.Cancelled)[1]
    while isinstance(left, BaseExceptionGroup) and len(left.exceptions) == 1:
        left = left.exceptions[0]  # type: ignore[assignment]
    return left


def _without_echoes(ours: Sequence[Denial], reported: Iterable[Denial]) -> tuple[Denial, ...]:
    # An adapter may well report back the refusals that it was given.
    return (*ours, *(Counter(reported) - Counter(ours)).elements())
