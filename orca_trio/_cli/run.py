"""`orca-trio run`: the run itself, and what is printed of it."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from typing import Any

import trio

from .._conversation.backend import Backend
from .._conversation.conversation import Conversation
from .._conversation.signal import AbortSignal
from .._display import ProgressBlock
from .._display.board import Board, describe_outcome
from .._display.streams import is_terminal
from .._display.text import WARNING, joined, one_line, spending
from .._flows import flow
from .._tasks import open_plain_nursery
from .._values.events import Notice
from .._values.json_lines import event_lines, outcome_line, value_line
from .._values.outcomes import Failed, Outcome, Success
from .output import OutputFailed, emit, tell, wait_until_unread
from .run_arguments import RunArguments
from .stdin import warn_of_late_input

_EVENTS_PER_WRITE = 2000
_READER_GRACE_SECONDS = 1.0
# The library's messages name its options, which are no help at a command line.
_FLAGS = {
    "Sandbox(write=": "Sandbox(write=) is --write PATH",
    "sandbox=False": "sandbox=False is --no-sandbox",
    "trust_project=True": "trust_project=True is --trust-project",
    "Limits.requests": "Limits.requests is --max-requests N",
    "cost_budget": "there is no token_budget, and cost_budget is --cost-budget DOLLARS",
}


async def run(given: RunArguments, stop: AbortSignal) -> int:
    """0 only if the run succeeded and stdout took all of its output."""
    if given.backend is None:
        await tell("orca-trio: no agent CLI is installed; `orca-trio doctor` shows how to get one")
        return 1
    if given.choice is not None:
        await tell(given.choice)
    return await _PrintedRun(given, given.backend, stop).finish()


class _PrintedRun:
    """The agent and the printing go on side by side, so that neither can hold up the other."""

    def __init__(self, given: RunArguments, backend: Backend, stop: AbortSignal) -> None:
        self._given = given
        self._backend = backend
        self._stop = stop
        self._began = trio.current_time()
        self._display_closed = trio.Event()
        self._printed = trio.Event()
        self._failure: OutputFailed | None = None

    async def finish(self) -> int:
        async with open_plain_nursery() as nursery:
            conversation = await self._converse(nursery)
            seconds = trio.current_time() - self._began
            self._display_closed.set()
            await self._wait_for_reader()
            nursery.cancel_scope.cancel()
        outcome = await conversation.await_result()
        await warn_of_late_input()
        await _sum_up(outcome, seconds, conversation.backend if self._given.is_chain else None)
        await _name_flags(conversation, outcome)
        if self._failure is not None:
            raise self._failure
        return 0 if isinstance(outcome, Success) else 1

    async def _converse(self, nursery: trio.Nursery) -> Conversation[Any]:
        given = self._given
        options = given.options.copy()
        options["signal"] = self._stop
        # JSON lines would run over a live view, through `| jq` too. Shown raw, they are progress.
        display = ProgressBlock(Board(endings=False, live=not given.json))
        quiet = given.json and is_terminal(sys.stdout)
        budget = nullcontext() if given.cost_budget is None else flow(cost_budget=given.cost_budget)
        async with budget, nullcontext() if quiet else display:
            conversation = self._backend.start_soon(
                nursery, given.prompt, schema=given.schema, **options
            )
            nursery.start_soon(self._print, conversation)
            nursery.start_soon(_cancel_when_unread, conversation)
            await conversation.await_result()
            return conversation

    async def _print(self, conversation: Conversation[Any]) -> None:
        try:
            if self._given.json:
                await _print_json(conversation)
            else:
                await self._display_closed.wait()
                outcome = await conversation.await_result()
                await _print_answer(outcome, typed=self._given.schema is not None)
        except OutputFailed as failure:
            self._failure = failure
            conversation.cancel_nowait("its output cannot be written")
        self._printed.set()

    async def _wait_for_reader(self) -> None:
        # A pager may take its time, but not beyond the timeout or a signal.
        with trio.move_on_at(self._began + self._given.timeout), self._stop.scope():
            await self._printed.wait()
        with trio.move_on_after(_READER_GRACE_SECONDS):
            await self._printed.wait()
        if not self._printed.is_set():
            self._failure = OutputFailed("stdout was not read in time; the output is incomplete")


async def _cancel_when_unread(conversation: Conversation[Any]) -> None:
    await wait_until_unread()
    conversation.cancel_nowait("stdout was closed")


async def _print_json(conversation: Conversation[Any]) -> None:
    async for batch in conversation.event_batches():
        for start in range(0, len(batch), _EVENTS_PER_WRITE):
            await emit(event_lines(batch[start : start + _EVENTS_PER_WRITE]))
    await emit(outcome_line(await conversation.await_result(), conversation.backend))


async def _print_answer(outcome: Outcome[Any], *, typed: bool) -> None:
    if not isinstance(outcome, Success):
        return
    if typed:
        await emit(value_line(outcome.result.structured))
    elif answer := outcome.result.output:
        ending = "" if answer.endswith("\n") else "\n"
        await emit((answer + ending).encode(errors="replace"))


async def _sum_up(outcome: Outcome[Any], seconds: float, backend: str | None) -> None:
    denials = outcome.result.denials if isinstance(outcome, Success) else ()
    if lines := [f"denied {one_line(each.tool)}: {one_line(each.reason)}" for each in denials]:
        await tell("\n  ".join(lines), mark=WARNING)
    mark, verdict = describe_outcome(outcome)
    session = "" if outcome.session_id is None else f"session {one_line(outcome.session_id)}"
    figures = joined([spending(seconds, outcome.usage), backend or "", session])
    gap = " · " if isinstance(outcome, Success) else "\n  "
    await tell(f"{verdict}{gap}{figures}", mark=mark)


async def _name_flags(conversation: Conversation[Any], outcome: Outcome[Any]) -> None:
    """Tell which flag stands for each option that a notice, a denial or the error has advised."""
    messages = [str(outcome.error)] if isinstance(outcome, Failed) else []
    if isinstance(outcome, Success):
        messages += (denial.reason for denial in outcome.result.denials)
    async for batch in conversation.event_batches():
        messages += (event.message for event in batch if isinstance(event, Notice))
    said = "\n".join(messages)
    if flags := [flag for option, flag in _FLAGS.items() if option in said]:
        await tell(f"  on the command line, {'; '.join(flags)}")
