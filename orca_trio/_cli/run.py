"""`orca-trio run`: its arguments, checked before anything starts, and the run itself."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from contextlib import nullcontext
from typing import Any

import attrs
import trio

from .._backends import BACKENDS, PROGRAMS, select_backend
from .._conversation.backend import Backend
from .._conversation.conversation import Conversation
from .._conversation.options import Options, Timeouts, TurnOptions, parse_options, parse_text
from .._conversation.signal import AbortSignal
from .._display import ProgressBlock
from .._display.board import Board, describe_outcome
from .._display.streams import is_terminal
from .._display.text import WARNING, joined, one_line, spending
from .._tasks import open_plain_nursery
from .._values.events import Notice
from .._values.json_lines import event_lines, outcome_line
from .._values.outcomes import Failed, Outcome, Success
from .._values.sandbox import Sandbox
from .output import OutputFailed, emit, tell, wait_until_unread

_EVENTS_PER_WRITE = 2000
_READER_GRACE_SECONDS = 1.0
# The library's messages name its options, which are no help at a command line.
_FLAGS = {
    "Sandbox(write=": "Sandbox(write=) is --write PATH",
    "sandbox=False": "sandbox=False is --no-sandbox",
    "trust_project=True": "trust_project=True is --trust-project",
}


@attrs.frozen
class RunArguments:
    """The arguments of `orca-trio run`, checked: one prompt for one backend."""

    backend: Backend | None
    """None if none was named and none is installed."""
    chosen_because: str | None
    prompt: str
    options: TurnOptions
    timeout: float
    json: bool

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> RunArguments:
        """Raises ValueError, with a message for the user."""
        if arguments.cwd is not None and not os.path.isdir(arguments.cwd):
            raise ValueError(f"--cwd: {arguments.cwd!r} is not a directory")
        options = TurnOptions(
            access=arguments.access,
            sandbox=_sandbox(arguments),
            trust_project=arguments.trust_project,
            cwd=arguments.cwd,
            model=arguments.model,
            resume=arguments.resume,
            timeouts=Timeouts(total=arguments.timeout),
        )
        parse_options(options, TurnOptions)
        backend, because = _choose_backend(arguments.backend)
        prompt = parse_text(
            "PROMPT", _read_stdin() if arguments.prompt == "-" else arguments.prompt
        )
        return cls(backend, because, prompt, options, arguments.timeout, arguments.json)


def _sandbox(arguments: argparse.Namespace) -> Sandbox | bool | None:
    if not arguments.write:
        return False if arguments.no_sandbox else None
    if arguments.access == "read-only":
        raise ValueError("--write contradicts --access read-only; leave one out")
    if arguments.no_sandbox or arguments.access == "full":
        lifted_by = "--no-sandbox" if arguments.no_sandbox else "--access full"
        raise ValueError(f"--write widens the sandbox, but {lifted_by} lifts it; leave one out")
    return Sandbox(write=[_path_to_write(typed) for typed in arguments.write])


def _path_to_write(typed: str) -> str:
    # A shell leaves the tilde of `--write=~/notes` alone.
    if not os.path.exists(path := os.path.expanduser(typed)):
        raise ValueError(f"--write: {typed!r} does not exist; create it first")
    return os.path.realpath(path)  # from here, whereas a `Sandbox` would start at `--cwd`


def _choose_backend(named: str | None) -> tuple[Backend | None, str | None]:
    if named is not None:
        options = Options(model=os.environ.get("ORCA_BACKEND_MODEL", "").strip() or None)
        return BACKENDS[named](**options), None
    if os.environ.get("ORCA_BACKEND", "").strip():
        return select_backend(), "named by ORCA_BACKEND"
    for name, program in PROGRAMS.items():
        if shutil.which(program.executable):
            return select_backend(name), "the first one installed; --backend picks another"
    return None, None


def _read_stdin() -> str:
    try:
        with open(0, encoding="utf-8-sig", closefd=False) as stdin:
            text = stdin.read()
    except UnicodeDecodeError as error:
        raise ValueError(f"stdin is not UTF-8 (at byte {error.start}); save it as UTF-8") from None
    except OSError as error:
        raise ValueError(f"cannot read stdin: {error.strerror}") from None
    if "\0" in text:
        raise ValueError("stdin holds a NUL character, so it is not text; save it as UTF-8")
    return text


async def run(given: RunArguments, stop: AbortSignal) -> int:
    """0 only if the run succeeded and stdout took all of its output."""
    if given.backend is None:
        await tell("orca-trio: no agent CLI is installed; `orca-trio doctor` shows how to get one")
        return 1
    if given.chosen_because is not None:
        await tell(f"using {given.backend.tag} ({given.chosen_because})")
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
        await _sum_up(outcome, seconds)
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
        async with nullcontext() if quiet else display:
            conversation = self._backend.start_soon(nursery, given.prompt, **options)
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
                await _print_answer(await conversation.await_result())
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
