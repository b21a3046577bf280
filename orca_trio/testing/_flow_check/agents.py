"""Makes the fakes of all the runs act like one real agent, which outlives its host.

The unbroken run serves each fake's replies in order, and keeps a `PlayedTurn` for each. A rerun
skips some turns and may have new fakes, so order means nothing there. Each of its turns is matched
with a played one, by its fake, its stage and its prompt, and gets that one's reply. A turn that
resumes a session goes on from the step that had been reached at the cut.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Mapping, Set
from pathlib import Path
from typing import Any

import attrs

from ..._conversation.records import Section, current_reporter
from ..._conversation.recovery import CARRY_ON
from ..._conversation.turn import Turn
from ..._flows.inputs import Inputs
from .._fake_backend import Director, FakeBackend, FakeSession
from .._fake_player import FakeCall, LateScript, ScriptItem, ScriptProgress, script_of
from .likeness import without_hashes
from .spots import Spot, spot_of


@attrs.define(eq=False)
class PlayedTurn:
    """One turn of a fake, in any run."""

    agent: str
    """The same for fakes that were made alike, in whichever run."""
    path: tuple[Section, ...]
    prompt: str
    directory: Path
    run_id: str
    session_id: str
    index: int | None = None
    """Which of its fake's replies it got. None if it took up what its session left unfinished."""
    script: list[ScriptItem | LateScript] | None = None
    """None until the reply's function has returned."""
    progress: ScriptProgress | None = None

    @property
    def spot(self) -> Spot:
        return spot_of(self.path)


@attrs.frozen
class AgentsAtCut:
    """What the agents had done when the host was killed."""

    sessions: Mapping[str, Mapping[str, FakeSession]]
    begun: Mapping[PlayedTurn, ScriptProgress | None]
    """With what each had left to do."""
    responded: Set[PlayedTurn]


class _CheckDirector(Director):
    """What the directors of the first run and of a rerun share."""

    def __init__(self, names: dict[FakeBackend, str]) -> None:
        self.turns: list[PlayedTurn] = []
        self.names = names
        self._sessions: defaultdict[str, dict[str, FakeSession]] = defaultdict(dict)
        self._next_index: dict[FakeBackend, int] = {}

    def sessions_of(self, fake: FakeBackend) -> dict[str, FakeSession]:
        return self._sessions[self._name_of(fake)]

    def take_index(self, fake: FakeBackend) -> int:
        index = self._next_index.get(fake, fake._served)
        self._next_index[fake] = index + 1
        return index

    def _name_of(self, fake: FakeBackend) -> str:
        if fake not in self.names:
            replies = Inputs.of([], fake._replies).exact
            self.names[fake] = self._known_as(f"{fake.tag} {len(fake._replies)} {replies}")
        return self.names[fake]

    def _known_as(self, name: str) -> str:
        return name

    def _note(self, fake: FakeBackend, turn: Turn[Any], call: FakeCall) -> PlayedTurn:
        prompt = without_hashes(turn.prompt.replace(CARRY_ON, "").strip())
        path, name = current_reporter().path, self._name_of(fake)
        played = PlayedTurn(name, path, prompt, turn.options.cwd, turn.run_id, call.session_id)
        self.turns.append(played)
        return played


class FirstDirector(_CheckDirector):
    """Directs the unbroken run, and uses up no reply of a fake that outlasts it."""

    def __init__(self, on_response: Callable[[ScriptItem | None], Awaitable[None]]) -> None:
        super().__init__({})
        self._on_response = on_response

    async def script_for(
        self, fake: FakeBackend, turn: Turn[Any], call: FakeCall, session: FakeSession
    ) -> ScriptProgress:
        played = self._note(fake, turn, call)
        if not session.unfinished:
            played.index = self._next_index.get(fake, fake._served)
        played.progress = await super().script_for(fake, turn, call, session)
        played.script = list(played.progress.items)
        await self._on_response(None)
        return played.progress

    async def after_response(self, step: ScriptItem) -> None:
        await self._on_response(step)

    def as_it_stands(self) -> AgentsAtCut:
        """A copy of what has been done so far."""
        begun = {turn: turn.progress and turn.progress.for_another_turn() for turn in self.turns}
        responded = {t for t in self.turns if t.progress and (t.progress.paid or t.progress.answer)}
        return AgentsAtCut(_copy_of(self._sessions), begun, responded)


class RerunDirector(_CheckDirector):
    """Directs a run that starts from a cut.

    Args:
        first: The director of the unbroken run.
        cut: What the agents had done by then.
        finished: The ids of the runs that had succeeded by then.
        is_race: Whether the unbroken run cancelled parallel work, which may get further this time.
    """

    def __init__(
        self, first: FirstDirector, cut: AgentsAtCut, finished: Set[str], *, is_race: bool
    ) -> None:
        super().__init__(dict(first.names))
        self.asked_afresh: list[tuple[PlayedTurn, PlayedTurn]] = []
        """Each turn of the unbroken run that is played from its start, with the turn that asked."""
        self.matches: dict[PlayedTurn, PlayedTurn] = {}
        """For each turn of this run that has one, its like in the unbroken run."""
        self._first, self._cut, self._finished, self._is_race = first, cut, finished, is_race
        self._unused = list(first.turns)
        self._sessions.update(_copy_of(cut.sessions))

    async def script_for(
        self, fake: FakeBackend, turn: Turn[Any], call: FakeCall, session: FakeSession
    ) -> ScriptProgress:
        asked = self._note(fake, turn, call)
        resumed = self._take_resumed(turn)
        like = resumed or self._take_most_like(asked)
        if like is not None:
            self.matches[asked] = like
        if resumed is not None and (left := self._cut.begun[resumed]) and not session.unfinished:
            return left.for_another_turn()
        if like is None or session.unfinished:
            self._skip_played_replies(fake)
            return await super().script_for(fake, turn, call, session)
        if resumed is None:
            self.asked_afresh.append((like, asked))
        is_same = resumed is not None or like.prompt == asked.prompt
        reply = (
            like.script or [] if like.index is None else fake._reply_at(like.index, turn, session)
        )
        if not (callable(reply) and is_same and like.script is not None):
            return ScriptProgress(deque(await script_of(reply, call)))
        # The function is called for what else it does. Its answer may go by a count of its calls.
        with contextlib.suppress(Exception):
            await script_of(reply, call)
        return ScriptProgress(deque(like.script))

    def _known_as(self, name: str) -> str:
        """Replies may hold a time or a hash, so an unknown fake is taken for one much like it."""
        known = dict.fromkeys(self._first.names.values())
        if name in known or self._is_race:
            return name
        return next((each for each in known if each.split()[:-1] == name.split()[:-1]), name)

    def _take_resumed(self, turn: Turn[Any]) -> PlayedTurn | None:
        in_session = [each for each in self._cut.begun if each.session_id == turn.options.resume]
        if CARRY_ON not in turn.prompt or not in_session or in_session[-1] not in self._unused:
            return None
        earlier_attempts = [each for each in in_session if each.run_id == in_session[-1].run_id]
        self._unused = [each for each in self._unused if each not in earlier_attempts]
        return in_session[-1]

    def _take_most_like(self, asked: PlayedTurn) -> PlayedTurn | None:
        scores = {
            played: score
            for played in self._unused
            if played.agent == asked.agent and (score := self._closeness(played, asked))
        }
        if (like := max(scores, key=scores.__getitem__, default=None)) is not None:
            self._unused.remove(like)
        return like

    def _closeness(self, played: PlayedTurn, asked: PlayedTurn) -> tuple[bool, ...]:
        """Higher is closer, and empty is no match.

        The spot alone will not do: a loop that is resumed measures outside the cycle that did.
        """
        same_spot, same_prompt = played.spot == asked.spot, played.prompt == asked.prompt
        same_directory = played.directory == asked.directory
        is_open = played.run_id not in self._finished
        # The losers of a race ask just what its winner asked, and that is no repeat.
        is_rivals = self._is_race and not is_open and not (same_spot and same_directory)
        if is_rivals or not (same_spot or same_prompt):
            return ()
        return same_spot and same_prompt, is_open, same_prompt, same_directory

    def _skip_played_replies(self, fake: FakeBackend) -> None:
        played = (turn.index for turn in self._first.turns if turn.agent == self._name_of(fake))
        unplayed = [index + 1 for index in played if index is not None]
        self._next_index.setdefault(fake, max(unplayed, default=fake._served))


def _copy_of(
    sessions: Mapping[str, Mapping[str, FakeSession]],
) -> dict[str, dict[str, FakeSession]]:
    return {
        agent: {id: attrs.evolve(each, prompts=list(each.prompts)) for id, each in own.items()}
        for agent, own in sessions.items()
    }
