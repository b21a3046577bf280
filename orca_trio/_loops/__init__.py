"""Loops: steps that repeat until a measure reaches zero or a guard stops them."""

from .builder import Loop, loop
from .engine import LoopOutcome
from .plan import Cycle
from .review import review_and_fix
from .reviewers import Finding
from .rules import Rule, times, until_gates_green

__all__ = [
    "Cycle",
    "Finding",
    "Loop",
    "LoopOutcome",
    "Rule",
    "loop",
    "review_and_fix",
    "times",
    "until_gates_green",
]
