"""Tells a job how the calls of the workspace went, since a block cannot see what it returns."""

from __future__ import annotations

from collections.abc import Awaitable
from pathlib import Path
from typing import TypeVar

from .._conversation.records import CallEnded, current_reporter
from .._values.errors import BranchAlreadyExists, NothingToCommit, Result

T = TypeVar("T")
E = TypeVar("E")


async def reported(
    name: str, directory: Path, call: Awaitable[Result[T, E]], *, may_be_a_question: bool = False
) -> Result[T, E]:
    """What the call gives. To find that there is nothing to do is no failure."""
    result = await call
    if (reporter := current_reporter()).job is not None:
        error = result.err()
        is_harmless = isinstance(error, NothingToCommit | BranchAlreadyExists)
        reporter.report(
            CallEnded(name, directory, None if is_harmless else error, may_be_a_question)
        )
    return result
