"""What a loop tells of itself, while it runs and when it stops."""

from __future__ import annotations

from typing import Generic, TypeVar

import attrs

from .._flows.progress import StopReason
from .._flows.verdicts import Attempt
from .._values.usage import Usage

S_co = TypeVar("S_co", covariant=True)


@attrs.frozen
class Cycle(Generic[S_co]):
    """A loop at one moment: as a cycle starts, for a prompt, or as it ends, for `on_cycle`."""

    state: S_co
    iteration: int
    """Counts from 1, and carries on over reruns."""
    feedback: str
    """What the latest measure had to say, such as the output of failing gates."""
    remaining: float
    """The latest measure."""
    usage: Usage


@attrs.frozen
class LoopOutcome(Attempt, Generic[S_co]):
    """How a loop stopped. `state` and `iterations` are those of its finished cycles."""

    state: S_co
    stop_reason: StopReason
    iterations: int
    usage: Usage
    feedback: str = attrs.field(default="", kw_only=True, eq=False)
    """What the latest measure had to say."""

    @property
    def converged(self) -> bool:
        """Whether it reached its goal. An `Ok` alone does not say so."""
        return self.stop_reason == "converged"
