"""Parts a job's lines from the user's, in a file that both have changed.

The user's version of the file is known only by checksums of its lines, so that no store holds its
text. That is enough: each line of the result comes from HEAD or from the file as it is now.
"""

from __future__ import annotations

import struct
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from typing import NamedTuple

_PAIR = struct.Struct(">II")


class LineSum(NamedTuple):
    """The checksums of one line."""

    exact: int
    loose: int
    """Without white space, so that it outlasts a formatter. It is 0 for a blank line."""


def sum_lines(content: bytes) -> str:
    """The checksums of a file's lines, as text that a store can hold."""
    return b"".join(_PAIR.pack(*_sums(line)) for line in content.splitlines(True)).hex()


def _sums(line: bytes) -> tuple[int, int]:
    return zlib.crc32(line), zlib.crc32(b"".join(line.split()))


def _unpack(sums: str) -> list[LineSum]:
    return [LineSum(*pair) for pair in _PAIR.iter_unpack(bytes.fromhex(sums))]


def _count(lines: Iterable[LineSum]) -> Counter[int]:
    return Counter(line.loose for line in lines if line.loose)


def is_overwritten(committed: bytes, earlier: str, later: str) -> bool:
    """Whether the version `earlier` added lines to HEAD's, and `later` has none of them."""
    old = _count(_unpack(sum_lines(committed)))
    added = _count(_unpack(earlier)) - old
    return bool(added) and not added & (_count(_unpack(later)) - old)


def without_users_lines(committed: bytes, users: str, present: bytes) -> bytes | None:
    """`present`, with those of the user's edits undone that the job has left alone.

    An edit that the job has wholly rewritten is the job's. If it has rewritten part of one, or
    moved or reformatted its lines, there is no right answer, and the result is None.
    """
    old, mine, new = _unpack(sum_lines(committed)), _unpack(users), _unpack(sum_lines(present))
    old_lines, lines = committed.splitlines(True), present.splitlines(True)
    # For each line of the user's that is still there, its place now. The file's ends count too.
    places = {-1: -1, len(mine): len(new)}
    for start, new_start, size in SequenceMatcher(None, mine, new).get_matching_blocks():
        places.update((start + step, new_start + step) for step in range(size))
    rewritten: list[LineSum] = []
    # Going backwards leaves the places of earlier lines as they are.
    for kind, start, end, old_start, old_end in SequenceMatcher(None, mine, old).get_opcodes()[
        ::-1
    ]:
        if kind == "equal":
            continue
        if (place := _place_if_untouched(places, start, end)) is not None:
            lines[place] = old_lines[old_start:old_end]
        elif _is_rewritten(places, mine, start, end):
            rewritten += mine[start:end]
        else:
            return None
    result = b"".join(lines)
    added = _count(_unpack(sum_lines(result))) - _count(old)
    lost_a_line_end = len(result.splitlines()) != len(lines)
    return None if lost_a_line_end or added & _count(rewritten) else result


def _place_if_untouched(places: Mapping[int, int], start: int, end: int) -> slice | None:
    """Where the lines of one of the user's edits are now, if they are still together."""
    if start == end:  # a deletion is known by the two lines around it
        around = _place_if_untouched(places, start - 1, end + 1)
        return around and slice(around.start + 1, around.start + 1)
    first = places.get(start)
    if first is None or any(places.get(at) != first + at - start for at in range(start, end)):
        return None
    return slice(first, first + end - start)


def _is_rewritten(places: Mapping[int, int], mine: list[LineSum], start: int, end: int) -> bool:
    if start == end:  # the job has filled the gap, or replaced what is on both sides of it
        return (start - 1 in places) == (start in places)
    return not any(at in places and mine[at].loose for at in range(start, end))
