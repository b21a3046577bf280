"""Replaces text that is split over the deltas of a protocol that we know nothing about.

The pieces of one stream are in the same field of successive messages. Where streams interleave,
some id tells them apart; there is no knowing which, so each is tried.
"""

from __future__ import annotations

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_NAMES_A_STREAM = re.compile(r"(id|index|type|method)$", re.IGNORECASE)


class _Leaf(NamedTuple):
    field: tuple[str, ...]
    holder: Any
    key: str | int

    @property
    def value(self) -> Any:
        return self.holder[self.key]


def substitute_across(
    messages: list[Any], pattern: re.Pattern[str], replace: Callable[[re.Match[str]], str]
) -> None:
    """Like `pattern.sub`, in place. A replacement goes in the piece where its match began."""
    for pieces in _streams(messages):
        if len(pieces) > 1:
            _substitute(pieces, pattern, replace)


def _streams(messages: list[Any]) -> list[list[_Leaf]]:
    streams: defaultdict[object, list[_Leaf]] = defaultdict(list)
    for index in range(len(messages)):
        leaves = list(_leaves(messages, index, ("",)))
        ids = {(leaf.field, leaf.value) for leaf in leaves if _is_id(leaf)}
        for leaf in leaves:
            if isinstance(leaf.value, str) and not _is_id(leaf):
                for id in (None, *ids):
                    streams[leaf.field, id].append(leaf)
    return list(streams.values())


def _is_id(leaf: _Leaf) -> bool:
    return leaf.key == leaf.field[-1] and _NAMES_A_STREAM.search(leaf.field[-1]) is not None


def _leaves(holder: Any, key: str | int, field: tuple[str, ...]) -> Iterator[_Leaf]:
    value = holder[key]
    if isinstance(value, dict):
        for name in value:
            yield from _leaves(value, name, (*field, name))
    elif isinstance(value, list):
        for index in range(len(value)):
            yield from _leaves(value, index, field)
    else:
        yield _Leaf(field, holder, key)


def _substitute(
    pieces: list[_Leaf], pattern: re.Pattern[str], replace: Callable[[re.Match[str]], str]
) -> None:
    texts: list[str] = [piece.value for piece in pieces]
    starts = [0, *itertools.accumulate(map(len, texts))]
    # From the end, so that the offsets of earlier matches stay true.
    for found in reversed(list(pattern.finditer("".join(texts)))):
        first = bisect.bisect_right(starts, found.start()) - 1
        last = bisect.bisect_left(starts, found.end()) - 1
        if first < last:
            texts[first] = texts[first][: found.start() - starts[first]] + replace(found)
            texts[first + 1 : last] = [""] * (last - first - 1)
            texts[last] = texts[last][found.end() - starts[last] :]
    for piece, text in zip(pieces, texts, strict=True):
        piece.holder[piece.key] = text
