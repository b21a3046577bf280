"""The unbroken run, which keeps for each point all that a kill at that point would leave.

Nothing is really killed. At each point the scratch folder is copied, together with what the fakes
know, and the run goes on. A rerun from such a copy has had no help from any `finally` block.

A copy must not catch git or a store halfway. So a cut closes the gate that each errand has to pass,
waits for the errands that are under way, takes its copy without a checkpoint, and opens the gate.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import attrs
import trio
from trio.lowlevel import Task

from ..._conversation.records import (
    CycleEnded,
    LoopStopped,
    Record,
    RunEnded,
    RunEvents,
    RunStarted,
    SectionStarted,
    StageEnded,
    current_reporter,
)
from ..._tasks import Errand
from ..._values.events import ToolCall, ToolResult
from .._fake_player import ScriptItem
from .._steps import Answer, Say
from .agents import AgentsAtCut, FirstDirector
from .scratch import DiskImage, Scratch, are_alike
from .spots import Spot, name_of, spot_of, where
from .trials import Trial
from .workspace import FakeStates

# A command may run for ever, and a kill would catch it halfway too. Git and threads do end.
_COMMAND_SECONDS = 2
_OTHER_ERRAND_SECONDS = 60
_PASSES_TO_BEGIN_A_SAVE = 4
_GIT_WRITES = ("branch", "checkout", "commit", "merge", "push")
# The notes that follow each response of an agent. That has its cut, and each cut costs a rerun.
_PARTS_OF_A_RESPONSE = {"run", "flow-usage", "nested-flow-usage", "loop-usage"}
# The notes that hold none of the flow's work.
_BOOKKEEPING = {
    "origin": "the state of the tree",
    "undone": "the state of the tree",
    "protected": "the state of the protected files",
    "orca_trio/worktrees": "the place of the worktrees",
}


@attrs.frozen
class KillPoint:
    """What a kill at one point leaves."""

    name: str
    disk: DiskImage
    agents: AgentsAtCut
    fakes: FakeStates
    succeeded: frozenset[str]
    stages: int
    """How many of the unbroken run's stages had been done, and below, its comments and steps."""
    comments: int
    responses: int


class UnbrokenTrial(Trial):
    """The first run of the job."""

    def __init__(self, scratch: Scratch) -> None:
        super().__init__(scratch, {})
        self.director = FirstDirector(self._on_response)
        self.points: list[KillPoint] = []
        self.has_saved_work = False
        self.stuck_loop: str | None = None
        """The first loop that stopped as stuck. A rerun rightly goes on with it, so cuts end."""
        self._gate = trio.Lock()
        self._under_way: dict[Task, tuple[float, trio.Event]] = {}
        self._responses = 0
        self._python_calls: set[tuple[str | None, str]] = set()
        self._unsaved_comments: set[Spot] = set()

    def point_here(self, name: str) -> KillPoint:
        """What a kill at this instant would leave."""
        return KillPoint(
            name,
            self._scratch.take_image(),
            self.director.as_it_stands(),
            self.fakes.states(),
            frozenset(self.succeeded),
            len(self.done),
            len(self.comments),
            self._responses,
        )

    async def _cut(self, when: str, *, names_its_spot: bool = False) -> None:
        spot = spot_of(current_reporter().path)
        name = when if names_its_spot or not spot else f"{when}, {where(spot)}"
        with trio.CancelScope(shield=True):
            async with self._gate:
                for deadline, ended in list(self._under_way.values()):
                    if self._may_cut():
                        with trio.move_on_at(deadline):
                            await ended.wait()
                if self._may_cut():
                    self._keep(self.point_here(name))

    def _may_cut(self) -> bool:
        """No flow can help repeating a tool that was running, or a comment that was just sent."""
        return not (self._python_calls or self._unsaved_comments or self.stuck_loop)

    def _keep(self, point: KillPoint) -> None:
        last = self.points[-1] if self.points else None
        if (
            last is not None
            and (last.responses, last.comments) == (point.responses, point.comments)
            and are_alike(last.disk, point.disk)
        ):
            # It is the same point, but more work may be known by now to have been finished.
            self.points[-1] = attrs.evolve(point, name=last.name, agents=last.agents)
        else:
            self.points.append(point)

    async def _on_response(self, step: ScriptItem | None) -> None:
        if step is None:
            # A real agent is slow enough for its session to be saved before its first response.
            for _ in range(_PASSES_TO_BEGIN_A_SAVE):
                await trio.lowlevel.checkpoint()
            await self._cut("as an agent starts")
        else:
            self._responses += 1
            what = "answer" if isinstance(step, str | Say | Answer) else type(step).__name__
            await self._cut(f"after an agent's {what}")

    @contextlib.asynccontextmanager
    async def _around_errand(self, errand: Errand) -> AsyncIterator[None]:
        async with super()._around_errand(errand):
            if trio.lowlevel.current_task() in self._under_way:  # it is a part of another
                yield
            elif errand.kind == "save" and _kind_of_note(errand) not in _PARTS_OF_A_RESPONSE:
                what = _what_is_saved(errand)
                if _kind_of_note(errand) not in _BOOKKEEPING:
                    self.has_saved_work = True
                    await self._cut(f"just before {what}", names_its_spot=True)
                async with self._through_gate(errand):
                    yield
                await self._cut(f"just after {what}", names_its_spot=True)
            else:
                async with self._through_gate(errand):
                    yield
                if (deed := _deed_of(errand)) is not None:
                    await self._cut(f"after {deed}")

    @contextlib.asynccontextmanager
    async def _through_gate(self, errand: Errand) -> AsyncIterator[None]:
        is_command = errand.kind == "shell" or (errand.kind == "program" and not _is_git(errand))
        seconds = _COMMAND_SECONDS if is_command else _OTHER_ERRAND_SECONDS
        task, ended = trio.lowlevel.current_task(), trio.Event()
        async with self._gate:
            self._under_way[task] = trio.current_time() + seconds, ended
        try:
            yield
        finally:
            del self._under_way[task]
            ended.set()

    async def _post(self, post: Callable[..., Awaitable[Any]], number: int, body: str) -> Any:
        self._go_on_after_comments(spot := spot_of(current_reporter().path))
        await self._cut(f"before a comment on #{number}")
        self._unsaved_comments.update([spot] if spot else [])
        posted = await super()._post(post, number, body)
        await self._cut(f"after a comment on #{number}")
        return posted

    def _go_on_after_comments(self, spot: Spot) -> None:
        """A stage that goes on after a comment could have put that in a stage of its own."""
        self._unsaved_comments -= {spot[:length] for length in range(len(spot) + 1)}

    def _observe(self, record: Record) -> None:
        super()._observe(record)
        spot = spot_of(record.path)
        match record.what:
            case RunStarted() | SectionStarted():
                self._go_on_after_comments(spot)
            case StageEnded() | CycleEnded():
                self._unsaved_comments.discard(spot)
            case LoopStopped(name, "stuck") if self.stuck_loop is None:
                self.stuck_loop = name
                del self.points[-1:]  # it was taken just after the loop had saved its ending
            case RunEvents(events=events):
                for event in events:
                    if isinstance(event, ToolCall) and event.kind == "python":
                        self._python_calls.add((record.run_id, event.id))
                    elif isinstance(event, ToolResult):
                        self._python_calls.discard((record.run_id, event.id))
            case RunEnded():
                self._python_calls = {c for c in self._python_calls if c[0] != record.run_id}


def _kind_of_note(errand: Errand) -> str:
    return next(iter(errand.details), "").partition(":")[0]


def _what_is_saved(errand: Errand) -> str:
    kind, spot = _kind_of_note(errand), spot_of(current_reporter().path)
    if kind == "stage-result":
        return f"{name_of(spot)} is saved"
    what = _BOOKKEEPING.get(kind, "a loop's progress" if kind == "loop" else "progress")
    return f"{what} is saved, {where(spot)}" if spot else f"{what} is saved"


def _is_git(errand: Errand) -> bool:
    return errand.details[0] == "git"


def _deed_of(errand: Errand) -> str | None:
    """What the errand did, if that is worth a cut. A fake's command is cut after as its step."""
    if errand.kind == "file":
        return f"a write of {os.path.basename(errand.place or '')}"
    if errand.kind != "program":
        return None
    words = [os.path.basename(errand.details[0]), *errand.details[1:]]
    if _is_git(errand):
        return f"`git {words[1]}`" if words[1:] and words[1] in _GIT_WRITES else None
    return f"`{' '.join(words):.60}`"
