"""Untrusted text, figures and styles, as a person should see them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from .._values.outcomes import Usage

StyledPart: TypeAlias = tuple[str, str]
"""Text, and the name of a rich style. It is plain data, so that making one does not load rich."""
StyledText: TypeAlias = Sequence[str | StyledPart]

GOOD = ("✓", "green")
BAD = ("✗", "red")
WARNING = ("!", "yellow")
NEUTRAL = ("-", "dim")
STAGE = ("▸", "cyan")
CYCLE = ("↻", "cyan")

# Controls but tab and newline, bidi controls, line separators, and lone surrogates.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def spans_of(text: StyledText) -> list[StyledPart]:
    """The parts of the text, each with a style."""
    return [(part, "none") if isinstance(part, str) else part for part in text]


def plain(text: StyledText) -> str:
    """The text without its styles."""
    return "".join(part for part, _ in spans_of(text))


def harmless(text: str) -> str:
    """`text`, with all that a terminal would obey spelled out. JSON keeps its meaning."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text.replace("\r\n", "\n"))


def one_line(text: str, limit: int = 200) -> str:
    """The harmless start of `text`, at a cost that does not grow with its length."""
    start = harmless(" ".join(text[:limit].split()))
    return f"{start}…" if len(text) > limit else start


def joined(parts: Iterable[str]) -> str:
    """The parts that are not empty, as one line."""
    return " · ".join(filter(None, parts))


def duration(seconds: float) -> str:
    """Such as `4.2s` or `3m07s`."""
    minutes, rest = divmod(int(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{seconds:.1f}s"


def tokens(usage: Usage | None) -> str:
    """Such as `12.3k tokens`; empty when there are none."""
    total = 0 if usage is None else usage.total
    if total < 1000:
        return f"{total} tokens" if total else ""
    return f"{total / 1e3:.1f}k tokens" if total < 999_950 else f"{total / 1e6:.2f}M tokens"


def spending(seconds: float, usage: Usage | None) -> str:
    """Time, tokens and cost, leaving out what is unknown."""
    cost = None if usage is None else usage.cost_usd
    price = "" if cost is None else f"${cost:.{4 if cost < 0.1 else 2}f}"
    return joined([duration(seconds), tokens(usage), price])
