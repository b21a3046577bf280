"""Loops: steps that repeat until a measure reaches zero or a guard stops them."""

from .builder import Loop, loop
from .review import Finding, review_and_fix
from .rules import times, until_gates_green
from .steps import Cycle, LoopOutcome

__all__ = [
    "Cycle",
    "Finding",
    "Loop",
    "LoopOutcome",
    "loop",
    "review_and_fix",
    "times",
    "until_gates_green",
]
