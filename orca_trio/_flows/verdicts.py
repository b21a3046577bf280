"""Which returned values are successes, for stages and fan-outs alike."""

from __future__ import annotations

from abc import ABC, abstractmethod

from .._values.errors import Err, Ok
from .._values.outcomes import Cancelled, Failed


class Attempt(ABC):
    """A value that arrives as `Ok` whether or not the work reached its goal."""

    __slots__ = ()

    @property
    @abstractmethod
    def converged(self) -> bool:
        """Whether it did."""


def succeeded(value: object) -> bool:
    """False for `Err`, `Failed`, `Cancelled` and a loop that stopped short, even inside an `Ok`."""
    if isinstance(value, Ok):
        return succeeded(value.ok_value)
    if isinstance(value, Attempt):
        return value.converged
    return not isinstance(value, Err | Failed | Cancelled)
