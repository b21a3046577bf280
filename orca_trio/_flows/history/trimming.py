"""Chooses what a history keeps once it has grown too large.

Entries are kept in this order, the newest first within each rank, until the room is used up. An
entry always brings with it the beginning and the end of its piece, and of those around that.

0. Work that failed, or has not ended.
1. The last deeds of that work.
2. All other work, its changed files, its denials, and why it was done again.
3. Commands, tool calls, the output of those that failed, notices and retries.
4. Agents' text, and the output of other commands.

What a later entry has made useless is never kept: old drafts and figures of usage, and the stages
that an earlier start skipped.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from .entries import Deed, HistoryEntry, HistoryGap, PieceBegan, PieceEnded, PieceUsed

LAST_DEEDS = 30
_MOST_LAST_DEEDS = 100 * LAST_DEEDS  # so that a flood of failures leaves room for the other work
_RANKS = {"denial": 2, "again": 2, "text": 4, "output": 4}


def trim(lines: Sequence[tuple[HistoryEntry, bytes]], room: int) -> tuple[list[bytes], bool]:
    """The lines to keep, which take about `room` bytes, and whether anything useful is lost."""
    parents: dict[int, int] = {}
    frames: dict[int, tuple[int, ...]] = {}
    for place, (entry, _) in enumerate(lines):
        if isinstance(entry, PieceBegan):
            parents[entry.id], frames[entry.id] = entry.parent, (place,)
        elif isinstance(entry, PieceEnded) and entry.id in frames:
            frames[entry.id] += (place,)
    kept, lost = bytearray(len(lines)), False
    for place in _by_worth([entry for entry, _ in lines]):
        if lost := room <= 0 and not kept[place]:
            break
        needed, piece = [place], lines[place][0].id
        while piece in frames:
            needed += frames.pop(piece)
            piece = parents[piece]
        for each in needed:
            room -= 0 if kept[each] else len(lines[each][1])
            kept[each] = True
    return [line for (_, line), keep in zip(lines, kept, strict=True) if keep], lost


def _by_worth(entries: Sequence[HistoryEntry]) -> Iterator[int]:
    """The places of the useful entries, best first. A sort would hold the GIL for too long."""
    ranks: list[list[int]] = [[] for _ in range(5)]
    ranker = _Ranker(entries)
    for place in reversed(range(len(entries))):
        if (rank := ranker.rank(entries[place])) is not None:
            ranks[rank].append(place)
    for places in ranks:
        yield from places


class _Ranker:
    """Ranks entries, which it must be given from the newest to the oldest."""

    def __init__(self, entries: Sequence[HistoryEntry]) -> None:
        self._endings = {each.id: each.status for each in entries if isinstance(each, PieceEnded)}
        self._in_latest_start = True
        self._last_deeds: Counter[int] = Counter()
        self._room_for_last_deeds = _MOST_LAST_DEEDS
        self._seen: set[tuple[object, str]] = set()

    def rank(self, entry: HistoryEntry) -> int | None:
        if isinstance(entry, HistoryGap):
            return 0 if self._is_newest(entry.reason, "gap") else None
        ending = self._endings.get(entry.id)
        is_troubled = ending in (None, "failed")
        if isinstance(entry, PieceBegan | PieceEnded):
            if isinstance(entry, PieceBegan) and entry.kind == "start":
                self._in_latest_start = False
            if ending == "skipped" and not self._in_latest_start:
                return None
            return 0 if is_troubled else 2
        if isinstance(entry, PieceUsed):
            return 0 if ending is None and self._is_newest(entry.id, "usage") else None
        return self._rank_deed(entry, ending, is_troubled) if isinstance(entry, Deed) else 2

    def _rank_deed(self, deed: Deed, ending: str | None, is_troubled: bool) -> int | None:
        if deed.kind in ("draft", "text"):
            is_newest = self._is_newest(deed.id, "text")
            if deed.kind == "draft" and not (is_newest and ending is None):
                return None
        if is_troubled and self._room_for_last_deeds and self._last_deeds[deed.id] < LAST_DEEDS:
            self._last_deeds[deed.id] += 1
            self._room_for_last_deeds -= 1
            return 1
        return 3 if deed.failed else _RANKS.get(deed.kind, 3)

    def _is_newest(self, owner: object, subject: str) -> bool:
        is_new = (owner, subject) not in self._seen
        self._seen.add((owner, subject))
        return is_new
