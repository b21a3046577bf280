"""`orca-trio run`."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from typing import Any

import trio

from .._conversation.backend import Backend
from .._conversation.conversation import Conversation
from .._conversation.signal import AbortSignal
from .._display.block import ProgressBlock
from .._display.board import Board, describe_outcome
from .._display.streams import is_terminal
from .._display.styles import WARNING
from .._display.text import joined, one_line, spending
from .._values.nurseries import open_plain_nursery
from .._values.outcomes import Outcome, Success
from .job import Job
from .json_lines import event_lines, outcome_line
from .output import OutputFailed, emit, tell, wait_until_unread

_EVENTS_PER_WRITE = 2000
_READER_GRACE_SECONDS = 1.0


async def run(job: Job, stop: AbortSignal) -> int:
    """0 only if the run succeeded and stdout took all of its output."""
    if job.backend is None:
        await tell("orca-trio: no agent CLI is installed; `orca-trio doctor` shows how to get one")
        return 1
    if job.chosen_because is not None:
        await tell(f"using {job.backend.tag} ({job.chosen_because})")
    return await _Run(job, job.backend, stop).finish()


class _Run:
    """The agent and the printing go on side by side, so that neither can hold up the other."""

    def __init__(self, job: Job, backend: Backend, stop: AbortSignal) -> None:
        self._job = job
        self._backend = backend
        self._stop = stop
        self._began = trio.current_time()
        self._display_closed = trio.Event()
        self._printed = trio.Event()
        self._failure: OutputFailed | None = None

    async def finish(self) -> int:
        async with open_plain_nursery() as nursery:
            outcome = await self._converse(nursery)
            seconds = trio.current_time() - self._began
            self._display_closed.set()
            await self._wait_for_reader()
            nursery.cancel_scope.cancel()
        await _sum_up(outcome, seconds)
        if self._failure is not None:
            raise self._failure
        return 0 if isinstance(outcome, Success) else 1

    async def _converse(self, nursery: trio.Nursery) -> Outcome[Any]:
        job = self._job
        options = job.options.copy()
        options["signal"] = self._stop
        # JSON lines would run over a live view, through `| jq` too. Shown raw, they are progress.
        display = ProgressBlock(Board(endings=False, live=not job.json))
        quiet = job.json and is_terminal(sys.stdout)
        async with nullcontext() if quiet else display:
            conversation = self._backend.start_soon(nursery, job.prompt, **options)
            nursery.start_soon(self._print, conversation)
            nursery.start_soon(_cancel_when_unread, conversation)
            return await conversation.await_result()

    async def _print(self, conversation: Conversation[Any]) -> None:
        try:
            if self._job.json:
                await _print_json(conversation)
            else:
                await self._display_closed.wait()
                await _print_answer(await conversation.await_result())
        except OutputFailed as failure:
            self._failure = failure
            conversation.cancel_nowait("its output cannot be written")
        self._printed.set()

    async def _wait_for_reader(self) -> None:
        # A pager may take its time, but not beyond the timeout or a signal.
        with trio.move_on_at(self._began + self._job.timeout), self._stop.scope():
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
    await emit(outcome_line(conversation.backend, await conversation.await_result()))


async def _print_answer(outcome: Outcome[Any]) -> None:
    if isinstance(outcome, Success) and (answer := outcome.result.output):
        ending = "" if answer.endswith("\n") else "\n"
        await emit((answer + ending).encode(errors="replace"))


async def _sum_up(outcome: Outcome[Any], seconds: float) -> None:
    denials = outcome.result.denials if isinstance(outcome, Success) else ()
    if lines := [f"denied {one_line(each.tool)}: {one_line(each.reason)}" for each in denials]:
        await tell("\n  ".join(lines), mark=WARNING)
    mark, verdict = describe_outcome(outcome)
    session = "" if outcome.session_id is None else f"session {one_line(outcome.session_id)}"
    figures = joined([spending(seconds, outcome.usage), session])
    gap = " · " if isinstance(outcome, Success) else "\n  "
    await tell(f"{verdict}{gap}{figures}", mark=mark)
