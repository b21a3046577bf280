"""The display's few styles. All text is made harmless before it gets one."""

from __future__ import annotations

import re
from typing import Literal, TypeAlias

Style: TypeAlias = Literal["bold", "dim", "red", "green", "yellow", "cyan"]

_CODES: dict[Style, int] = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_STYLE = re.compile(r"\x1b\[\d+m")


def styled(text: str, style: Style) -> str:
    """`text` between the escapes for a style."""
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m"


def unstyled(text: str) -> str:
    """`text` for a file, or for somebody who wants no colour."""
    return _STYLE.sub("", text)


GOOD = styled("✓", "green")
BAD = styled("✗", "red")
WARNING = styled("!", "yellow")
NEUTRAL = styled("-", "dim")
STAGE = styled("▸", "cyan")
CYCLE = styled("↻", "cyan")
