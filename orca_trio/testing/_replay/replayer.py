"""The backend that acts out a recording."""

from __future__ import annotations

import difflib
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import msgspec
import trio

from ..._conversation.backend import Backend, Wrapper
from ..._conversation.turn import Turn
from ..._values.ambient import StrPath
from ..._values.errors import AnyError, BackendFailed, Err, Ok, Result
from ..._values.events import Notice
from ..._values.outcomes import Reply
from ..._values.requests import Denial
from ..._wire.agent import TranslatingBackend
from ..._wire.feed import Feed
from ..._wire.translator import Translator
from .scrubbing import Scrubber, secrets_in
from .transcript import RecordedRun, RecordedTurn, damaged, error_from, load

_CANCEL_GRACE_SECONDS = 5.0
_SHOWN_LINES = 40
_SHOWN_CHARS = 300


async def replay(path: StrPath, backend: Backend) -> Backend:
    """A stand-in for `backend` that answers from a file which `record` wrote, and starts no CLI.

    Each recorded run serves once, for the same prompt in the same session. Nothing that the agent
    did is done again: no command runs, no file is edited, and no tool or handler is called.
    Raises `FileSystemError` if the file is missing, damaged or of a newer format.
    """
    if not isinstance(backend, TranslatingBackend):
        raise TypeError(f"replay takes a TranslatingBackend such as claude(), not {backend!r}")
    file = Path(path)
    return _Replay(file, backend, await trio.to_thread.run_sync(_runs_of, backend, file))


def _runs_of(backend: TranslatingBackend, path: Path) -> list[RecordedRun]:
    runs = [run for run in load(path) if run.backend == backend.tag]
    try:
        for turn in (turn for run in runs for turn in run.turns):
            _typed([*turn.messages, *turn.after_cancel], backend.translator)
    except msgspec.ValidationError as error:
        raise damaged(path, f"a message does not fit {backend.tag}: {error}") from None
    # One that was cancelled before it began may not get as far as asking for its recording.
    return sorted(runs, key=lambda run: run.cancelled_after is not None and not _was_heard(run))


class _Replay(Wrapper):
    """Answers every turn by itself, so the backend inside it is never started."""

    def __init__(self, path: Path, like: TranslatingBackend, runs: list[RecordedRun]) -> None:
        super().__init__(like)
        self._translator = like.translator
        self._path = path
        self._unplayed = runs
        self._playing: dict[str, RecordedRun] = {}  # by run id

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        scrubber = Scrubber(turn.options, secrets_in([os.environ, turn.options.environ]))
        is_repair = turn.is_repair
        run = self._repairing(turn, scrubber) if is_repair else self._claim(turn, scrubber)
        run = msgspec.convert(scrubber.restore(msgspec.to_builtins(run)), RecordedRun)
        recorded = run.turns[is_repair]
        translator = self._translator.for_turn(turn)
        await _Playback(turn, translator, recorded).play()
        if recorded is run.turns[-1]:
            await self._end_as_recorded(run, turn)
        if translator.result is None:
            raise self._mismatch("the recorded messages end before the turn does")
        if isinstance(translator.result, Err):
            return translator.result
        reply = translator.result.ok_value
        denials = () if is_repair else _with_ours(run.denials, reply.denials)
        return Ok(attrs.evolve(reply, denials=denials))

    def _claim(self, turn: Turn[Any], scrubber: Scrubber) -> RecordedRun:
        alike = [run for run in self._unplayed if _same_prompt(run.turns[0], turn, scrubber)]
        if (run := next((run for run in alike if _same_session(run, turn)), None)) is None:
            raise self._mismatch(self._why_none(alike, turn, scrubber))
        self._unplayed.remove(run)
        self._playing[turn.run_id] = run

        async def forget() -> None:
            del self._playing[turn.run_id]

        turn.on_cleanup(forget)
        return run

    def _repairing(self, turn: Turn[Any], scrubber: Scrubber) -> RecordedRun:
        run = self._playing[turn.run_id]
        if len(run.turns) < 2:
            raise self._mismatch(f"the recorded answer needed no repair, but now: {turn.prompt}")
        if not _same_prompt(run.turns[1], turn, scrubber):
            difference = _difference([run.turns[1].prompt], scrubber.scrub(turn.prompt))
            raise self._mismatch(f"the schema's repair prompt differs:\n{difference}")
        return run

    def _why_none(self, alike: Sequence[RecordedRun], turn: Turn[Any], scrubber: Scrubber) -> str:
        prompt = scrubber.scrub(turn.prompt)
        if alike:
            then, now = alike[0].turns[0], turn.options
            return (
                f"this prompt was recorded with resume={then.resume!r}, fork={then.fork}, "
                f"not resume={now.resume!r}, fork={now.fork}"
            )
        if not self._unplayed:
            return f"no {self.tag} run is left for the prompt {prompt!r:.{_SHOWN_CHARS}}"
        recorded = [run.turns[0].prompt for run in self._unplayed]
        return f"the prompt differs from the nearest one left:\n{_difference(recorded, prompt)}"

    async def _end_as_recorded(self, run: RecordedRun, turn: Turn[Any]) -> None:
        # A crash or a timeout is not on the wire, where the turn may even seem to end well.
        if run.error is not None:
            raise error_from(run.error)
        if run.cancelled_after is not None:
            with trio.move_on_after(run.cancelled_after + _CANCEL_GRACE_SECONDS):
                await trio.sleep_forever()
            raise self._mismatch("the recorded run was cancelled here, and this one was not")

    def _mismatch(self, problem: str) -> BackendFailed:
        message = f"this run does not match {self._path}; if that is intended, record it again"
        return BackendFailed(self.tag, f"{message}: {problem}", "protocol")


class _Playback:
    """Feeds one recorded turn to a translator."""

    def __init__(self, turn: Turn[Any], translator: Translator, recorded: RecordedTurn) -> None:
        self._feed = Feed(turn, translator)
        self._feed.held = True
        self._recorded = recorded
        self._translated_notices: Counter[str] = Counter()

    async def play(self) -> None:
        feed, messages = self._feed, self._recorded.messages
        feed.turn.on_cleanup(self._close)
        self._add_strays(0)
        for position, message in enumerate(_typed(messages, type(feed.translator)), 1):
            await feed.until(lambda: True)  # readers get their turn, and a translator's bug shows
            feed.push(message)
            events = feed.translator.events
            self._translated_notices.update(e.message for e in events if isinstance(e, Notice))
            self._add_strays(position)
        await feed.until(lambda: True)

    def _add_strays(self, position: int) -> None:
        for text in (text for at, text in self._recorded.notices if at == position):
            if self._translated_notices[text]:
                self._translated_notices[text] -= 1
            else:
                self._feed.notice(text)

    async def _close(self) -> None:
        self._feed.push_all(_typed(self._recorded.after_cancel, type(self._feed.translator)))
        self._feed.close()


def _typed(messages: list[Any], translator: type[Translator]) -> list[Any]:
    return [msgspec.convert(message, translator.message_type) for message in messages]


def _was_heard(run: RecordedRun) -> bool:
    return bool(run.turns[0].messages or run.turns[0].after_cancel)


def _same_prompt(recorded: RecordedTurn, turn: Turn[Any], scrubber: Scrubber) -> bool:
    return bool(scrubber.scrub(scrubber.restore(recorded.prompt)) == scrubber.scrub(turn.prompt))


def _same_session(run: RecordedRun, turn: Turn[Any]) -> bool:
    then, now = run.turns[0], turn.options
    # The session is learnt with the first message, so for a run that had none it is unknown.
    return not _was_heard(run) or (then.resume, then.fork) == (now.resume, now.fork)


def _with_ours(recorded: Sequence[Denial], reported: Sequence[Denial]) -> list[Denial]:
    """The refusals that the caller's handler gave are not on the wire."""
    return [*(Counter(recorded) - Counter(reported)).elements(), *reported]


def _difference(recorded: Sequence[str], prompt: str) -> str:
    words = set(prompt.split())
    nearest = min(recorded, key=lambda each: len(words.symmetric_difference(each.split())))
    # Long lines are shown from just before the first difference, and quoted so that spaces show.
    alike = len(os.path.commonprefix([nearest, prompt]))  # noqa: RUF071  # these are no paths
    start = max(prompt.rfind("\n", 0, alike) + 1, alike - _SHOWN_CHARS // 2)
    then, now = (text[start:].splitlines(keepends=True) for text in (nearest, prompt))
    lines = difflib.unified_diff(
        [*map(repr, then)], [*map(repr, now)], "recorded", "asked", n=1, lineterm=""
    )
    shown = [line[:_SHOWN_CHARS] for line in lines if not line.startswith("@@")]
    return "\n".join(shown[:_SHOWN_LINES])
