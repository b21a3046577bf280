"""Saves what agents sent in real runs, and acts it out again with no CLI.

They hold the vendor's prompt, and the user's AGENTS.md and skills, so a recording leaves them out.
"""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import msgspec
import trio

from ..._conversation.records import Record, RunEnded, RunEvents, RunMessages, RunStarted, observing
from ..._conversation.turn import Turn
from ..._files import file_error, make_folders
from ..._values.ambient import StrPath
from ..._values.errors import FileSystemError, StructuredOutputValidationFailed
from ..._values.events import Notice
from ..._values.outcomes import Failed, Outcome, Success
from .replayer import replay
from .scrubbing import Scrubber, secrets_in
from .transcript import RecordedRun, RecordedTurn, describe_error, save

__all__ = ["record", "replay"]


@asynccontextmanager
async def record(path: StrPath) -> AsyncIterator[None]:
    """Save the runs that start in this block to one file, for `replay`.

    The file is replaced when the block ends, unless it ends with an exception. Keys from the
    environment, and the working, home and temporary directories, are left out of it.
    Raises `FileSystemError`.
    """
    file = await trio.to_thread.run_sync(_prepare, Path(path))  # before any tokens are spent
    with observing(recorder := _Recorder()):
        try:
            yield
        finally:
            takes = recorder.stop()
    if recorder.problem is not None:
        raise FileSystemError(str(file), f"a wire message is not JSON data: {recorder.problem}")
    await trio.to_thread.run_sync(_save, file, takes)


class _Take:
    """One run, as it is heard."""

    def __init__(self, started: RunStarted) -> None:
        self.conversation = started.conversation
        self.options = started.options
        turns = [RecordedTurn(prompt=started.prompt)]
        self.run = RecordedRun(backend=started.conversation.backend, turns=turns)
        self._began = trio.current_time()
        self._turn: Turn[Any] | None = None

    def hear(self, turn: Turn[Any], messages: list[msgspec.Raw]) -> None:
        turns = self.run.turns
        if turn.is_repair and len(turns) == 1:
            turns.append(RecordedTurn(prompt=turn.prompt))
        elif self._turn not in (None, turn):  # a dead process was replaced, and the turn repeated
            turns[-1] = RecordedTurn(prompt=turns[-1].prompt)
        self._turn, latest = turn, turns[-1]
        latest.resume, latest.fork = turn.options.resume, turn.options.fork
        (latest.after_cancel if turn.signal.aborted else latest.messages).extend(messages)

    def notice(self, message: str) -> None:
        latest = self.run.turns[-1]
        latest.notices.append((len(latest.messages) + len(latest.after_cancel), message))

    def finish(self, outcome: Outcome[Any] | None) -> None:
        match outcome:
            case Success(result):
                self.run.denials = list(result.denials)
            case Failed(StructuredOutputValidationFailed()):
                pass  # a replay checks the answer again, against its own schema
            case Failed(error):
                self.run.error = describe_error(error)
            case _:
                self.run.cancelled_after = round(trio.current_time() - self._began, 1)


class _Recorder:
    def __init__(self) -> None:
        self.problem: Exception | None = None
        self._takes: list[_Take] = []
        self._live: dict[str | None, _Take] = {}
        self._stopped = False

    def __call__(self, record: Record) -> None:
        take = self._live.get(record.run_id)
        match record.what:
            # A run that the runtime has refused already will be refused in a replay too.
            case RunStarted(run) as started if not (self._stopped or run._state.stopping.aborted):
                self._live[record.run_id] = take = _Take(started)
                self._takes.append(take)
            case RunMessages(turn, messages) if take is not None:
                try:  # encoded at once, because a tool's input is handed on and may be changed
                    take.hear(turn, _encoded(turn.backend, messages))
                except (TypeError, ValueError, RecursionError) as error:
                    self.problem = error
            case RunEvents(_, events) if take is not None:
                for notice in (event for event in events if isinstance(event, Notice)):
                    take.notice(notice.message)
            case RunEnded() if take is not None:
                self._live.pop(record.run_id).finish(take.conversation.outcome)

    def stop(self) -> list[_Take]:
        """Record no more. A run that outlives the block is saved as if it were cancelled now."""
        self._stopped = True
        while self._live:
            self._live.popitem()[1].finish(None)
        return self._takes


def _encoded(tag: str, wire: Sequence[Any]) -> list[msgspec.Raw]:
    kept = (each for each in map(msgspec.to_builtins, wire) if not echoes_instructions(tag, each))
    return [msgspec.Raw(msgspec.json.encode(message)) for message in kept]


def _prepare(path: Path) -> Path:
    try:
        make_folders(path.parent)
    except OSError as error:
        raise file_error(path, error) from error
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise FileSystemError(str(path), "a recording cannot be written here")
    return path.absolute()


def _save(path: Path, takes: Sequence[_Take]) -> None:
    secrets = secrets_in([os.environ, *(take.options.environ for take in takes)])
    save(path, [_scrubbed(take, secrets) for take in takes])


def _scrubbed(take: _Take, secrets: Mapping[str, str]) -> Any:
    scrubber = Scrubber(take.options, secrets)
    run = msgspec.json.decode(msgspec.json.encode(take.run))
    for turn in run["turns"]:
        scrubber.scrub_pieces([*turn.get("messages", ()), *turn.get("after_cancel", ())])
    return scrubber.scrub(run)


def echoes_instructions(tag: str, message: object) -> bool:
    """Whether this message of a built-in backend, as JSON data, is one of them."""
    match tag, message:
        case "codex", {"method": "rawResponseItem/completed", "params": {"item": {"role": role}}}:
            return bool(role != "assistant")  # AGENTS.md is sent in the user's name
        case "pi", {"message": {"role": "system"}}:
            return True
        case "acp", {"params": {"update": {"sessionUpdate": "available_commands_update"}}}:
            return True
    return False
