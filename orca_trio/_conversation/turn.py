"""An adapter's view of the run that it drives."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, final, overload

import attrs
import trio

from .._values.events import Event
from .._values.requests import Allow, ApprovalRequest, Deny, Question
from .._values.tools import ToolOutput
from .callbacks import Callbacks
from .deadlines import Deadlines
from .options import RunOptions
from .recorder import Recorder
from .signal import AbortSignal

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    TransportT = TypeVar("TransportT", covariant=True, default=Any)
else:
    from typing import TypeVar

    TransportT = TypeVar("TransportT", covariant=True)

Cleanup: TypeAlias = Callable[[], Awaitable[object]]


@final
@attrs.frozen(eq=False, repr=False)
class Turn(Generic[TransportT]):
    """One prompt to answer, and the means to report on it. The runtime makes these."""

    prompt: str
    options: RunOptions
    transport: TransportT
    """What `connect` gave, or None for an adapter without one."""
    nursery: trio.Nursery
    """For tasks that must outlive a cancelled `drive`. It is cancelled when cleanup ends."""
    signal: AbortSignal
    _recorder: Recorder
    _deadlines: Deadlines
    _callbacks: Callbacks
    _cleanups: list[Cleanup]
    _wire_taps: Sequence[Callable[[Turn[Any], Sequence[Any]], None]]

    def emit(self, event: Event) -> None:
        """Add an event to the log. Never blocks."""
        self._recorder.record((event,))

    def emit_all(self, events: Iterable[Event]) -> None:
        """Add several, for little more than the cost of one."""
        self._recorder.record(events)

    def note_progress(self) -> None:
        """Restart the idle timeout, for real work that has no event. Not for heartbeats."""
        self._deadlines.note_progress(None)

    def on_cleanup(self, cleanup: Cleanup) -> None:
        """Await `cleanup()` when the run ends, however it ends: shielded, and last in first out."""
        if not callable(cleanup):
            raise TypeError(f"on_cleanup takes an async function, not {type(cleanup).__name__}")
        self._cleanups.append(cleanup)

    @overload
    async def ask(self, request: ApprovalRequest) -> Allow | Deny: ...
    @overload
    async def ask(self, request: Question) -> str | None: ...
    async def ask(self, request: ApprovalRequest | Question) -> Allow | Deny | str | None:
        """Put a request to the caller's handler. With nobody to ask, gives `Deny` or None."""
        if isinstance(request, ApprovalRequest):
            return await self._callbacks.approve(request)
        if isinstance(request, Question):
            return await self._callbacks.answer(request)
        raise TypeError(f"ask takes an ApprovalRequest or a Question, not {type(request).__name__}")

    async def call_tool(self, name: str, arguments: object) -> ToolOutput:
        """Run one of `options.tools` with the agent's JSON arguments."""
        return await self._callbacks.call_tool(name, arguments)

    def _trace(self, messages: Sequence[Any]) -> None:
        for tap in self._wire_taps:
            tap(self, messages)
