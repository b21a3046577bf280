"""What a run cost."""

from __future__ import annotations

import attrs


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
