"""Where a rule gets its backends, and what has been learnt of them so far.

A *trial* makes one backend, which acts out one scenario in a Trio run of its own under a watchdog,
and gives it to a function of the rule's. Once that has returned, no task or process may be left.
A rule may hold several trials and compare them. What many rules need to know, such as whether there
is an agent's process at all, is found out by the first to ask, and kept.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Awaitable, Callable, Collection, Set
from pathlib import Path
from typing import Any, Generic, TypeVar

import attrs
import trio

from ..._conversation.backend import Backend
from ..._tasks import in_thread, open_plain_nursery
from ..._values.events import ToolCall
from .evidence import RunEvidence
from .footprints import Footprints, Mischief, kill_descendants
from .harness import LINGER_SECONDS, Harness
from .relay import begins_the_text
from .scenario import FurtherKind, MakeBackend, Scenario, Unchecked, Violation, require, skip_unless
from .spy import LeakFinder
from .watchdog import Watchdog

T = TypeVar("T")

# A busy machine or a first import makes a step slow once; code that blocks does so every time.
_ATTEMPTS_WHEN_SLOW = 3
_TASK_EXIT_SECONDS = 1.0  # a factory's server may need a moment to notice that its client has left
_NOTICE_SECONDS = 10.0


@attrs.frozen
class BackendTrial(Generic[T]):
    """A scenario, what to do with a backend that acts it out, and what is put in its way."""

    scenario: Scenario
    body: Callable[[Harness], Awaitable[T]]
    mischief: Mischief | None = None
    hidden: Collection[str] = ()
    """The names of the programs that are to seem missing."""


@attrs.frozen
class BackendSurvey:
    """What kind of backend it is."""

    backend: Backend
    """The one that was looked at, for its declarations."""
    programs: Set[str]
    """The names of the programs that it started and that are running while the agent stalls."""
    is_relayed: bool
    """Whether a relay can stand in front of that program."""
    speaks_json: bool
    """Whether the agent's text comes in lines of JSON on that program's stdout."""
    stalled: RunEvidence

    @property
    def has_agent(self) -> bool:
        """Whether its agent is a program that it starts."""
        return bool(self.programs)


@attrs.frozen
class ToolRun:
    """A run in which the agent was given a command."""

    evidence: RunEvidence
    ran: bool
    """Whether the command really ran."""

    @property
    def seems_to_be_a_command(self) -> bool:
        """Whether the call is one that needs permission, even if the agent only acts it out."""
        calls = [event for event in self.evidence.trace.events if isinstance(event, ToolCall)]
        return self.ran or any(each.kind == "shell" or "command" in each.input for each in calls)


@attrs.define(eq=False)
class Bench:
    """Holds the trials of one `check_backend`."""

    _make_backend: MakeBackend
    _patience: float
    scenarios: Set[str]
    """The further kinds that the factory can act out."""
    _folder: Path
    backend: Backend | None = attrs.field(init=False, default=None)
    """The latest that the factory gave."""
    bodies_held: set[object] = attrs.field(init=False, factory=set)
    """The `body` of each trial so far."""
    suspects: list[BackendTrial[Any]] = attrs.field(init=False, factory=list)
    """The trials after which a descriptor or a temporary file was left, perhaps only by chance."""
    _writes_only_in_cwd: bool = attrs.field(init=False, default=False)
    _survey: BackendSurvey | None = attrs.field(init=False, default=None)
    _answer: RunEvidence | None = attrs.field(init=False, default=None)
    _tool_run: ToolRun | None = attrs.field(init=False, default=None)

    @property
    def seconds_to_notice(self) -> float:
        """How long an adapter has for what should take it no time, such as reading a pipe."""
        return min(_NOTICE_SECONDS, self._patience / 2)

    def skip_unless_offered(self, kind: FurtherKind, why: str) -> None:
        """Leave the rule unchecked unless the factory acts out this further kind."""
        skip_unless(kind in self.scenarios, f'{why}; opt in to the scenario "{kind}"')

    async def new_folder(self) -> Path:
        """An empty folder, which lasts as long as the check."""
        await in_thread((folder := self._folder / os.urandom(4).hex()).mkdir)
        return folder

    async def writable_folder(self) -> tuple[Path, dict[str, Any]]:
        """An empty folder, and the options with which a command may write there."""
        await self.plain_tool_run()
        folder = await self.new_folder()
        return folder, {"cwd": folder} if self._writes_only_in_cwd else {}

    # What is found out once

    async def survey(self) -> BackendSurvey:
        """Look at the backend while its agent stalls."""

        async def look(harness: Harness) -> BackendSurvey:
            probe = harness.probe()
            await harness.until_stalled(probe.conversation)
            agents = harness.footprints.running()
            stalled = await probe.cancel()
            await in_thread(lambda: kill_descendants(agents, and_themselves=False))
            is_relayed = bool(agents) and any(launch.log for launch in stalled.launches)
            # A header that gives a message's length would be made wrong by any change.
            is_framed = b"content-length:" in stalled.stdout.lower()
            has_text = begins_the_text(stalled.messages, harness.scenario.text)
            speaks_json = is_relayed and has_text and not is_framed
            programs = {harness.footprints.processes[each].program for each in agents}
            return BackendSurvey(harness.backend.inner, programs, is_relayed, speaks_json, stalled)

        if self._survey is None:
            self._survey = await self.hold(BackendTrial(Scenario("stall"), look, Mischief()))
        return self._survey

    async def plain_answer(self) -> RunEvidence:
        """A run of the `answer` scenario with nothing special about it."""
        self._answer = self._answer or await self.run(Scenario("answer"))
        return self._answer

    async def plain_tool_run(self) -> ToolRun:
        """The same for the `tool` scenario."""
        if self._tool_run is None:
            # A factory may need its own `cwd`, so that is replaced only if a command calls for it.
            supports, folder = (await self.survey()).backend.supports, await self.new_folder()
            self._writes_only_in_cwd = "cwd" in supports and "sandbox" in supports
            place = {"cwd": folder} if self._writes_only_in_cwd else {}
            self._tool_run = await self._touch_in(folder, None, place)
            if "cwd" in supports and not (self._tool_run.ran or place):
                again = await self._touch_in(folder, None, {"cwd": folder})
                if again.ran:
                    self._tool_run, self._writes_only_in_cwd = again, True
        return self._tool_run

    # Trials

    async def run(
        self,
        scenario: Scenario,
        mischief: Mischief | None = None,
        *,
        hang: str = "the run hangs",
        **options: Any,
    ) -> RunEvidence:
        """A trial of one run. The options are those of `Harness.probe`."""
        return await self.watch(
            scenario, lambda harness: harness.probe(**options).evidence(hang), mischief
        )

    async def run_command(self, *, then: str | None = None, **options: Any) -> ToolRun:
        """A trial of one run, whose command makes a file, and `then` runs this shell line."""
        folder, place = await self.writable_folder()
        return await self._touch_in(folder, then, place | options)

    async def _touch_in(self, folder: Path, then: str | None, options: dict[str, Any]) -> ToolRun:
        command = shlex.join(["touch", str(folder / "ran")])
        command = command if then is None else in_a_shell(f"{command}; {then}")
        evidence = await self.run(Scenario("tool", command=command), **options)
        return ToolRun(evidence, await in_thread((folder / "ran").exists))

    async def watch(
        self,
        scenario: Scenario,
        body: Callable[[Harness], Awaitable[T]],
        mischief: Mischief | None = None,
    ) -> T:
        """A trial with a relay in front of the agent, if there is one."""
        is_relayed = (await self.survey()).is_relayed
        return await self.hold(
            BackendTrial(scenario, body, mischief or Mischief() if is_relayed else None)
        )

    async def hold(self, trial: BackendTrial[T]) -> T:
        """Hold a trial, and give what its body returns, or raise what went wrong."""
        return (await self._hold_once(trial))[0]

    async def hold_timed(self, trial: BackendTrial[None]) -> None:
        """Hold a trial, in which the backend must not block the event loop either."""
        for _ in range(_ATTEMPTS_WHEN_SLOW):
            if (slow_step := (await self._hold_once(trial))[1]) is None:
                return
        raise Violation(f"it blocks the event loop: {slow_step}")

    async def _hold_once(self, trial: BackendTrial[T]) -> tuple[T, str | None]:
        watchdog, leaks = Watchdog(self._patience), LeakFinder()
        footprints = Footprints(self._folder, trial.scenario.text, trial.mischief, trial.hidden)
        results: list[T] = []
        self.bodies_held.add(trial.body)

        async def main() -> None:
            watchdog.expect(lambda: "make_backend's block does not open")
            async with (
                self._make_backend(trial.scenario) as backend,
                open_plain_nursery() as nursery,
            ):
                try:
                    spy, self.backend = leaks.spy_on(backend), backend
                    harness = Harness(trial.scenario, spy, watchdog, footprints, nursery)
                    results.append(await self._with_leaks_found(trial, harness, leaks))
                except Exception as error:
                    watchdog.fail(error)
                    raise
                watchdog.expect(lambda: "make_backend's block does not close")

        try:
            await watchdog.run(main)
        finally:
            if not results:  # otherwise it has been shown that there are none
                with trio.CancelScope(shield=True):
                    await in_thread(leaks.kill_marked)
        if isinstance(failure := watchdog.failure, Violation | Unchecked):
            raise failure
        if failure is not None:
            raise Violation(repr(failure)) from failure
        return results[0], watchdog.slow_step

    async def _with_leaks_found(
        self, trial: BackendTrial[T], harness: Harness, leaks: LeakFinder
    ) -> T:
        watchdog = harness.watchdog
        watchdog.grace = min(watchdog.grace, harness.seconds_to_stop)
        leaks.take_stock()
        descriptors = count_descriptors()
        await trio.lowlevel.checkpoint()
        watchdog.slow_step = None  # setting up is not the adapter's doing
        with harness.footprints.noting():
            result = await trial.body(harness)
        await trio.sleep(LINGER_SECONDS)
        started = None if harness.footprints.has_forked else harness.footprints.running()
        await in_thread(leaks.require_no_process, started)
        with trio.move_on_after(min(_TASK_EXIT_SECONDS, harness.timeouts.cleanup)):
            while leaks.new_tasks():  # noqa: ASYNC110  # they are not ours to wait on
                await trio.sleep(LINGER_SECONDS)
        harness.judge_again()
        require(not leaks.new_tasks(), f"it leaks a task: {', '.join(leaks.new_tasks())}")
        files = await in_thread(files_left, harness)
        if files or count_descriptors() > descriptors:
            self.suspects.append(trial)
        return result


def in_a_shell(script: str) -> str:
    """A command of plain words, which works even for an agent that splits it by itself."""
    return shlex.join(["sh", "-c", script])


def count_descriptors() -> int:
    """How many the host has open."""
    return len(os.listdir("/dev/fd"))


def files_left(harness: Harness) -> set[str]:
    """The backend's temporary files that are still there, less those of sessions. This blocks."""
    conversations = (trace.conversation for trace in harness.backend.traces.values())
    sessions = [each.session_id for each in conversations if each and each.session_id]
    kept = sessions if "resume" in harness.backend.supports else []
    left = filter(os.path.lexists, list(harness.footprints.temporary))
    return {path for path in left if not any(id in os.path.basename(path) for id in kept)}
