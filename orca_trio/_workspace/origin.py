"""Where a flow began."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import attrs


@attrs.frozen
class Origin:
    """Where a flow began."""

    round: int = 0
    """How often a stored flow has come back to a HEAD that somebody else had moved."""


@asynccontextmanager
async def beginning(store: object | None) -> AsyncIterator[Origin]:
    """Take note of where a flow begins. `store` is given only by the flow that brings it."""
    yield Origin()
