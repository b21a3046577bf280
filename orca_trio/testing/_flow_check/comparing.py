"""Holds what a rerun leaves against what unbroken runs leave.

A flow need not be deterministic. So a difference counts only if further unbroken runs agree with
the first, and those are made only once there is a difference. In a parallel flow, the order of
lines never counts.
"""

from __future__ import annotations

import difflib
import itertools
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TypeAlias

from .agents import PlayedTurn
from .likeness import RESULT
from .spots import where

Aspects: TypeAlias = Mapping[str, str]
"""Each thing that is compared, as text, by its name."""

_PROMPT = "the prompt "
_MOST_LINES = 20
_PARALLEL_SAMPLES = 4
_REPEATABLE = (
    "Code outside a stage runs again on every rerun, and so does that of a stage which was cut "
    "short. It must bear repeating."
)
_RETURN_STATE = (
    "A stage that is skipped runs none of its code, so pass on what it returns, and not what it "
    "puts in a list or an object."
)
RERUN_ADVICE = f"{_REPEATABLE} {_RETURN_STATE}"


def prompts_of(turns: Iterable[PlayedTurn]) -> dict[str, str]:
    """What was asked in each stage and cycle."""
    asked = defaultdict(list)
    for turn in turns:
        asked[_PROMPT + where(turn.spot)].append(turn.prompt)
    return {name: "\n".join(sorted(prompts)) for name, prompts in asked.items()}


class Yardstick:
    """What unbroken runs leave.

    Args:
        first: That of the first.
        run_unbroken: Makes another.
        is_parallel: Whether the flow is.
    """

    def __init__(
        self, first: Aspects, run_unbroken: Callable[[], Awaitable[Aspects]], *, is_parallel: bool
    ) -> None:
        self.not_compared: set[str] = set()
        self._samples = [first]
        self._run_unbroken = run_unbroken
        self._is_parallel = is_parallel

    async def difference(self, found: Aspects, *, excused: bool) -> str | None:
        """The first that counts, in words. With `excused`, differences are only noted."""
        first = self._samples[0]
        # A rerun rightly skips prompts, and the cause of a difference is best seen in a prompt.
        prompts = [name for name in found if name.startswith(_PROMPT) and name in first]
        others = [name for name in {**first, **found} if not name.startswith(_PROMPT)]
        for name in (*prompts, *others):
            if self._is_same(first.get(name), found.get(name)):
                continue
            if not excused and await self._counts(name, found.get(name)):
                advice = _RETURN_STATE if name in prompts else RERUN_ADVICE
                lines = _diff(first.get(name), found.get(name), "rerun")
                return f"differs from an unbroken run in {name}:\n{lines}\n{advice}"
            self.not_compared.add(name)
        return None

    async def _counts(self, name: str, found: str | None) -> bool:
        wanted = _PARALLEL_SAMPLES if self._is_parallel else 2
        while len(self._samples) < wanted and self._is_steady(name):
            self._samples.append(await self._run_unbroken())
        if self._is_steady(name):
            return True
        if self._is_parallel:
            return False
        first, second = (sample.get(name) for sample in self._samples)
        if name == RESULT:
            raise AssertionError(
                f"two unbroken runs give different results:\n{_diff(first, second, 'second')}\n"
                "Make the job's variables inside it, and return no times or random values."
            )
        # A time in a file is harmless, and a line too many is not.
        sizes = [len((text or "").splitlines()) for text in (first, second, found)]
        return None not in (first, second) and sizes[0] == sizes[1] != sizes[2]

    def _is_steady(self, name: str) -> bool:
        first = self._samples[0].get(name)
        return all(self._is_same(first, sample.get(name)) for sample in self._samples)

    def _is_same(self, one: str | None, other: str | None) -> bool:
        if self._is_parallel and one is not None and other is not None:
            return sorted(one.splitlines()) == sorted(other.splitlines())
        return one == other


def _diff(unbroken: str | None, other: str | None, name: str) -> str:
    sides = (
        ["(there is none)"] if text is None else text.split("\n") for text in (unbroken, other)
    )
    lines = difflib.unified_diff(next(sides), next(sides), "unbroken", name, lineterm="", n=2)
    shown = (line for line in lines if not line.startswith("@@"))
    return "\n".join(f"    {line:.300}" for line in itertools.islice(shown, _MOST_LINES))
