"""One run of the user's job: what it did, and the guard that keeps it inside the scratch folder."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import trio
from trio.lowlevel import Task

from ..._conversation.backend import Backend, Wrapper
from ..._conversation.records import (
    DoneAgain,
    FlowStarted,
    Record,
    RunEnded,
    RunStarted,
    Section,
    SectionStarted,
    StageEnded,
    current_reporter,
    observing,
)
from ..._tasks import Errand, errand_watcher
from ..._values.errors import Ok, UnsupportedFeature
from ..._values.outcomes import Cancelled, Success
from ..._workspace import GitHub, gh, overriding
from .._fake_backend import Director, FakeBackend, current_director
from .likeness import lines_of
from .scratch import Scratch
from .spots import Spot, spot_of
from .workspace import FakeStates, ScratchGitHub, WorkspaceFakes, commenting_through

T = TypeVar("T")

_FROM_OUTSIDE = (trio.Cancelled, KeyboardInterrupt, GeneratorExit)
_ONLY_IN_SCRATCH = "leave it out, or give a relative path inside the job"


class PostedComment(NamedTuple):
    number: int
    body: str
    spot: Spot


class Trial:
    """Runs the job once, in the scratch folder as it is, and takes note of what happens."""

    def __init__(self, scratch: Scratch, fake_states: FakeStates) -> None:
        self.value: object = None
        self.result = ""
        """The value as text, from before a later run could change it."""
        self.error: BaseException | None = None
        self.has_hung = False
        self.has_store = False
        self.jobs: list[str] = []
        self.done: list[Spot] = []
        """The stages that were done, and not skipped."""
        self.visited: list[Spot] = []
        self.failed: set[Section] = set()
        self.done_again: list[tuple[Spot, DoneAgain]] = []
        self.succeeded: set[str] = set()
        """The ids of the agents' runs that did."""
        self.comments: list[PostedComment] = []
        self.was_cancelled_in_part = False
        self.fakes = WorkspaceFakes(fake_states)
        self._scratch = scratch
        self._misuse: ValueError | None = None
        self._tasks: set[Task] = set()
        self._starters: dict[str, Task] = {}
        self._stack = contextlib.ExitStack()

    @property
    def is_parallel(self) -> bool:
        """Whether its stages, cycles and runs were begun by more than one task."""
        return len(self._tasks) > 1

    @property
    def is_race(self) -> bool:
        return self.is_parallel and self.was_cancelled_in_part

    @property
    def finishers(self) -> int:
        """The most tasks of one nursery that each had an agent succeed."""
        tasks = {self._starters[run_id] for run_id in self.succeeded}
        return max(Counter(task.parent_nursery for task in tasks).values(), default=0)

    async def run(
        self, job: Callable[[], Awaitable[object]], director: Director, patience: float
    ) -> None:
        """Run it to its end. Raises `ValueError` if it reaches for something real."""
        with self._stack as stack:
            stack.enter_context(overriding(gh=ScratchGitHub() if type(gh()) is GitHub else None))
            self._adopt_fakes()
            stack.enter_context(observing(self._observe))
            stack.enter_context(_setting(current_director, director))
            stack.enter_context(_setting(errand_watcher, self._around_errand))
            with _move_on_after_real(patience) as scope:
                try:
                    self.value = await job()
                except BaseException as error:  # noqa: ASYNC103  # a cancellation is passed on
                    # A job may also fail by `sys.exit` or `pytest.fail`, which are no `Exception`.
                    if BaseExceptionGroup("", [error]).subgroup(_FROM_OUTSIDE):
                        raise
                    self.error = error
        self.has_hung = scope.cancelled_caught
        self.result = "\n".join(lines_of(self.value))
        if self._misuse is not None:
            raise self._misuse

    def _observe(self, record: Record) -> None:
        spot = spot_of(record.path)
        match record.what:
            case FlowStarted(job=job):
                self.jobs += [] if job is None else [job]
                self._adopt_fakes()
            case SectionStarted():
                self.visited.append(spot)
                self._tasks.add(trio.lowlevel.current_task())
            case StageEnded("done"):
                self.done.append(spot)
            case StageEnded("failed"):
                self.failed.add(record.path[-1])
            case DoneAgain() as again:
                self.done_again.append((spot, again))
            case RunStarted(conversation) as started:
                self._starters[conversation.run_id] = task = trio.lowlevel.current_task()
                self._tasks.add(task)
                self._admit_run(started)
            case RunEnded(conversation):
                self.was_cancelled_in_part |= isinstance(conversation.outcome, Cancelled)
                if isinstance(conversation.outcome, Success):
                    self.succeeded.add(conversation.run_id)
        error = getattr(record.what, "error", None)
        self.was_cancelled_in_part |= isinstance(error, trio.Cancelled | Cancelled)

    @contextlib.asynccontextmanager
    async def _around_errand(self, errand: Errand) -> AsyncIterator[None]:
        if (problem := self._objection_to(errand)) is not None:
            raise self._note_misuse(problem)
        self.has_store |= errand.kind in ("store", "save")
        try:
            yield
        except trio.Cancelled:
            # The loser of a race may get no further than its worktree, and so leave no record.
            task = trio.lowlevel.current_task()
            if not task.name.endswith(" saver"):  # those are cancelled as a matter of course
                self.was_cancelled_in_part = True
                self._tasks.add(task)
            raise

    def _objection_to(self, errand: Errand) -> str | None:
        place = errand.place
        if errand.kind == "program" and os.path.basename(errand.details[0]) == "gh":
            return "the job runs the real gh; use gh(), and override each method that a fake needs"
        if errand.kind == "save" and not (place and self._scratch.holds(place) and _exists(place)):
            return (
                f"the store at {place} cannot be put back to a cut; use flow(job=...), or open a "
                "built-in store at a relative path inside the job"
            )
        return None if place is None else self._objection_to_place(place)

    def _objection_to_place(self, place: str | os.PathLike[str]) -> str | None:
        # Beneath the null device is where a worktree that could not be made puts its block.
        if self._scratch.holds(place) or os.fspath(place).startswith(os.devnull):
            return None
        return f"the job works at {place}, outside the scratch repository; {_ONLY_IN_SCRATCH}"

    def _admit_run(self, started: RunStarted) -> None:
        problem = self._objection_to_place(started.options.cwd)
        if not _is_fake(started.backend):
            problem = f"the job runs the {started.conversation.backend} backend; use a FakeBackend"
        if problem is not None:
            started.refuse(UnsupportedFeature("check_flow", str(self._note_misuse(problem))))

    def _note_misuse(self, problem: str) -> ValueError:
        self._misuse = self._misuse or ValueError(problem)
        return ValueError(problem)

    def _adopt_fakes(self) -> None:
        for fake in self.fakes.adopt_new():
            if isinstance(fake, GitHub):
                self._stack.enter_context(commenting_through(fake, self._post))

    async def _post(self, post: Callable[..., Awaitable[Any]], number: int, body: str) -> Any:
        if isinstance(posted := await post(number, body), Ok):
            self.comments.append(PostedComment(number, body, spot_of(current_reporter().path)))
        return posted


def _exists(place: str | os.PathLike[str]) -> bool:
    """Whether a store's place is on disk. That of a storage in memory is only a name."""
    return os.path.isabs(place) and os.path.isdir(os.path.dirname(place))


def _is_fake(backend: object) -> bool:
    if not isinstance(backend, Wrapper):
        return isinstance(backend, FakeBackend)
    inside: list[Backend] = []

    def note(inner: Backend) -> Backend:
        inside.append(inner)
        return inner

    backend._with_each_inner(note)
    return all(map(_is_fake, inside))


@contextlib.contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def _move_on_after_real(seconds: float) -> Iterator[trio.CancelScope]:
    """A deadline on Trio's clock would be one more for an autojump clock to jump to."""
    token = trio.lowlevel.current_trio_token()
    with trio.CancelScope() as scope:
        wait = min(seconds, threading.TIMEOUT_MAX)
        timer = threading.Timer(wait, token.run_sync_soon, [scope.cancel])
        timer.start()
        try:
            yield scope
        finally:
            timer.cancel()
            timer.join()
