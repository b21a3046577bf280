"""Saves the agents' turns inside a stage or a cycle, so that a kill costs none of them.

A turn is known by what it asks, and by how many like it came before. It is saved once its agent has
a session, after each tool call, and with its answer. When work that was cut short is done again, a
turn that had its answer gets it without an agent, and one that had none is resumed.

That is only for work that was cut short: by a kill, a cancel, or a failure that will pass. Work
that ended in any other way forgets its turns, so that trying again never means the same bad answer
again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import attrs
import msgspec
import trio

from .._conversation.backend import Backend, Front, fronted_by
from .._conversation.records import Record, RunEnded, RunEvents
from .._conversation.recovery import CARRY_ON, resumed, started_again
from .._conversation.turn import Turn
from .._logs import logger
from .._tasks import open_plain_nursery
from .._values.errors import AnyError, BackendFailed, Err, Ok, Result, failed_as
from .._values.events import Event, Notice, Started, TextDelta, ToolCall, ToolResult
from .._values.outcomes import Cancelled, Failed, Reply
from .inputs import Inputs, digest
from .meter import save_meters
from .results import Halt, as_result, or_halt
from .work import Basis, Work


class _SavedTurn(msgspec.Struct, frozen=True, omit_defaults=True):
    basis: Basis
    backend: str
    session_id: str | None
    has_worked: bool
    reply: Reply | None = None


class Journal:
    """The turns of one go at a stage, a cycle or a measure."""

    def __init__(self, work: Work, key: str) -> None:
        self.is_cut_short = False
        """Whether the turns are to be kept. Its owner sets this too, from how the work ended."""
        self.work = work
        self.is_open = True
        self.turns: list[_JournalledTurn] = []
        self._key = f"{key}@{work.token}"
        self._seen: Counter[str] = Counter()

    def key_for(self, request: str) -> str:
        """The key of the next turn that asks this."""
        self._seen[request] += 1
        return f"{self._key}/{request}#{self._seen[request]}"

    async def close(self) -> None:
        """Keep the turns or forget them. If the store fails, its next user will say so."""
        self.is_open = False
        for turn in self.turns:
            if self.is_cut_short and not (turn.is_answered or turn.is_void):
                await turn.save()
            turn.end()
        if spent := [turn.key for turn in self.turns if turn.is_void or not self.is_cut_short]:
            await self.work.store._save_notes(dict.fromkeys(spent))


@asynccontextmanager
async def keeping_turns(work: Work, key: str) -> AsyncIterator[Journal]:
    """Save the turns of the runs that start in the block. Save its own result inside it too."""
    journal = Journal(work, key)
    try:
        with fronted_by(lambda backend: _Journalling(backend, journal)):
            yield journal
    except BaseException as error:
        cancelled = isinstance(error, Halt) and isinstance(error.failure, Cancelled)
        journal.is_cut_short |= cancelled or not isinstance(error, Exception)
        raise
    finally:
        with trio.CancelScope(shield=True):
            await journal.close()


class _JournalledTurn:
    """One turn's note, and what is to go in it."""

    def __init__(self, journal: Journal, turn: Turn[Any]) -> None:
        outer, options = journal.work, turn.options
        asked: list[object] = [
            turn.backend,
            turn.prompt,
            turn.is_repair,
            options.system_prompt,
            options.model,
        ]
        asked += [options.access, options.resume, options.fork, options.images]
        request = Inputs.of([], [*asked, options.schema and options.schema.json_schema])
        self.work = Work(outer.store, outer.tracking, outer, request, options.cwd)
        self.key = journal.key_for(digest(self.work.inputs))
        self.backend, self.run_id = turn.backend, turn.run_id
        self.session_id: str | None = None
        self.has_worked = False
        self.is_answered = False
        self.is_void = False
        """Whether it failed, and left nothing to carry on from."""
        self._turn = turn
        self._edits: dict[str, ToolCall] = {}
        self._changed = trio.Event()

    async def load(self) -> _SavedTurn | None:
        """What an earlier run saved, if that can be used."""
        saved: _SavedTurn | None = or_halt(
            await self.work.store.load_note(self.key, _SavedTurn | None)
        )
        if saved is not None and (reason := await self.work.objection(saved.basis)):
            self._turn.emit(Notice(f"starting this run again, since {reason}"))
            self.work.repeat(saved.basis)
            return None
        if saved is not None:
            self.work.reuse(saved.basis)
            self.session_id, self.has_worked = saved.session_id, saved.has_worked
        return saved

    def note(self, event: Event) -> None:
        """Take one of the run's events."""
        if isinstance(event, ToolCall) and event.kind == "edit":
            self._edits[event.id] = event
            self.work.note_edit(event.paths, done=False)
        elif isinstance(event, ToolResult) and event.id in self._edits:
            edit = self._edits.pop(event.id)
            self.work.note_edit(() if event.is_error else edit.paths, done=True)
        if isinstance(event, ToolResult) or (isinstance(event, ToolCall) and not self.has_worked):
            self.has_worked = True
            self._changed.set()
        if (latest := self._turn.so_far.session_id) not in (None, self.session_id):
            self.session_id = latest
            self._changed.set()

    async def keep_saving(self) -> None:
        """Save each change. Those that arrive during one write share the next."""
        while True:
            await self._changed.wait()
            self._changed = trio.Event()
            await self.save()

    async def save(self, reply: Reply | None = None) -> None:
        """Save it as it stands. A failure costs only the chance to carry on, so it is logged."""
        if reply is not None or self.session_id is not None or self.has_worked:
            saved = await as_result(self._save(reply))
            if isinstance(saved, Err):
                logger.warning("could not save a run's progress: %s", saved.err_value)

    def end(self) -> None:
        """Stop watching its tree."""
        self.work.end(self.run_id)

    async def _save(self, reply: Reply | None) -> None:
        if reply is not None:
            await save_meters()
        # Until a tool has run there is nothing to look for, and the session should not wait for
        # git.
        basis = await self.work.basis() if self.has_worked or reply else self.work.bare_basis()
        note = _SavedTurn(basis, self.backend, self.session_id, self.has_worked, reply)
        or_halt(await self.work.store._save_notes({self.key: note}))


class _Journalling(Front):
    """Stands in front of the backend for one run."""

    def __init__(self, inner: Backend, journal: Journal) -> None:
        super().__init__(inner)
        self._journal = journal
        self._entry: _JournalledTurn | None = None
        self._tool_calls = 0

    def observe(self, record: Record) -> None:
        match record.what:
            case RunEvents(conversation, events) if self._entry is not None:
                self._entry.backend = conversation.backend
                for event in events:
                    if type(event) is not TextDelta:
                        self._tool_calls += isinstance(event, ToolCall)
                        self._entry.note(event)
            case RunEnded(conversation) if isinstance(conversation.outcome, Failed):
                will_pass = self._will_pass(conversation.outcome.error)
                self._journal.is_cut_short |= will_pass
                if self._entry is not None:
                    self._entry.is_void = not (will_pass and self._entry.has_worked)

    def _will_pass(self, error: AnyError) -> bool:
        if not isinstance(error, BackendFailed):
            return False
        # A cap can be raised, but a full context would be as full on every resume.
        is_cap = error.kind == "limit" and self._tool_calls > 0
        return is_cap or error.retryable or error.kind in ("auth", "launch")

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        if not self._journal.is_open:  # the run has outlived its stage
            return await super().drive(turn)
        entry = _JournalledTurn(self._journal, turn)
        self._journal.turns.append(entry)
        loaded = await as_result(self._prepare(entry))
        if isinstance(loaded, Err):
            return loaded
        if (saved := loaded.ok_value) is not None and saved.reply is not None:
            return await _replay(turn, saved.backend, saved.reply)
        self._entry = entry
        async with open_plain_nursery() as nursery:
            nursery.start_soon(entry.keep_saving, name="orca_trio run saver")
            reply = await (super().drive(turn) if saved is None else self._carry_on(turn, saved))
            nursery.cancel_scope.cancel()
        if isinstance(reply, Ok) and self._journal.is_open:
            entry.is_answered = True
            with trio.CancelScope(shield=True):
                await entry.save(reply.ok_value)
            entry.end()
        return reply

    async def _prepare(self, entry: _JournalledTurn) -> _SavedTurn | None:
        saved = await entry.load()
        entry.is_answered = saved is not None and saved.reply is not None
        if not entry.is_answered:
            entry.work.is_repeat |= self._journal.work.is_repeat
            await entry.work.begin()
        return saved

    async def _carry_on(self, turn: Turn[Any], saved: _SavedTurn) -> Result[Reply, AnyError]:
        if saved.session_id is not None and "resume" in self.supports:
            turn.emit(Notice("resuming the session of a run that was cut short"))
            asked = turn if saved.has_worked else turn.replace(f"{turn.prompt}\n\n{CARRY_ON}")
            reply = await super().drive(resumed(asked, saved.session_id, saved.has_worked))
            if not _could_not_resume(turn, reply):
                return reply
        turn.emit(Notice("a run that was cut short cannot be resumed, and so starts again"))
        return await super().drive(started_again(turn, saved.has_worked))


def _could_not_resume(turn: Turn[Any], reply: Result[Reply, AnyError]) -> bool:
    """A kill may leave a session that is missing, or that the CLI cannot read."""
    error, never_started = reply.err(), turn.so_far.session_id is None
    is_outage = any(failed_as(reply, kind) for kind in ("auth", "rate_limited", "timeout"))
    return failed_as(reply, "session_not_found") or bool(error and never_started and not is_outage)


async def _replay(turn: Turn[Any], backend: str, reply: Reply) -> Result[Reply, AnyError]:
    await turn._take_back(backend, reply.session_id)
    turn.emit(Notice("this run had finished before its job was cut short; using its answer"))
    if reply.session_id is not None:
        turn.emit(Started(reply.session_id))
    turn.emit(TextDelta(reply.output))
    return Ok(attrs.evolve(reply, usage=None))
