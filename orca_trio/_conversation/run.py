"""One run, wired together, and the task that stands between its owner and its driver.

The driver's task is shielded. This one is not: when the owner is cancelled it turns that into a
request to cancel, so that every way of stopping a run is the same transition. It also keeps the
timeouts, and publishes the outcome once every task of the run has ended.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import trio

from .._logs import logger
from .._values.errors import AnyError, BackendFailed
from .._values.nurseries import open_plain_nursery
from .adapter import unsupported
from .conversation import Conversation
from .deadlines import Deadlines
from .driver import Driver
from .log import EventLog
from .options import unhonoured
from .recorder import Recorder
from .request import Request
from .source import Source
from .state import RunState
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
