"""Finds the finished work that a rerun has repeated, and says why and what to do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import attrs

from .agents import PlayedTurn, RerunDirector
from .cuts import KillPoint, UnbrokenTrial
from .spots import Spot, name_of, where
from .trials import Trial

_KEEP_STEADY = "keep times, random values and what earlier work changes out of it"


@attrs.frozen
class Rerun:
    """A run from a point of the unbroken run, once it has ended."""

    first: UnbrokenTrial
    point: KillPoint
    trial: Trial
    director: RerunDirector

    def repeats(self) -> Iterator[str]:
        """A sentence on each repeat. The causes come before what follows from them."""
        yield from self._stale_work()
        yield from self._repeated_runs()
        yield from self._repeated_stages()
        yield from self._repeated_comments()

    @property
    def may_have_another_winner(self) -> bool:
        """Whether the flow is a race in which more than one agent has been seen to finish."""
        if not (self.first.is_race or self.trial.is_race):
            return False
        finished = (turn for turn in self.director.turns if turn.run_id in self.trial.succeeded)
        likes = [self.director.matches.get(turn) for turn in finished]
        got_further = any(like is None or like.run_id not in self.first.succeeded for like in likes)
        return got_further or max(self.first.finishers, self.trial.finishers) > 1

    def _stale_work(self) -> Iterator[str]:
        # A loop may start again and find that it has nothing to do. That repeats no work.
        paid = (played for played, _ in self.director.asked_afresh if self._was_finished(played))
        loops = {name for played in paid for name, cycle in played.spot if cycle is not None}
        for spot, again in self.trial.done_again:
            is_stage = bool(spot) and spot[-1] == (again.name, None)
            if not (spot in self.first.done if is_stage else again.name in loops):
                continue
            work = name_of(spot) if is_stage else f"the loop {again.name!r}"
            is_request = again.reason.startswith(("its inputs", "its prompt"))
            advice = f" A rerun must ask for the same: {_KEEP_STEADY}." if is_request else ""
            yield f"does {work} again, since {again.reason}.{advice}"

    def _repeated_runs(self) -> Iterator[str]:
        for played, asked in self.director.asked_afresh:
            if self._was_finished(played):
                run = f"the agent's run {played.prompt!r:.80}"
                why = self._why(played.spot, asked.spot)
                if played.path and played.spot == asked.spot and played.prompt != asked.prompt:
                    why = f"This time its prompt is {asked.prompt!r:.80}: {_KEEP_STEADY}."
                yield f"pays again for {run}. {why}"

    def _was_finished(self, played: PlayedTurn) -> bool:
        stages = [section for section in played.path if section.iteration is None]
        if stages and stages[-1] in self.first.failed:  # it is meant to ask its agents afresh
            return False
        # Outside a stage nothing is resumed, so every response that has been paid for is lost.
        is_lost = not played.path and played in self.point.agents.responded
        return played.run_id in (self.first.succeeded if is_lost else self.point.succeeded)

    def _repeated_stages(self) -> Iterator[str]:
        before, after = self.first.done[: self.point.stages], self.first.done[self.point.stages :]
        too_many = Counter(self.trial.done) - Counter(after)
        new = [spot for spot in self.trial.visited if spot not in self.first.visited]
        for spot in () if self.first.is_race else before:
            renamed = [each for each in new if each[:-1] == spot[:-1]]
            if spot in too_many or (renamed and spot not in self.trial.visited):
                now = spot if spot in too_many else renamed[0]
                yield f"does {name_of(spot)} again. {self._why(spot, now)}"

    def _repeated_comments(self) -> Iterator[str]:
        posted = self.first.comments[: self.point.comments]
        due = Counter(comment.number for comment in self.first.comments[self.point.comments :])
        too_many = Counter(comment.number for comment in self.trial.comments) - due
        for number, body, spot in posted:
            if number in too_many and spot in [comment.spot for comment in self.trial.comments]:
                yield (
                    f"posts the comment {body!r:.80} on #{number} again. It is posted "
                    f"{where(spot)}: give it a stage of its own."
                )

    def _why(self, then: Spot, now: Spot) -> str:
        if new_jobs := [job for job in self.trial.jobs if job not in self.first.jobs]:
            return f"The job has another name this time, {new_jobs[0]!r}: {_KEEP_STEADY}."
        if not then:
            return "It is outside any stage or loop, so it is not saved: put it in a `stage`."
        if now and now != then:
            return f"Its name has changed from {name_of(then)} to {name_of(now)}: {_KEEP_STEADY}."
        return (
            f"What was saved for {name_of(then)} was not found. It must be beneath a flow with the "
            f"same job or store each time, and ask for the same: {_KEEP_STEADY}."
        )
