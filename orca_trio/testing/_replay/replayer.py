"""The backend that acts out a recording.

A stand-in is the caller's backend with each adapter replaced: copies of the wrappers, if there are
any, stand in front of a `_RecordedAgent`. A run's first turn claims a recorded run that has the
same prompt and session, and each further turn takes the next recorded one. Once the last has been
played, the run ends as the recorded one did.
"""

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
from ..._conversation.sources import BlockSource
from ..._conversation.turn import Turn
from ..._tasks import in_thread
from ..._values.ambient import StrPath
from ..._values.errors import AnyError, BackendFailed, Err, Ok, Result, or_throw
from ..._values.events import Notice
from ..._values.outcomes import Reply
from ..._values.redaction import Secrets
from ..._values.requests import Denial
from ..._wire.agent import TranslatingBackend
from ..._wire.feed import Feed
from ..._wire.translator import Translator
from .scrubbing import Scrubber
from .steering import RecordedSends, TakenMessages
from .transcript import RecordedRun, RecordedTurn, damaged, error_from, load

_CANCEL_GRACE_SECONDS = 5.0
_SHOWN_LINES = 40
_SHOWN_CHARS = 300


async def replay(path: StrPath, backend: Backend) -> Backend:
    """Make a stand-in for a backend, which answers from a recording and starts no CLI.

    Each recorded run serves once, for the same prompt in the same session. Any other run fails as
    `protocol`, and shows the difference. Other options are not compared, so a recording serves
    whatever `sandbox`, `trust_project` and `on_approval` are, and on a host that cannot confine.

    Nothing that the agent did is done again: no command runs, no file is edited, and no tool or
    handler is called. The `denials` are the recorded ones, so a replay cannot test an `on_approval`
    handler. Use `FakeBackend` or `FakeClaude` for that.

    Each `UserMessage` comes where it was recorded. `send` gives `Ok` for a message that the
    recorded run accepted, however late it is called, and `Err` for any other.

    Args:
        path: A file that `record` wrote.
        backend: A built-in backend or another `TranslatingBackend`, whose translator reads the
            file. It may be inside wrappers, `retry` and `fallback` among them. Shallow copies of
            those run as usual, in front of the recording.

    Returns:
        A backend with the same options and `tag`.

    Raises:
        FileSystemError: If the file is missing, damaged or of a newer format.
        TypeError: For any other backend, a warm one or a session. Open those on the stand-in.

    Example:
        agent = await replay("recordings/fix.json", claude())
        outcome = await agent.run("Fix the parser.")
    """
    recording = _Recording(Path(path))
    stand_in = _stand_in_for(backend, recording, set())
    await in_thread(recording.read)
    return _Replay(stand_in, recording)


def _stand_in_for(backend: Backend, recording: _Recording, tags: set[str]) -> Backend:
    """`tags` are those of the wrappers around it, under which a run may have been saved."""
    if isinstance(backend._source, BlockSource):
        raise TypeError("replay takes no session or warm backend; open one on what it gives")
    if isinstance(backend, TranslatingBackend):
        return _RecordedAgent(recording, backend, {*tags, backend.tag})
    if not isinstance(backend, Wrapper):
        raise TypeError(f"replay takes a TranslatingBackend such as claude(), not {backend!r}")
    renamed = {*tags, backend.tag} if backend.tag != backend.inner.tag else tags
    return backend._with_each_inner(lambda inner: _stand_in_for(inner, recording, renamed))


@attrs.define
class _Recording:
    """What the agents of one stand-in share. It has several if it can fall back."""

    path: Path
    agents: list[_RecordedAgent] = attrs.Factory(list)
    unplayed: list[RecordedRun] = attrs.Factory(list)
    _runs: dict[str, _ReplayedRun] = attrs.Factory(dict)

    def read(self) -> None:
        """Load the file, and check the messages that the agents may be asked for. This blocks."""
        runs = load(self.path)
        for agent in self.agents:
            for turn in (turn for run in runs for turn in run.turns if agent.sent(run, turn)):
                try:
                    _typed([*turn.messages, *turn.after_cancel], agent.translator)
                except msgspec.ValidationError as error:
                    problem = f"a message does not fit {agent.tag}: {error}"
                    raise damaged(self.path, problem) from None
        # One that was cancelled before it began may not get as far as asking for its recording.
        runs.sort(key=lambda run: run.cancelled_after is not None and not _has_messages(run))
        self.unplayed = runs

    def run_of(self, turn: Turn[Any]) -> _ReplayedRun:
        return self._runs.setdefault(turn.run_id, _ReplayedRun(turn))


@attrs.define
class _ReplayedRun:
    """How far one run has come through its recording."""

    first_turn: Turn[Any]
    """As the caller gave it, before any wrapper."""
    recorded: RecordedRun | None = None
    turns_played: int = 0
    denials_given: bool = False
    passed_over: BackendFailed | None = None
    """Why the first agent that had no recorded turn to play had none."""

    @property
    def is_over(self) -> bool:
        return self.recorded is not None and self.turns_played == len(self.recorded.turns)

    @property
    def error(self) -> AnyError | None:
        """What the recorded run failed with, once all its turns have been played."""
        described = self.recorded.error if self.recorded and self.is_over else None
        return None if described is None else error_from(described)


class _Replay(Wrapper):
    """Stands outside the caller's wrappers, because a recorded error has been through them."""

    def __init__(self, inner: Backend, recording: _Recording) -> None:
        super().__init__(inner)
        self._recording = recording

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        run = self._recording.run_of(turn)
        reply = await super().drive(turn)
        if run.recorded is None and run.passed_over is not None:
            return Err(run.passed_over)  # the later agents were asked with another prompt
        return reply if run.error is None else Err(run.error)


class _RecordedAgent(Backend):
    """An adapter that feeds recorded messages to the translator of the one that it replaces."""

    _has_an_agent = False

    def __init__(self, recording: _Recording, like: TranslatingBackend, tags: set[str]) -> None:
        self.tag, self.supports, self.reports_cost = like.tag, like.supports, like.reports_cost
        self.fixed_at_launch, self.counts_requests = like.fixed_at_launch, like.counts_requests
        self._given, self.steers = like._given, like.steers
        self.translator = like.translator
        self._tags = tags
        self._recording = recording
        recording.agents.append(self)

    def sent(self, run: RecordedRun, turn: RecordedTurn) -> bool:
        """Whether a recorded turn is from the kind of backend that this stands in for."""
        return (turn.backend or run.backend) in self._tags

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        run = self._recording.run_of(turn)
        turn = attrs.evolve(turn, prompt=turn._bare_prompt or turn.prompt)
        try:
            recorded_run, recorded_turn = self._advance(run, turn)
        except BackendFailed as error:
            if self is self._recording.agents[-1] or run.is_over:
                raise
            # One that could not even start has left no turn, and the next may have answered.
            run.passed_over = run.passed_over or error
            return Err(attrs.evolve(error, kind="launch"))
        translator = self.translator.for_turn(turn)
        turn._inbox.clear()
        await _Playback(turn, translator, recorded_turn).play()
        if not run.is_over and recorded_run.turns[run.turns_played].is_follow_up:
            turn._inbox.add("a message that is owed brings on the follow-up")
        # A crash or a timeout is not on the wire, where the turn may even seem to end well.
        if run.error is not None:
            return Err(run.error)
        if run.is_over and recorded_run.cancelled_after is not None:
            await trio.sleep(recorded_run.cancelled_after + _CANCEL_GRACE_SECONDS)
            raise self._mismatch("the recorded run was cancelled here, and this one was not")
        if translator.result is None and run.is_over:
            raise self._mismatch("the recorded messages end before the turn does")
        if translator.result is None:  # a wrapper went on from it, and its error was not saved
            return Err(BackendFailed(self.tag, "the recorded turn broke off", "crashed"))
        if isinstance(translator.result, Err):
            return translator.result
        reply = translator.result.ok_value
        denials = () if run.denials_given else _with_ours(recorded_run.denials, reply.denials)
        run.denials_given = True
        return Ok(attrs.evolve(reply, denials=denials))

    def _advance(self, run: _ReplayedRun, turn: Turn[Any]) -> tuple[RecordedRun, RecordedTurn]:
        """Take the recorded turn that answers this one. Raises `BackendFailed` if there is none."""
        scrubber = Scrubber(turn.options, Secrets(os.environ, turn.options.secrets))
        if run.recorded is None:
            claimed = msgspec.to_builtins(self._claim(run, turn, scrubber))
            run.recorded = msgspec.convert(scrubber.restore(claimed), RecordedRun)
            turn._inbox.stand_in = sends = RecordedSends(
                run.recorded.sent, scrubber, self._mismatch
            )
            for text in turn._inbox.texts:  # accepted before the recording was known
                or_throw(sends(text))
        elif run.is_over:
            lack = "answer needed no repair" if turn.is_repair else "run had no further turn"
            raise run.error or self._mismatch(f"the recorded {lack}, but now: {turn.prompt}")
        elif not self.sent(run.recorded, due := run.recorded.turns[run.turns_played]):
            raise self._mismatch(f"its next turn is {due.backend or run.recorded.backend}'s")
        elif not _same_prompt(due, turn, scrubber):
            difference = _difference([scrubber.scrub(due.prompt)], scrubber.scrub(turn.prompt))
            which = "the schema's repair" if turn.is_repair else "a later turn's"
            raise self._mismatch(f"{which} prompt differs:\n{difference}")
        run.turns_played += 1
        return run.recorded, run.recorded.turns[run.turns_played - 1]

    @property
    def _unplayed(self) -> list[RecordedRun]:
        return [run for run in self._recording.unplayed if self.sent(run, run.turns[0])]

    def _claim(self, run: _ReplayedRun, turn: Turn[Any], scrubber: Scrubber) -> RecordedRun:
        # A run that never reached its agent was saved under the prompt that the caller gave.
        alike = [
            each
            for each in self._unplayed
            if _same_prompt(
                each.turns[0], turn if _has_messages(each) else run.first_turn, scrubber
            )
        ]
        if (claimed := next((each for each in alike if _same_session(each, turn)), None)) is None:
            raise self._mismatch(self._why_none(alike, turn, scrubber))
        self._recording.unplayed.remove(claimed)
        return claimed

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

    def _mismatch(self, problem: str) -> BackendFailed:
        message = f"this run does not match {self._recording.path}; if that is intended"
        return BackendFailed(self.tag, f"{message}, record it again: {problem}", "protocol")


class _Playback:
    """Feeds one recorded turn to a translator."""

    def __init__(self, turn: Turn[Any], translator: Translator, recorded: RecordedTurn) -> None:
        self._feed = Feed(turn, translator)
        self._feed.held = True
        self._recorded = recorded
        self._taken = TakenMessages(recorded.taken)
        self._translated_notices: Counter[str] = Counter()

    async def play(self) -> None:
        feed, messages = self._feed, self._recorded.messages
        feed.turn.on_cleanup(self._close)
        self._add_strays(0)
        for position, message in enumerate(_typed(messages, type(feed.translator)), 1):
            await feed.until(lambda: True)  # readers get their turn, and a translator's bug shows
            feed.push(message)
            events = feed.translator.events
            events[:] = self._taken.among(events)
            self._translated_notices.update(e.message for e in events if isinstance(e, Notice))
            self._add_strays(position)
        feed.translator.events += self._taken.rest()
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


def _has_messages(run: RecordedRun) -> bool:
    return bool(run.turns[0].messages or run.turns[0].after_cancel)


def _same_prompt(recorded: RecordedTurn, turn: Turn[Any], scrubber: Scrubber) -> bool:
    return scrubber.comparable(recorded.prompt) == scrubber.comparable(turn.prompt)


def _same_session(run: RecordedRun, turn: Turn[Any]) -> bool:
    then, now = run.turns[0], turn.options
    # The session is learnt with the first message, so for a run that had none it is unknown.
    return not _has_messages(run) or (then.resume, then.fork) == (now.resume, now.fork)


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
