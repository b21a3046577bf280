"""Chooses the script for a request, and the step within it.

The position is read from the request's own history, so that retries, forks and concurrent
conversations cannot disturb each other. A failed attempt leaves no history: only those are counted.
"""

from __future__ import annotations

import re
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence

import attrs

from .._steps import Answer, Cut, FailingStep, ProviderError, Say, Stall, Step, Thought
from .request import HistoryEntry, ModelRequest, ModelTurn, UserText, conversation_key, read_history

UNSCRIPTED_CALL = "call_unscripted_"  # starts the id of a call that stands for no step
_TAG = re.compile(r"script-[0-9a-f]{8}")
_LASTING_OVERFLOW = ProviderError("overflow")
# What Claude Code and Gemini CLI put in the model's mouth when a broken turn is resumed.
_FILLERS = (
    "No response requested.",
    "[The previous response was interrupted before it completed.]",
)


@attrs.frozen
class PlannedStep:
    """A step, with the thoughts that open its response."""

    step: Step
    thoughts: tuple[Thought, ...] = ()


@attrs.frozen(eq=False)
class ModelScript:
    steps: tuple[PlannedStep, ...]

    def at(self, position: int) -> PlannedStep:
        return self.steps[position] if position < len(self.steps) else PlannedStep(Say("done"))


class ModelScripts:
    """Every script that one model knows."""

    def __init__(self, default: Sequence[Step]) -> None:
        self._default = _script(default)
        self._by_tag: dict[str, ModelScript] = {}
        self._by_substring: list[tuple[str, ModelScript]] = []
        self._failures: Counter[tuple[ModelScript, int, str]] = Counter()
        self._overflowing: set[str] = set()

    def add_tagged(self, steps: Sequence[Step]) -> str:
        tag = f"script-{secrets.token_hex(4)}"
        self._by_tag[tag] = _script(steps)
        return tag

    def add_matching(self, substring: str, steps: Sequence[Step]) -> None:
        self._by_substring.insert(0, (substring, _script(steps)))

    def next_step(self, request: ModelRequest) -> PlannedStep:
        conversation = conversation_key(request)
        if request.side:
            # Compacting would otherwise drop the script's tag, and with it the overflow.
            return PlannedStep(
                _LASTING_OVERFLOW if conversation in self._overflowing else Say("ok")
            )
        script, since = self._select(read_history(request.body))
        position = _position(script, since)
        key = (script, position, conversation)
        planned = _after_failures(script, position, self._failures[key])
        if planned.step == _LASTING_OVERFLOW:
            self._overflowing.add(conversation)
        else:
            self._overflowing.discard(conversation)
        if _is_passing_fault(planned.step):
            self._failures[key] += 1
        else:
            del self._failures[key]
        return planned

    def _select(self, history: list[HistoryEntry]) -> tuple[ModelScript, list[HistoryEntry]]:
        """The script, and what has happened since the message that chose it."""
        prompts = [
            (i, entry.text) for i, entry in enumerate(history) if isinstance(entry, UserText)
        ]
        for index, text in reversed(prompts):
            if (script := self._named_by(text)) is not None:
                return script, history[index + 1 :]
        return self._default, history[prompts[0][0] + 1 :] if prompts else history

    def _named_by(self, text: str) -> ModelScript | None:
        tagged = [self._by_tag[tag] for tag in _TAG.findall(text) if tag in self._by_tag]
        if tagged:
            return tagged[-1]
        return next((script for part, script in self._by_substring if part in text), None)


def _script(steps: Sequence[Step]) -> ModelScript:
    for step in steps:
        if not isinstance(step, Step):
            raise TypeError(f"expected a step such as Say(...), got {step!r}")
    return ModelScript(tuple(_planned_steps(steps)))


def _planned_steps(steps: Sequence[Step]) -> Iterator[PlannedStep]:
    thoughts: tuple[Thought, ...] = ()
    for step in steps:
        if isinstance(step, Thought):
            thoughts += (step,)
        elif isinstance(step, FailingStep) and not isinstance(step, Cut):  # carries no thoughts
            yield PlannedStep(step)
        else:
            yield PlannedStep(step, thoughts)
            thoughts = ()
    if thoughts:
        yield PlannedStep(Say("done"), thoughts)


def _is_passing_fault(step: Step) -> bool:
    return isinstance(step, FailingStep) and step.times is not None


def _position(script: ModelScript, since: list[HistoryEntry]) -> int:
    position = 0
    users_turn = False
    for entry in since:
        if users_turn and isinstance(entry, UserText):  # asks for the next step; cannot end it
            users_turn = False
            continue
        ahead = position
        while _is_passing_fault(script.at(ahead).step):
            ahead += 1
        faults = [planned.step for planned in script.steps[position:ahead]]
        if _completes(script.at(ahead).step, entry) and not _is_remnant(entry, faults):
            position = ahead + 1
            users_turn = isinstance(script.at(ahead).step, Say | Answer)
    return position


def _completes(step: Step, entry: HistoryEntry) -> bool:
    if isinstance(step, FailingStep):
        return False
    if isinstance(step, Stall):  # never finishes: only the user's next message gets past it
        return isinstance(entry, UserText)
    if isinstance(entry, UserText) or entry.text in _FILLERS:
        return False
    return not any(call_id.startswith(UNSCRIPTED_CALL) for call_id in entry.call_ids)


def _is_remnant(entry: HistoryEntry, faults: list[Step]) -> bool:
    """Whether this is what a CLI kept of a response that failed."""
    if not isinstance(entry, ModelTurn) or entry.call_ids:
        return False
    return any(entry.text == (fault.text if isinstance(fault, Cut) else "") for fault in faults)


def _after_failures(script: ModelScript, position: int, failures: int) -> PlannedStep:
    while True:
        planned = script.at(position)
        step = planned.step
        if not isinstance(step, FailingStep) or step.times is None or failures < step.times:
            return planned
        failures -= step.times
        position += 1
