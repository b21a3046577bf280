"""The `orca-trio` command."""

from __future__ import annotations

import signal
from collections.abc import Sequence

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    try:
        from .dispatch import dispatch  # here, so that Ctrl-C while it loads is quiet too

        return dispatch(argv)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
