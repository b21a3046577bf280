"""Tells apart blocks that have no name, such as worktrees, in a way that holds over reruns.

Counting them will not do. Parallel tasks arrive in any order, and a list of tasks may have lost its
first item by the next run, so that the second would be handed the first one's checkout. A block is
therefore known by what the program is working on when it gets there: the arguments of the calls
that lead to it from the stage or flow around it, and the variables of the `for` loops it is in.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from .inputs import Inputs, assigned_by, digest
from .order import lineage

_PLUMBING = ("orca_trio", "trio", "contextlib")


class Position:
    """Where a stage, a cycle or a flow was entered."""

    def __init__(self) -> None:
        self._task = next(lineage())[0]
        self._offsets = {frame: frame.f_lasti for frame in _current_frames()}

    def way_to_here(self) -> str:
        """A digest of what the program has taken in hand since then."""
        inputs = Inputs()
        for frame in filter(_is_the_users, _current_frames()):
            self._add_call(inputs, frame)
            entered = self._offsets.get(frame, -1)
            names = {
                name
                for each in _loops_of(frame.f_code)
                if entered < each.start <= frame.f_lasti and each.may_hold(frame.f_lasti)
                for name in each.variables
            }
            inputs.add_variables(_values(frame, names), held=False)
        # The loops of the tasks around this one have moved on since they started it.
        for frame in filter(_is_the_users, self._waiting_frames()):
            self._add_call(inputs, frame)
        return digest(inputs.exact, [backend.tag for backend in inputs.backends])

    def _waiting_frames(self) -> Iterator[FrameType]:
        for (child, _), (parent, _) in itertools.pairwise(lineage()):
            if child is self._task or parent is self._task:
                return
            yield from (frame for frame, _ in parent.iter_await_frames())

    def _add_call(self, inputs: Inputs, frame: FrameType) -> None:
        if frame not in self._offsets:
            code, (names, rest, keywords, _) = frame.f_code, inspect.getargvalues(frame)
            arguments = _values(frame, {*names, rest or "", keywords or ""})
            # An object that runs a job usually keeps its progress too.
            inputs.add(arguments.pop("self", None), held=True)
            inputs.add_variables(arguments, held=False)
            inputs.add_variables(_values(frame, {*code.co_freevars} - assigned_by(code)), held=True)


def _current_frames() -> Iterator[FrameType]:
    """Those of the current task, innermost first."""
    outermost = getattr(next(lineage())[0].coro, "cr_frame", None)
    frame = inspect.currentframe()
    while frame is not None and frame is not outermost and (frame := frame.f_back) is not None:
        yield frame


def _is_the_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _PLUMBING


def _values(frame: FrameType, names: set[str]) -> dict[str, object]:
    return {name: value for name, value in frame.f_locals.items() if name in names}


class _ForLoop(NamedTuple):
    """A `for` or `async for` statement, by its offsets in the bytecode."""

    start: int
    end: int
    handlers: int
    """Where the first exception handler after it begins."""
    variables: list[str]

    def may_hold(self, offset: int) -> bool:
        """From Python 3.12 on, the handlers of a loop's body lie at the end of the function."""
        is_in_handler = sys.version_info >= (3, 12) and offset >= self.handlers
        return self.start <= offset <= self.end or is_in_handler


@functools.lru_cache(maxsize=256)
def _loops_of(code: CodeType) -> list[_ForLoop]:
    instructions = list(dis.get_instructions(code))
    past_all = instructions[-1].offset + 1
    handlers = [each.offset for each in instructions if each.opname == "PUSH_EXC_INFO"]
    loops = []
    for index, head in enumerate(instructions):
        if head.opname in ("FOR_ITER", "GET_ANEXT"):
            # An `async for` does not say where it ends, so it is taken to go on.
            end = head.argval if head.opname == "FOR_ITER" else past_all
            later = min((offset for offset in handlers if offset > end), default=past_all)
            loops.append(_ForLoop(head.offset, end, later, _targets(instructions[index + 1 :])))
    return loops


def _targets(instructions: list[dis.Instruction]) -> list[str]:
    """The variables that these instructions store one value in, or unpack it into."""
    names: list[str] = []
    wanted = 1
    for instruction in instructions:
        if instruction.opname == "UNPACK_SEQUENCE":
            wanted += instruction.argval - 1
        elif instruction.opname == "UNPACK_EX":  # the counts before and after the star
            wanted += sum(divmod(instruction.argval, 256))
        elif instruction.opname.startswith("STORE_"):
            # Newer Pythons fuse a store with the store or the load that follows it.
            stored = instruction.argval
            fused = stored if isinstance(stored, tuple) else (stored,)
            names += fused[: instruction.opname.count("STORE_")]
        if len(names) >= wanted:
            break
    return names[:wanted]
