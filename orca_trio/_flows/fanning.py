"""`fan_out`: many pieces of work, a few at a time, until enough have succeeded."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar, overload

import trio

from .._tasks import open_plain_nursery, require_trio
from .._values.arguments import require_count, require_function
from .._values.errors import Err, Ok, Result
from .._values.outcomes import Cancelled, Failed, Outcome, Success
from .results import succeeded

R = TypeVar("R", bound=Result[Any, Any] | Outcome[Any])

_NOT_NEEDED = Cancelled("enough others succeeded first")


@overload
async def fan_out(
    jobs: Iterable[Callable[[], Awaitable[R]]], *, limit: int = 8, first: None = None
) -> list[R]: ...
@overload
async def fan_out(
    jobs: Iterable[Callable[[], Awaitable[R]]], *, limit: int = 8, first: int
) -> list[R | Cancelled]: ...
async def fan_out(
    jobs: Iterable[Callable[[], Awaitable[Any]]], *, limit: int = 8, first: int | None = None
) -> list[Any]:
    """Run many jobs, a few at a time, and collect what they give.

    A job that fails does not disturb the others. One that raises cancels them, and its exception
    is raised here. Every job has finished cleaning up when this returns.

    Args:
        jobs: Async functions of no arguments, each of which gives a `Result` or an `Outcome`.
        limit: How many may run at once. They start in order.
        first: Cancel the rest once this many have succeeded. A loop that did not converge is no
            success. By default, every job runs to its end.

    Returns:
        One entry for each job, in the order of the jobs. Those that `first` made unnecessary are
        `Cancelled`, so there are never more than `first` successes.

    Raises:
        TypeError: If a job is not a function, or gives neither a `Result` nor an `Outcome`.
        ValueError: If `limit` or `first` is not above zero, or there are fewer jobs than `first`.

    Example:
        outcomes = await fan_out([partial(agent.run, task) for task in tasks], limit=4)
    """
    require_trio()
    jobs = list(jobs)
    _check(jobs, limit, first)
    results: list[Any] = [_NOT_NEEDED] * len(jobs)
    places = trio.Semaphore(limit)
    successes = 0

    async def run_job(index: int, job: Callable[[], Awaitable[Any]]) -> None:
        nonlocal successes
        await trio.lowlevel.checkpoint_if_cancelled()
        result = _checked(await job())
        if not succeeded(result):
            results[index] = result
        elif successes != first:  # as with a run, cancellation outranks a success that came late
            results[index] = result
            successes += 1
        if successes == first:
            nursery.cancel_scope.cancel()
        places.release()

    await trio.lowlevel.checkpoint()
    async with open_plain_nursery() as nursery:
        for index, job in enumerate(jobs):
            await places.acquire()
            nursery.start_soon(run_job, index, job, name=f"orca_trio fan_out job {index}")
    return results


def _check(jobs: list[Any], limit: int, first: int | None) -> None:
    for job in jobs:
        require_function("each job", job)
    require_count("limit", limit)
    if first is not None:
        require_count("first", first)
        if first > len(jobs):
            raise ValueError(f"first={first} can never be met by {len(jobs)} jobs")


def _checked(result: object) -> object:
    if not isinstance(result, Ok | Err | Success | Cancelled | Failed):
        raise TypeError(f"a job must return a Result or an Outcome, not {result!r:.200}")
    return result
