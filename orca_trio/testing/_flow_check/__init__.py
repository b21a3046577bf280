"""`check_flow`: shows that a flow carries on rightly after a kill at any point.

`cuts` runs the job once, and keeps what a kill at each point would leave. The job is then run again
from each of those, with its fakes directed by `agents` and `workspace`. `faults` looks for work
that was repeated, and `comparing` for an ending that differs.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping

import attrs
import trio

from ..._flows.scopes import current_scope
from ..._tasks import errand_watcher, in_thread, require_trio, without_clock_jumps
from ..._values.arguments import require_function, require_positive
from .agents import RerunDirector
from .comparing import RERUN_ADVICE, Aspects, Yardstick, prompts_of
from .cuts import KillPoint, UnbrokenTrial
from .faults import Rerun
from .likeness import Describer
from .scratch import Scratch, open_scratch
from .trials import Trial

_THE_END = "after the job has ended"
_SAVES_NOTHING = (
    "the flow saves nothing, so a kill would lose all its work. Give it a name with "
    "`flow(job=...)`, and do its work in stages or loops."
)
_POLL_SECONDS = 0.05

_owns_the_process = threading.Lock()


@attrs.frozen
class FlowReport:
    """What `check_flow` tried. `str` of it gives a line for each point."""

    points: tuple[str, ...]
    """Where the flow was cut, in order. The last is after its end, unless a loop was stuck."""
    result: object
    """What the unbroken run returned. Check it: a flow that always fails does so reliably."""
    not_compared: tuple[str, ...] = ()
    """What may differ without a kill too, such as a file with a time in it, or a race's winner."""

    def __str__(self) -> str:
        lines = [f"the flow carried on after each of {len(self.points)} cuts:"]
        lines += [f"  {number}. {point}" for number, point in enumerate(self.points, 1)]
        return "\n".join([*lines, *(f"not compared: {name}" for name in self.not_compared)])


async def check_flow(
    job: Callable[[], Awaitable[object]],
    *,
    files: Mapping[str, str | bytes] | None = None,
    patience: float = 120,
) -> FlowReport:
    """Check that a flow, killed at any point and run again, ends as if it had not been killed.

    This runs `job` in a scratch repository, and keeps what a kill would leave at each point where
    something is saved or paid for, and at the end. It then runs `job` again from each of those.
    No rerun may repeat a finished run of an agent, a stage or a comment. Each must give the first
    run's result, prompts, files and branches. Hashes, ids, usage and ignored files may differ.

    The agents must be `FakeBackend`s, made inside `job` or outside. Like real ones, they keep their
    sessions over a kill, and give the same reply to the same prompt. `gh()` is a stand-in, unless
    the flow has a fake of its own. The repository is on `main`, and has an `origin` to push to.

    Meanwhile the whole process has the scratch repository as its directory, and a scratch state
    folder. So checks take turns, and nothing else should run beside one.

    Args:
        job: An async function of no arguments that runs the flow. A kill loses all memory, so it
            should make its variables anew each time.
        files: The repository's first commit, as contents by path. By default it is empty.
        patience: The real seconds that each run of `job` may take.

    Returns:
        A report of the points.

    Raises:
        AssertionError: If a rerun goes wrong, with the point and the cause, or if the flow saves
            nothing. An exception from the unbroken run is passed on as it is.
        ValueError: If the job reaches for a real agent, the real `gh`, or a directory or a store
            outside the scratch repository. It is stopped before it can use them.
        RuntimeError: If this is called beneath a flow that has a job or a store.

    Example:
        async def job():
            agent = FakeBackend("a plan", WriteFile("parser.py", "..."))
            return await build_feature(agent, "Add a parser")

        report = await check_flow(job, files={"README.md": "A project."})
        assert isinstance(report.result, Ok)
    """
    require_trio()
    require_function("job", job)
    require_positive("patience", patience)
    if current_scope().store is not None or errand_watcher.get() is not None:
        raise RuntimeError("call check_flow outside the flow, and open that inside the job")
    async with _alone_in_the_process():
        with open_scratch() as scratch:
            await in_thread(scratch.furnish, files or {})
            return await _FlowCheck(job, scratch, patience).run()


@contextlib.asynccontextmanager
async def _alone_in_the_process() -> AsyncIterator[None]:
    while not _owns_the_process.acquire(blocking=False):  # its holder may be in another thread
        with without_clock_jumps(ticking=True):
            await trio.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        _owns_the_process.release()


class _FlowCheck:
    """One call of `check_flow`."""

    def __init__(
        self, job: Callable[[], Awaitable[object]], scratch: Scratch, patience: float
    ) -> None:
        self._job, self._scratch, self._patience = job, scratch, patience
        self._describer = Describer(scratch)
        self._first = UnbrokenTrial(scratch)
        self._start = self._first.point_here("before its start")

    async def run(self) -> FlowReport:
        first = self._first
        await self._run_unbroken()
        ended_at = time.time()
        points = [*first.points, *([] if first.stuck_loop else [first.point_here(_THE_END)])]
        aspects = {**prompts_of(first.director.turns), **await self._aspects_after(first)}
        yardstick = Yardstick(aspects, self._run_unbroken_again, is_parallel=first.is_parallel)
        for number, point in enumerate(points, 1):
            if point is points[-1]:  # a time in a name shows only once the second has changed
                await in_thread(time.sleep, max(0, min(1, int(ended_at) + 1 - time.time())))
            await self._check_point(point, f"point {number} of {len(points)}", yardstick)
        if not first.has_saved_work:
            failure = f"the flow saves nothing, as no stage succeeds; it gives {first.value!r:.300}"
            raise AssertionError(failure if first.failed else _SAVES_NOTHING)
        if loop := first.stuck_loop:
            unchecked = f"all after the loop {loop!r} is stuck, as a rerun goes on with it"
            yardstick.not_compared.add(unchecked)
        names = tuple(point.name for point in points)
        return FlowReport(names, first.value, tuple(sorted(yardstick.not_compared)))

    async def _check_point(self, point: KillPoint, number: str, yardstick: Yardstick) -> None:
        rerun = await self._rerun(point)
        if (fault := await self._fault_of(rerun, yardstick)) is not None:
            message = f"cut {point.name} ({number}), the rerun {fault}"
            raise AssertionError(message) from rerun.trial.error

    async def _run_unbroken(self) -> None:
        first = self._first
        await in_thread(self._scratch.restore, self._start.disk)
        await first.run(self._job, first.director, self._patience)
        if first.error is not None:
            raise first.error
        if first.has_hung:
            raise AssertionError(f"the unbroken run {self._hangs()}")
        if not first.has_store:
            raise AssertionError(_SAVES_NOTHING)

    async def _run_unbroken_again(self) -> Aspects:
        rerun = await self._rerun(self._start)
        if rerun.trial.error is not None or rerun.trial.has_hung:
            raise AssertionError(
                "a second unbroken run fails, so the job keeps something from one call to the "
                "next; make its variables inside it"
            ) from rerun.trial.error
        return {**prompts_of(rerun.director.turns), **await self._aspects_after(rerun.trial)}

    async def _rerun(self, point: KillPoint) -> Rerun:
        first = self._first
        await in_thread(self._scratch.restore, point.disk)
        trial = Trial(self._scratch, {**first.fakes.at_first, **point.fakes})
        agents, finished = point.agents, point.succeeded
        director = RerunDirector(first.director, agents, finished, is_race=first.is_race)
        with self._keeping_fakes_as_they_are():
            await trial.run(self._job, director, self._patience)
        return Rerun(first, point, trial, director)

    @contextlib.contextmanager
    def _keeping_fakes_as_they_are(self) -> Iterator[None]:
        """The test may go on to look at fakes of its own, and should see the unbroken run there."""
        calls = {fake: list(fake.calls) for fake in self._first.director.names}
        states = self._first.fakes.states()
        try:
            yield
        finally:
            self._first.fakes.put_back(states)
            for fake, earlier in calls.items():
                fake.calls[:] = earlier

    async def _fault_of(self, rerun: Rerun, yardstick: Yardstick) -> str | None:
        if (repeat := next(rerun.repeats(), None)) is not None:
            return repeat
        if rerun.trial.has_hung:
            return self._hangs()
        if (error := rerun.trial.error) is not None:
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            return f"raises {type(error).__name__}: {error}\n{RERUN_ADVICE}"
        # Work that was under way may rightly ask for something else, as its tree has moved on.
        begun = {turn.spot for turn in rerun.point.agents.begun}
        fresh = [turn for turn in rerun.director.turns if turn.spot not in begun]
        if self._first.is_race or rerun.trial.is_race:  # how far a loser gets is down to chance
            fresh = []
        found = {**prompts_of(fresh), **await self._aspects_after(rerun.trial)}
        return await yardstick.difference(found, excused=rerun.may_have_another_winner)

    async def _aspects_after(self, trial: Trial) -> Aspects:
        return await in_thread(self._describer.aspects, trial.result)

    def _hangs(self) -> str:
        return (
            f"has not ended after {self._patience:g} s. If it is only slow, raise `patience`, or "
            "use an autojump clock."
        )
