"""Saves what agents sent in real runs, so that `replay` can act it out again with no CLI."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import msgspec
import trio

from ..._conversation.records import Record, RunEnded, RunEvents, RunMessages, RunStarted, observing
from ..._conversation.turn import Turn
from ..._files import file_error, make_folders
from ..._tasks import in_thread
from ..._values.ambient import StrPath
from ..._values.errors import FileSystemError, StructuredOutputValidationFailed
from ..._values.events import Event, Notice, UserMessage
from ..._values.outcomes import Failed, Outcome, Success
from ..._values.redaction import Secrets
from .replayer import replay
from .scrubbing import Scrubber
from .steering import marks_a_place
from .transcript import RecordedRun, RecordedTurn, describe_error, save

__all__ = ["record", "replay"]


@asynccontextmanager
async def record(path: StrPath) -> AsyncIterator[None]:
    """Save the runs that start in an `async with` block to one file, for `replay`.

    The file holds each prompt as the agent got it, after any `Wrapper`, and what the agent sent
    back. Secret variables, whatever else looks like a credential, and the working, home, temporary
    and sandbox directories are left out. So are the options. Prompts, sent messages, answers and
    tool output are kept, so read a recording before you commit it.

    Args:
        path: A JSON file. It is replaced when the block ends, unless the block raises.

    Raises:
        FileSystemError: If the file cannot be written, which is checked before the block too.

    Example:
        async with record("recordings/fix.json"):
            await claude().run("Fix the parser.")
    """
    file = await in_thread(_prepare, Path(path))  # before any tokens are spent
    with observing(recorder := _BlockRecorder()):
        try:
            yield
        finally:
            recorders = recorder.stop()
    if recorder.problem is not None:
        raise FileSystemError(str(file), f"a wire message is not JSON data: {recorder.problem}")
    await in_thread(_save, file, recorders)


class _RunRecorder:
    """Builds the recording of one run from its records."""

    def __init__(self, started: RunStarted) -> None:
        self.conversation = started.conversation
        self.options = started.options
        self.environs = [started.options.secrets]
        # The first message corrects these and the options, which a wrapper may have changed.
        turns = [RecordedTurn(prompt=started.prompt)]
        self.run = RecordedRun(backend=started.conversation.backend, turns=turns)
        self._began = trio.current_time()
        self._turn: Turn[Any] | None = None
        self._agent_has_spoken = False
        self._place = 0

    def add_messages(self, turn: Turn[Any], messages: list[msgspec.Raw]) -> None:
        if turn is not self._turn:
            self._begin(turn)
        latest = self.run.turns[-1]
        (latest.after_cancel if turn.signal.aborted else latest.messages).extend(messages)

    def add_events(self, events: Sequence[Event]) -> None:
        latest = self.run.turns[-1]
        position = len(latest.messages) + len(latest.after_cancel)
        for event in events:
            if isinstance(event, Notice):
                latest.notices.append((position, event.message))
            else:
                self._agent_has_spoken = True
            if isinstance(event, UserMessage):
                latest.taken.append((self._place, event.text))
            self._place += marks_a_place(event)

    def _begin(self, turn: Turn[Any]) -> None:
        turns, options = self.run.turns, turn.options
        prompt = turn._bare_prompt or turn.prompt
        new = RecordedTurn(prompt=prompt, resume=options.resume, fork=options.fork)
        new.is_follow_up = turn.is_follow_up and (self._turn or turn)._number < turn._number
        # A turn that is repeated before it has had any event had a stale transport.
        repeated = not self._agent_has_spoken and prompt == turns[-1].prompt
        if self._turn is None or repeated:
            new.is_follow_up |= turns[-1].is_follow_up
            new.notices = [(0, text) for _, text in turns.pop().notices]
        if not turns:
            self.run.backend, self.options = turn.backend, options
        new.backend = None if turn.backend == self.run.backend else turn.backend
        turns.append(new)
        self.environs.append(options.secrets)
        self._turn, self._agent_has_spoken, self._place = turn, False, 0

    def finish(self, outcome: Outcome[Any] | None) -> None:
        self.run.sent = self.conversation._inbox.texts
        match outcome:
            case Success(result):
                self.run.denials = list(result.denials)
            case Failed(StructuredOutputValidationFailed()):
                pass  # a replay checks the answer again, against its own schema
            case Failed(error):
                self.run.error = describe_error(error)
            case _:
                self.run.cancelled_after = round(trio.current_time() - self._began, 1)


class _BlockRecorder:
    """The observer of a `record` block."""

    def __init__(self) -> None:
        self.problem: Exception | None = None
        self._recorders: list[_RunRecorder] = []
        self._live: dict[str | None, _RunRecorder] = {}
        self._stopped = False

    def __call__(self, record: Record) -> None:
        recorder = self._live.get(record.run_id)
        match record.what:
            # A run that the runtime has refused already will be refused in a replay too.
            case RunStarted(run) as started if not (self._stopped or run._state.stopping.aborted):
                self._live[record.run_id] = recorder = _RunRecorder(started)
                self._recorders.append(recorder)
            case RunMessages(turn, messages) if recorder is not None:
                try:  # encoded at once, because a tool's input is handed on and may be changed
                    recorder.add_messages(turn, _encoded(turn.backend, messages))
                except (TypeError, ValueError, RecursionError) as error:
                    self.problem = error
            # A wrapper's own notices are not saved, as it gives them again in a replay.
            case RunEvents(_, events, from_wrapper=False) if recorder is not None:
                recorder.add_events(events)
            case RunEnded() if recorder is not None:
                self._live.pop(record.run_id).finish(recorder.conversation.outcome)

    def stop(self) -> list[_RunRecorder]:
        """Record no more. A run that outlives the block is saved as if it were cancelled now."""
        self._stopped = True
        while self._live:
            self._live.popitem()[1].finish(None)
        return self._recorders


def _encoded(tag: str, wire: Sequence[Any]) -> list[msgspec.Raw]:
    kept = (each for each in map(msgspec.to_builtins, wire) if not _echoes_instructions(tag, each))
    return [msgspec.Raw(msgspec.json.encode(message)) for message in kept]


def _prepare(path: Path) -> Path:
    try:
        make_folders(path.parent)
    except OSError as error:
        raise file_error(path, error) from error
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise FileSystemError(str(path), "a recording cannot be written here")
    return path.absolute()


def _save(path: Path, recorders: Sequence[_RunRecorder]) -> None:
    secrets = Secrets(os.environ, *(each for recorder in recorders for each in recorder.environs))
    save(path, [_scrubbed(recorder, secrets) for recorder in recorders])


def _scrubbed(recorder: _RunRecorder, secrets: Secrets) -> Any:
    scrubber = Scrubber(recorder.options, secrets)
    run = msgspec.json.decode(msgspec.json.encode(recorder.run))
    for turn in run["turns"]:
        scrubber.scrub_pieces([*turn.get("messages", ()), *turn.get("after_cancel", ())])
    return scrubber.scrub(run)


def _echoes_instructions(tag: str, message: object) -> bool:
    """Whether a built-in backend's message, as JSON data, repeats the agent's instructions.

    Those are the vendor's prompt, and the user's AGENTS.md and skills. A recording leaves them out.
    """
    match tag, message:
        case "codex", {"method": "rawResponseItem/completed", "params": {"item": {"role": role}}}:
            return bool(role != "assistant")  # AGENTS.md is sent in the user's name
        case "pi", {"message": {"role": "system"}}:
            return True
        case "acp", {"params": {"update": {"sessionUpdate": "available_commands_update"}}}:
            return True
    return False
