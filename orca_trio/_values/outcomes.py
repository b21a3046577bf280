"""How a run ends, and what it cost."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeAlias

import attrs

from .errors import AnyError
from .requests import Denial


@attrs.frozen
class Usage:
    """What a run has used. The token counts do not overlap, and mean the same on every backend.

    Two can be added. If either has tokens but no cost, the sum has no cost.
    """

    input: int = 0
    """Tokens sent to the model that were neither read from its cache nor written to it."""
    output: int = 0
    """Tokens from the model, its reasoning included."""
    cache_read: int = 0
    """Tokens read from the provider's prompt cache."""
    cache_write: int = 0
    """Tokens written to it."""
    cost_usd: float | None = None
    """The price in dollars, or None if the CLI does not tell."""

    @property
    def total(self) -> int:
        """All tokens."""
        return self.input + self.output + self.cache_read + self.cache_write

    def __add__(self, other: Usage) -> Usage:
        if not isinstance(other, Usage):
            return NotImplemented
        return Usage(
            self.input + other.input,
            self.output + other.output,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
            _sum_of_costs(self, other),
        )


def _sum_of_costs(*parts: Usage) -> float | None:
    # Tokens at an unknown price make the sum unknown; a partial sum would understate it.
    if any(part.cost_usd is None and part.total for part in parts):
        return None
    known = [part.cost_usd for part in parts if part.cost_usd is not None]
    return sum(known) if known else None


if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T_co = TypeVar("T_co", covariant=True, default=Any)
else:
    from typing import TypeVar

    T_co = TypeVar("T_co", covariant=True)


def _denials(denials: Iterable[Denial]) -> tuple[Denial, ...]:
    return tuple(denials)


@attrs.frozen
class Reply:
    """What an adapter hands back. The runtime validates it and makes a `BackendResult`."""

    output: str
    """The agent's final answer."""
    session_id: str | None = None
    """If None, that of the `Started` event stands."""
    structured: Any = None
    """The CLI's own structured answer as plain JSON data. If None, `output` is parsed."""
    usage: Usage | None = None
    """If None, the last `UsageUpdate` stands."""
    denials: tuple[Denial, ...] = attrs.field(default=(), converter=_denials)
    """Refusals by the CLI. Those given through `Turn.ask` are counted already."""


@attrs.frozen
class BackendResult(Generic[T_co]):
    """What a successful run produced."""

    backend: str
    """The backend's tag."""
    session_id: str | None
    """What to pass as `resume=`, or None for a backend that has no sessions."""
    output: str
    """The final answer, not all of the text joined."""
    structured: T_co = None  # type: ignore[assignment]  # T is None when there is no schema
    """The answer as the type that `schema` named, or None without one."""
    usage: Usage = attrs.Factory(Usage)
    denials: tuple[Denial, ...] = attrs.field(default=(), converter=_denials)
    """The tool calls that were refused. A run can succeed in spite of them."""


@attrs.frozen
class Success(Generic[T_co]):
    """The run completed."""

    type: ClassVar[Literal["success"]] = "success"
    result: BackendResult[T_co]

    @property
    def usage(self) -> Usage | None:
        """What the run cost, or None if the backend reported nothing."""
        return None if self.result.usage == Usage() else self.result.usage

    @property
    def session_id(self) -> str | None:
        """What to pass as `resume=`."""
        return self.result.session_id


@attrs.frozen
class Cancelled:
    """The run was cancelled, and has stopped. This is a value; `trio.Cancelled` is unrelated.

    It may still have cost money, and can be resumed by its `session_id`. Two compare equal if their
    reasons do.
    """

    type: ClassVar[Literal["cancelled"]] = "cancelled"
    reason: str | None = None
    """The first that was given."""
    usage: Usage | None = attrs.field(default=None, kw_only=True, eq=False)
    session_id: str | None = attrs.field(default=None, kw_only=True, eq=False)


@attrs.frozen
class Failed:
    """The run failed, and has stopped.

    It may still have cost money, and can be resumed by its `session_id`. Two compare equal if their
    errors do.
    """

    type: ClassVar[Literal["failed"]] = "failed"
    error: AnyError
    usage: Usage | None = attrs.field(default=None, kw_only=True, eq=False)
    session_id: str | None = attrs.field(default=None, kw_only=True, eq=False)


Outcome: TypeAlias = Success[T_co] | Cancelled | Failed
"""How a run ended. Every run has exactly one, given once its cleanup is over."""
