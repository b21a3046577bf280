"""The caller's side of what an agent asks for: an approval, an answer, or a Python tool's result.

Each request waits until a rule answers it, so anything can happen to a run in the meantime. Every
answer has a label that is like no other, which shows where it ends up.
"""

from __future__ import annotations

from contextvars import ContextVar

import attrs
import trio

from ..._values.events import Event, ToolCall, ToolResult
from ..._values.requests import Allow, ApprovalRequest, Deny, Question
from .._checks.spy import Emission, Milestone, RunTrace


@attrs.define(eq=False)
class HeldRequest:
    """One call of a handler or of the tool."""

    label: str
    is_for_approval: bool
    results_before: int
    """How many tool calls had ended when it was made."""
    allowed: bool | None = None
    """None until it is answered."""
    overtaken_by: ToolResult | None = None
    """The end of its tool call, if that came while the caller was still being asked."""
    answered: trio.Event = attrs.Factory(trio.Event)

    @property
    def is_waiting(self) -> bool:
        """False from the very moment that it is answered, or that its handler is cancelled."""
        return self.answered.statistics().tasks_waiting > 0


@attrs.define(eq=False)
class HeldRequests:
    """Those of one run, oldest first."""

    _run_name: str
    _trace: RunTrace
    all: list[HeldRequest] = attrs.Factory(list)

    @property
    def waiting(self) -> list[HeldRequest]:
        """Those that a rule could answer."""
        return [request for request in self.all if request.is_waiting]

    @property
    def any_denied(self) -> bool:
        """Whether the agent was refused something."""
        return any(request.allowed is False for request in self.all)

    def answer(self, *, allow: bool) -> None:
        """Answer the oldest that is waiting, if any is. Only an approval can be refused."""
        for request in self.waiting[:1]:
            request.allowed = allow or not request.is_for_approval
            request.answered.set()

    async def hold(self, *, is_for_approval: bool) -> HeldRequest:
        """Add a request, and wait for its answer."""
        label = f"[answer {len(self.all) + 1} of {self._run_name}]"
        results = sum(isinstance(event, ToolResult) for event in self._trace.events)
        self.all.append(request := HeldRequest(label, is_for_approval, results))
        self._trace.on_events = self._note_early_results
        self._note("request began")
        try:
            await request.answered.wait()
        finally:
            self._note("request ended")
        return request

    def _note(self, milestone: Milestone) -> None:
        trace = self._trace
        emission = Emission(
            trio.current_time(), (), not trace.driving, False, trace.attempts, milestone
        )
        trace.emissions.append(emission)

    def _note_early_results(self, batch: tuple[Event, ...]) -> None:
        results = [event for event in batch if isinstance(event, ToolResult)]
        if not (results and self.waiting) or self._trace.ctrl_c.cancel_called:
            return
        # While any call is still open, the request may be about that one.
        events = self._trace.events
        called = {event.id for event in events if isinstance(event, ToolCall)}
        if called <= {event.id for event in events if isinstance(event, ToolResult)}:
            self.waiting[0].overtaken_by = results[-1]


# A session's turns must all have the same tools, so these functions serve every run. They find
# their own through the context of the task that started it, in which the runtime calls them.
current_requests = ContextVar[HeldRequests]("orca_trio.held_requests")


async def on_approval(request: ApprovalRequest) -> Allow | Deny:
    """Decide as a rule says."""
    held = await current_requests.get().hold(is_for_approval=True)
    return Allow() if held.allowed else Deny(held.label)


async def on_question(question: Question) -> str:
    """Answer when a rule says so."""
    return (await current_requests.get().hold(is_for_approval=False)).label


async def count_orcas(pod: str) -> str:
    """Count the orcas in a pod."""
    return (await current_requests.get().hold(is_for_approval=False)).label
