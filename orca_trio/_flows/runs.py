"""Saves the agents' turns inside a stage or a cycle, so that a kill costs none of them.

A turn is known by what it asks, and by how many like it came before. It is saved once its agent has
a session, after each tool call, and with its answer. When work that was cut short is done again, a
turn that had its answer gets it without an agent, and one that had none is resumed.

A turn that was never asked before makes the saved turns after it stale, since they dealt with
another state of things.

All that is only for work that was cut short: by a kill, a cancel, or a *hold-up*, which is a stop
that will pass, such as a usage limit or a guard. A hold-up in unfinished work holds up the work
around it too, however that reports it. Work that ended in any other way forgets its turns, so that
trying again never means the same bad answer again.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import attrs
import msgspec
import trio

from .._conversation.backend import Backend, Front, fronted_by
from .._conversation.records import Record, RunEnded, RunEvents
from .._conversation.recovery import CARRY_ON, resumed, started_again
from .._conversation.signal import AbortSignal
from .._conversation.turn import Turn
from .._logs import logger
from .._tasks import open_plain_nursery
from .._values.errors import AnyError, BackendFailed, Err, Ok, Result, failed_as
from .._values.events import Event, Notice, Started, TextDelta, ToolCall, ToolResult
from .._values.outcomes import Cancelled, Failed, Reply
from .inputs import Inputs, digest
from .meter import current_meters, save_meters
from .results import Halt, as_result, or_halt
from .work import Basis, Work

T = TypeVar("T")


class _SavedTurn(msgspec.Struct, frozen=True, omit_defaults=True):
    basis: Basis
    backend: str
    session_id: str | None
    has_worked: bool
    asked_at: int = 0
    """When it was first asked, in nanoseconds."""
    reply: Reply | None = None

    @property
    def has_begun(self) -> bool:
        return self.reply is not None or self.session_id is not None or self.has_worked


class Journal:
    """The turns of one go at a stage, a cycle or a measure."""

    def __init__(self, work: Work, key: str) -> None:
        self.is_cut_short = False
        """Whether the turns are to be kept. Its owner sets this too, from how the work ended."""
        self.work = work
        self.is_open = True
        self.turns: list[_JournalledTurn] = []
        self.task = trio.lowlevel.current_task()
        self._key = f"{key}@{work.token}"
        self._seen: Counter[str] = Counter()
        self._outer = _journal.get()
        self._is_held_up = False

    def hold_up(self) -> None:
        """Take note of a stop that will pass."""
        self.is_cut_short = self._is_held_up = True

    def note_answer(self, asked_at: int) -> None:
        """Tell the turns that follow of one that has its answer."""
        self.work.tracking.order.mark(self._key, asked_at)

    def latest_asked(self) -> int:
        """When the newest of the answered turns before the current task was first asked."""
        return self.work.tracking.order.latest(self._key)

    def key_for(self, request: str) -> str:
        """The key of the next turn that asks this."""
        self._seen[request] += 1
        return f"{self._key}/{request}#{self._seen[request]}"

    async def close(self) -> None:
        """Keep the turns or forget them. If the store fails, its next user will say so."""
        self.is_open = False
        if self.is_cut_short and self._is_held_up and self._outer is not None:
            self._outer.hold_up()
        if self.turns:
            with trio.CancelScope(shield=True):
                await self._close_turns()

    async def _close_turns(self) -> None:
        for turn in self.turns:
            if self.is_cut_short and not (turn.is_answered or turn.is_void):
                await turn.save()
            turn.work.end()
        notes: dict[str, object] = dict.fromkeys(turn.key for turn in self.turns)
        if self.is_cut_short:
            notes = {turn.key: turn.as_not_begun() for turn in self.turns if turn.is_void}
        if notes:
            await self.work.store._save_notes(notes)


_journal: ContextVar[Journal | None] = ContextVar("orca_trio.journal", default=None)


def hold_up() -> None:
    """Tell the stage or cycle around this task of a stop that will pass."""
    if (journal := _journal.get()) is not None:
        journal.hold_up()


def saved_or_halt(written: Result[T, AnyError]) -> T:
    """`or_halt` for a write to the store, whose failure is no fault of any agent's answer."""
    if isinstance(written, Err):
        hold_up()
    return or_halt(written)


@asynccontextmanager
async def keeping_turns(work: Work, key: str) -> AsyncIterator[Journal]:
    """Save the turns of the runs that start in the block. Save its own result inside it too."""
    journal = Journal(work, key)
    token = _journal.set(journal)
    try:
        with fronted_by(lambda backend, signal: _Journalling(backend, signal, journal)):
            yield journal
    except BaseException as error:
        cancelled = isinstance(error, Halt) and isinstance(error.failure, Cancelled)
        journal.is_cut_short |= cancelled or not isinstance(error, Exception)
        raise
    finally:
        _journal.reset(token)
        await journal.close()  # noqa: ASYNC102  # it shields itself


class _JournalledTurn:
    """One turn's note, and what is to go in it."""

    def __init__(self, journal: Journal, turn: Turn[Any], *, is_parallel: bool) -> None:
        outer, options = journal.work, turn.options
        asked: list[object] = [turn.backend, turn.prompt, turn.is_repair, options.system_prompt]
        asked += [options.model, options.access, options.resume, options.fork, options.images]
        if is_parallel:  # then its place among those that ask the same does not tell it apart
            asked += [options.effort, options.env]
        request = Inputs.of([], [*asked, options.schema and options.schema.json_schema])
        self.work = Work(outer.store, outer.tracking, outer, request, options.cwd, turn.run_id)
        self.key = journal.key_for(digest(self.work.inputs))
        self.backend = turn.backend
        self.session_id: str | None = None
        self.has_worked = False
        self.is_answered = False
        self.is_void = False
        """Whether it failed, and left nothing to carry on from."""
        self._journal, self._turn = journal, turn
        self._asked_at = max(time.time_ns(), journal.latest_asked())
        self._edits: dict[str, ToolCall] = {}
        self._changed = trio.Event()

    async def load(self) -> _SavedTurn | None:
        """What an earlier run saved, if that can be used."""
        saved: _SavedTurn | None = or_halt(
            await self.work.store.load_note(self.key, _SavedTurn | None)
        )
        if saved is None:
            return None
        if saved.asked_at < self._journal.latest_asked():
            self._turn.emit(Notice("starting this run again, since a run before it is new"))
            return None
        if saved.has_begun and (reason := await self.work.objection(saved.basis)):
            self._turn.emit(Notice(f"starting this run again, since {reason}"))
            self.work.repeat(saved.basis)
            return None
        self._asked_at = saved.asked_at
        if not saved.has_begun:
            return None
        self.work.reuse(saved.basis)
        self.session_id, self.has_worked = saved.session_id, saved.has_worked
        return saved

    def as_not_begun(self) -> _SavedTurn:
        """A note that says only that it has been asked, and so will not be new."""
        return _SavedTurn(self.work.bare_basis(), self.backend, None, False, self._asked_at)

    def note_answer(self) -> None:
        """Take note that it has its answer, from its agent or from the store."""
        self.is_answered = True
        self._journal.note_answer(self._asked_at)

    async def reopen(self) -> None:
        """Withdraw its answer, which a message has come too late for, and watch it again."""
        self.is_answered = False
        self._asked_at = max(time.time_ns(), self._journal.latest_asked())  # its repairs are stale
        await self.work.begin()
        await self._save(None)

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

    async def _save(self, reply: Reply | None) -> None:
        if reply is not None:
            await save_meters()
        # Until a tool has run there is nothing to look for, and the session should not wait for
        # git.
        basis = await self.work.basis() if self.has_worked or reply else self.work.bare_basis()
        note = _SavedTurn(
            basis, self.backend, self.session_id, self.has_worked, self._asked_at, reply
        )
        or_halt(await self.work.store._save_notes({self.key: note}))


class _Journalling(Front):
    """Stands in front of the backend for one run."""

    def __init__(self, inner: Backend, signal: AbortSignal | None, journal: Journal) -> None:
        super().__init__(inner)
        self._signal, self._journal = signal, journal
        self._asked: _JournalledTurn | None = None
        """The turn with the caller's own prompt."""
        self._entry: _JournalledTurn | None = None
        self._tool_calls = 0
        self._is_parallel = trio.lowlevel.current_task() is not journal.task
        self._meters = current_meters()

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
                if will_pass:
                    self._journal.hold_up()
                if self._entry is not None:
                    self._entry.is_void = not (will_pass and self._entry.has_worked)
            case RunEnded(conversation) if isinstance(conversation.outcome, Cancelled):
                # A run that the work itself has no more use for, as in a race, holds nothing up.
                is_overspent = any(meter.exhausted is not None for meter in self._meters)
                if is_overspent or (self._signal is not None and self._signal.aborted):
                    self._journal.hold_up()

    def _will_pass(self, error: AnyError) -> bool:
        if not isinstance(error, BackendFailed):
            return False
        # A cap can be raised, but a full context would be as full on every resume.
        is_cap = error.kind == "limit" and self._tool_calls > 0
        return is_cap or error.retryable or error.kind in ("auth", "launch")

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        if not self._journal.is_open:  # the run has outlived its stage
            return await super().drive(turn)
        loaded: Result[_SavedTurn | None, AnyError]
        if turn.is_follow_up and (entry := self._asked) is not None:
            # A rerun may not be sent the message, so this answer takes the place of the first.
            loaded = await as_result(entry.reopen())
        else:
            entry = _JournalledTurn(self._journal, turn, is_parallel=self._is_parallel)
            self._asked = self._asked if turn.is_repair else entry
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
            entry.note_answer()
            with trio.CancelScope(shield=True):
                await entry.save(reply.ok_value)
            entry.work.end()
        return reply

    async def _prepare(self, entry: _JournalledTurn) -> _SavedTurn | None:
        saved = await entry.load()
        if saved is not None and saved.reply is not None:
            entry.note_answer()
        else:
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
