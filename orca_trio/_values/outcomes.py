"""How a run ends, and what it cost."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeAlias

import attrs

from .errors import AnyError
from .requests import Denial


@attrs.frozen
class Usage:
    """Disjoint token counts: `input` excludes cached tokens, and `output` includes reasoning."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cost_usd: float | None = None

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
    session_id: str | None = None
    structured: Any = None
    """The CLI's own structured answer as plain JSON data. If None, `output` is parsed."""
    usage: Usage | None = None
    """If None, the last `UsageUpdate` stands."""
    denials: tuple[Denial, ...] = attrs.field(default=(), converter=_denials)
    """Refusals by the CLI. Those given through `Turn.ask` are counted already."""


@attrs.frozen
class BackendResult(Generic[T_co]):
    """What a successful run produced. `output` is the final answer, not all text joined."""

    backend: str
    session_id: str | None
    output: str
    structured: T_co = None  # type: ignore[assignment]  # T is None when there is no schema
    usage: Usage = attrs.Factory(Usage)
    denials: tuple[Denial, ...] = attrs.field(default=(), converter=_denials)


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
    """The run was cancelled, and has stopped. This is a value; `trio.Cancelled` is unrelated."""

    type: ClassVar[Literal["cancelled"]] = "cancelled"
    reason: str | None = None
    usage: Usage | None = attrs.field(default=None, kw_only=True, eq=False)
    session_id: str | None = attrs.field(default=None, kw_only=True, eq=False)


@attrs.frozen
class Failed:
    """The run failed, and has stopped."""

    type: ClassVar[Literal["failed"]] = "failed"
    error: AnyError
    usage: Usage | None = attrs.field(default=None, kw_only=True, eq=False)
    session_id: str | None = attrs.field(default=None, kw_only=True, eq=False)


Outcome: TypeAlias = Success[T_co] | Cancelled | Failed
