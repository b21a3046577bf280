"""Runs the caller's code on the agent's behalf: handlers and Python tools."""

from __future__ import annotations

import contextvars
import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import trio

from .._logs import logger
from .._process.descriptors import nested
from .._tasks import in_thread, without_clock_jumps
from .._values.errors import Err
from .._values.requests import Allow, ApprovalHandler, ApprovalRequest, Denial, Deny, Question
from .._values.shapes import encodable
from .._values.tools import Tool, UncutOutput, output_of
from .deadlines import Deadlines
from .request import Request
from .state import RunState
from .tracing import in_tool_span

T = TypeVar("T")

NOBODY_TO_ASK = "this run has nobody to ask, so the request is refused"
_STOPPED = "the run is stopping"


class Callbacks:
    """Each call sees the starter's context variables, pauses `idle`, and ends with the run."""

    def __init__(
        self, request: Request, state: RunState, deadlines: Deadlines, nursery: trio.Nursery
    ) -> None:
        self.denials: list[Denial] = []
        self._request = request
        self._state = state
        self._deadlines = deadlines
        self._nursery = nursery
        self._context = contextvars.copy_context()

    async def approve(
        self, request: ApprovalRequest, handler: ApprovalHandler | None
    ) -> Allow | Deny:
        """The handler's decision; a refusal if there is no handler, or it fails."""
        if handler is None:
            await trio.lowlevel.checkpoint()
            decision: Allow | Deny = Deny(NOBODY_TO_ASK)
        else:
            answer = await self._ask("on_approval", lambda: _call(handler, request), (Allow, Deny))
            decision = Deny(_STOPPED) if answer is None else answer
        return (
            self.refuse(request, str(decision.reason)) if isinstance(decision, Deny) else decision
        )

    def refuse(self, request: ApprovalRequest, reason: str) -> Deny:
        """Note a refusal for the result."""
        refusal = Deny(encodable(reason))  # it may quote any file's name
        self.denials.append(Denial(request.tool, refusal.reason))
        return refusal

    async def answer(self, question: Question) -> str | None:
        """The handler's answer; None if there is no handler, or it fails."""
        if (handler := self._request.given.get("on_question")) is None:
            await trio.lowlevel.checkpoint()
            return None
        answer = await self._ask("on_question", lambda: handler(question), (str,))
        return None if answer is None else encodable(answer)

    async def call_tool(self, tools: Sequence[Tool], name: str, arguments: object) -> UncutOutput:
        """Run a tool. The agent is told of whatever goes wrong, and the run goes on."""
        tool = next((tool for tool in tools if tool.name == name), None)
        call = Err(f"there is no tool named {name!r}") if tool is None else tool.bind(arguments)
        if tool is None or isinstance(call, Err):
            await trio.lowlevel.checkpoint()
            return output_of(Err(call.unwrap_err()))

        async def run_tool() -> UncutOutput:
            with in_tool_span(self._state.run_id, name, arguments):
                return await _try_tool(tool, call.ok_value)

        output = await self._as_the_caller(run_tool)
        return output or output_of(Err(_STOPPED))

    async def _ask(
        self, name: str, handler: Callable[[], Awaitable[T]], answers: tuple[type[Any], ...]
    ) -> T | None:
        async def checked() -> T:
            if not inspect.isawaitable(pending := handler()):
                raise TypeError(f"{name} must be an async function")
            if not isinstance(answer := await pending, answers):
                expected = " or ".join(kind.__name__ for kind in answers)
                raise TypeError(f"{name} must return {expected}, not {type(answer).__name__}")
            return answer

        async def guarded() -> T | None:
            try:
                return await checked()
            except Exception as error:
                self._state.crash(name, error)
                return None

        return await self._as_the_caller(guarded)

    async def _as_the_caller(self, function: Callable[[], Awaitable[T]]) -> T | None:
        """Call in a task of the run, with its starter's context. None if the run stops first."""
        stopping, results = self._state.stopping, list[T]()
        while_awaited, finished = trio.CancelScope(), trio.Event()

        async def call() -> None:
            try:
                with while_awaited, stopping.scope(), nested():
                    await trio.lowlevel.checkpoint_if_cancelled()
                    results.append(await function())
            except KeyboardInterrupt:  # the nursery would pass it on only after cleanup
                self._state.request_cancel("interrupted by KeyboardInterrupt")
                raise
            finally:
                finished.set()

        if stopping.aborted:  # nothing begins now, and the nursery may have closed
            await trio.lowlevel.checkpoint()
            return None
        # Whoever asks may be a reader that many runs share, so the call gets neither its context
        # nor its nursery from them.
        self._context.run(self._nursery.start_soon, call)
        self._deadlines.pause_idle(call)
        try:
            await finished.wait()
        finally:
            while_awaited.cancel()
            self._deadlines.resume_idle(call)
        await trio.lowlevel.checkpoint_if_cancelled()
        # An approval that crosses with a cancellation must not start a command.
        return results[0] if results and not stopping.aborted else None


async def _call(handler: ApprovalHandler, request: ApprovalRequest) -> Allow | Deny:
    answer: Awaitable[Allow | Deny] | Allow | Deny
    if inspect.iscoroutinefunction(handler):
        answer = handler(request)
    else:  # it may be blocked on a person, and a cancel does not wait for that
        with without_clock_jumps():
            [answer] = await in_thread(lambda: [handler(request)], abandon_on_cancel=True)
    return await answer if inspect.isawaitable(answer) else answer


async def _try_tool(tool: Tool, call: Callable[[], Any]) -> UncutOutput:
    try:
        return await _run_tool(tool, call)
    except Exception as error:
        logger.info("the tool %s raised %s", tool.name, type(error).__name__)
        return output_of(Err(f"{type(error).__name__}: {error}"))


async def _run_tool(tool: Tool, call: Callable[[], Any]) -> UncutOutput:
    # In a list, because Trio refuses a thread that returns a coroutine, as a decorator's may.
    [value] = [call()] if tool.is_async else await in_thread(lambda: [call()], at_once=True)
    if inspect.isawaitable(value):
        value = await value
    output = output_of(value)
    for image in output.images:
        await in_thread(image.check, abandon_on_cancel=True)
    return output
