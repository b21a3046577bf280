"""Where in a flow something happens, in a form that holds from one run to the next."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from ..._conversation.records import Section

Spot: TypeAlias = tuple[tuple[str, int | None], ...]
"""The name of each stage or loop around it, outermost first, with the number of a loop's cycle."""


def spot_of(path: Iterable[Section]) -> Spot:
    """The spot that a record's path stands for."""
    return tuple((section.name, section.iteration) for section in path)


def name_of(spot: Spot) -> str:
    """Such as "the stage 'build/test'". The spot must not be empty."""
    names, cycle = "/".join(name for name, _ in spot), spot[-1][1]
    return f"the stage {names!r}" if cycle is None else f"cycle {cycle} of the loop {names!r}"


def where(spot: Spot) -> str:
    """Such as "in the stage 'build/test'"."""
    return f"in {name_of(spot)}" if spot else "outside any stage"
