"""`serve`: reads the sources, and runs the jobs of the queue in order.

Each source has a task that saves its triggers. One task starts the oldest waiting job whenever
there is room, each running job has a task, and one more prunes. They wait for each other through
the backlog, which wakes them all at any change.
"""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path

import trio

from .._flows.flows import place_of_job
from .._flows.history.folders import JobFolder
from .._flows.jobs import forget_job
from .._logs import logger
from .._tasks import in_thread, open_plain_nursery, require_trio
from .._values.ambient import resolve_directory
from .._values.arguments import require_count, require_function, require_text, string_list
from .._values.errors import FileSystemError, OrcaError
from ._attempt import JobAttempt, TriggerHandler
from ._intake import Backlog, Intake
from ._queue import JobQueue, QueuedJob
from ._triggers import Trigger


@trio.lowlevel.enable_ki_protection
async def serve(
    handler: Callable[[Trigger], Awaitable[object]],
    *sources: AsyncIterable[Trigger],
    name: str,
    limit: int = 1,
    backlog: int = 1000,
    retry: Iterable[str] = (),
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Run `await handler(trigger)` once for each key that the sources give, each as a job.

    A trigger is on disk before its source is asked for the next, so a generator may acknowledge it
    after its `yield`. Each job is a `flow(job="NAME/KEY")` inside whatever flow is around this
    call. A job that fails stops no other. After a kill or a cancellation, the next `serve` carries
    on with all that was unfinished, so a handler should bear repeating and keep its work in stages.

    It returns once every source has ended and the queue is empty. With `nursery.start`, it has
    started when the sources are being read.

    Args:
        handler: An async function. Its job fails if it raises, or gives an `Err`, `Failed`,
            `Cancelled` or a loop that did not converge.
        *sources: Async iterables of `Trigger`. They share one set of keys, and a key is remembered
            for 30 days after its job ended or it last came.
        name: The service's name, which like a job's belongs to the current repository.
        limit: How many jobs may run at once. They start in the order of arrival.
        backlog: How many jobs may wait. Beyond that, sources are held up, and webhooks answer 503.
        retry: Failed jobs to run again, by the names that `orca-trio jobs` shows. They keep their
            finished stages.
        task_status: For `nursery.start`.

    Raises:
        FileSystemError: If this service is running already, or its queue cannot be read or written.
        Exception: Whatever a source raises. Running jobs are cancelled first, and stay queued.

    Example:
        async def handle(trigger: Trigger) -> object:
            return await stage("triage", agent.run, "Triage the new issues.")

        await serve(handle, cron("0 3 * * *"), name="triage", limit=4)
    """
    require_trio()
    require_function("handler", handler)
    require_text("name", name)
    require_count("limit", limit)
    require_count("backlog", backlog)
    retried = string_list("retry", retry)
    for source in sources:
        if not isinstance(source, AsyncIterable):
            raise TypeError(f"a source must be an async iterable, not {type(source).__name__}")
    repository = await in_thread(place_of_job)
    queue = await in_thread(JobQueue, name, repository)
    service = _Service(handler, Backlog(name, queue, backlog), repository, limit)
    trio.lowlevel.add_instrument(queue.traces)
    try:
        await service.load(retried)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(queue.traces.keep_clues_fresh, name="orca_trio clues")
            await service.run(sources, task_status.started)
            nursery.cancel_scope.cancel()
    finally:
        trio.lowlevel.remove_instrument(queue.traces)
        with trio.CancelScope(shield=True):
            await _close(queue, service.culprit)


async def _close(queue: JobQueue, culprit: int) -> None:
    try:
        await in_thread(queue.close, culprit)
    except FileSystemError as error:  # the next start puts the jobs back, so nothing is lost
        logger.warning("could not close the queue: %s", error)


class _Service:
    """One call of `serve`."""

    def __init__(
        self, handler: TriggerHandler, backlog: Backlog, repository: Path, limit: int
    ) -> None:
        self.culprit = 0
        """The number of the job that has raised something like `SystemExit`."""
        self._handler, self._backlog, self._queue = handler, backlog, backlog.queue
        self._directory, self._repository, self._limit = resolve_directory(), repository, limit
        self._open_sources = 0
        self._running: set[QueuedJob] = set()
        self._may_prune, self._is_over = True, False
        self._unprunable: set[str] = set()
        """The jobs that are left for the next start to prune, so that each is logged once."""

    async def load(self, retried: Iterable[str]) -> None:
        for name in retried:
            if not (name.isascii() and await self._backlog.call(self._queue.retry, name)):
                logger.warning("there is no failed job %r to retry", name)
        self._backlog.waiting = await self._backlog.call(self._queue.count_waiting)

    @trio.lowlevel.enable_ki_protection
    async def run(
        self, sources: Iterable[AsyncIterable[Trigger]], started: Callable[[], object]
    ) -> None:
        async with open_plain_nursery() as nursery:
            for source in sources:
                await nursery.start(self._read, source, name="orca_trio source")
            started()
            nursery.start_soon(self._keep_pruning, name="orca_trio pruning")
            await self._dispatch(nursery)
            self._is_over = True
            self._backlog.announce()

    async def _read(
        self, source: AsyncIterable[Trigger], task_status: trio.TaskStatus[None]
    ) -> None:
        self._open_sources += 1
        await Intake(self._backlog).read(source, task_status.started)
        self._open_sources -= 1
        self._backlog.announce()

    async def _dispatch(self, nursery: trio.Nursery) -> None:
        """Start jobs until there can be no more, and the last has ended."""
        backlog, turn = self._backlog, trio.Event()
        turn.set()
        while True:
            await backlog.until(
                lambda: backlog.waiting or not (self._open_sources or self._running)
            )
            if not backlog.waiting:
                return
            job = await backlog.call(self._queue.first_waiting)
            await backlog.until(partial(self._has_room_for, job))
            await backlog.call(self._queue.start, job)
            self._note_running(self._running | {job})
            backlog.waiting -= 1
            backlog.announce()
            attempt = JobAttempt(job, backlog, turn)
            nursery.start_soon(self._see_through, attempt, name=f"orca_trio job {job.name}")
            turn = attempt.has_begun

    def _has_room_for(self, job: QueuedJob) -> bool:
        alone = job.runs_alone or any(other.runs_alone for other in self._running)
        return len(self._running) < (1 if alone else self._limit)

    async def _see_through(self, attempt: JobAttempt) -> None:
        job = attempt.job
        try:
            with attempt.cancel_scope:
                failure = await attempt.run(self._handler, self._directory, self._repository)
                if failure is not None:
                    logger.warning("the job %s failed: %r", job.name, failure)
                await self._backlog.call(self._queue.end, job, failure is not None)
        except BaseException as error:
            if _ends_the_program(error):
                self.culprit = job.number
            raise
        self._note_running(self._running - {job})
        self._may_prune = True
        self._backlog.announce()

    def _note_running(self, jobs: set[QueuedJob]) -> None:
        self._running = jobs
        self._queue.traces.seeks_clues = any(job.deaths for job in jobs)

    async def _keep_pruning(self) -> None:
        backlog = self._backlog
        while self._may_prune:
            self._may_prune = False
            for name in await backlog.call(self._queue.prunable):
                if await self._forget(name):
                    await backlog.call(self._queue.remember_only, name)
            await backlog.call(self._queue.drop_old_keys)
            await backlog.until(lambda: self._may_prune or self._is_over)

    async def _forget(self, name: str) -> bool:
        if name in self._unprunable:
            return False
        try:
            checkouts, _ = await forget_job(JobFolder.of(name, self._repository))
        except OrcaError as error:
            logger.warning("could not prune the job %s: %s", name, error)
            self._unprunable.add(name)
            return False
        for checkout in checkouts:
            logger.warning("the job %s is pruned, and its unsaved work stays in %s", name, checkout)
        return True


def _ends_the_program(error: BaseException) -> bool:
    """Whether a job has raised something like `SystemExit`, and was not merely interrupted."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(_ends_the_program, error.exceptions))
    return not isinstance(error, Exception | trio.Cancelled | KeyboardInterrupt)
