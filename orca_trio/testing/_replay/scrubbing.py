"""Takes keys and this machine's paths out of a recording, and puts a replay's paths back in.

The pieces of one stream are in the same field of successive messages. Where streams interleave,
some id tells them apart; there is no knowing which, so each is tried.
"""

from __future__ import annotations

import bisect
import itertools
import json
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..._conversation.options import RunOptions
from ..._logs import redact

_REDACTED = "<redacted>"
_PLACEHOLDER = re.compile(r"<orca:[a-z-]+>")
_SHORTEST_REVEALING_START = 12
# Credentials that were never in our environment: in an echoed header, or a listing of variables.
_SECRET_FIELD = re.compile(
    r"(proxy-)?authorization|(set-)?cookie|(x-)?api[_-]?key|(access|refresh)_?token", re.IGNORECASE
)
_SECRET_ASSIGNMENT = re.compile(
    r"""\b([A-Z_]{0,40}(?:KEY|TOKEN|SECRET|PASSWORD)=["']?)[\w+/=-]{16,}(?![\w.(\[])"""
)

_NAMES_A_STREAM = re.compile(r"(id|index|type|method)$", re.IGNORECASE)


def secrets_in(environs: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Each secret value, with the name that stands in for it."""
    return {
        spelling: stand_in
        for environ in environs
        for name, value in environ.items()
        if (stand_in := redact(value, {name: value})) != value
        for spelling in (value, json.dumps(value)[1:-1])  # tool input streams as JSON text
    }


class Scrubber:
    """For one run: its own directories, and the secrets of every run."""

    def __init__(self, options: RunOptions, secrets: Mapping[str, str]) -> None:
        places = _places(options)
        self._originals = {mark: paths[0] for mark, paths in places.items()}
        marks = {path: mark for mark, paths in reversed(places.items()) for path in paths}
        marks.pop(os.sep, None)
        self._secrets = secrets
        self._stand_ins = {**marks, **secrets}
        longest_first = sorted(self._stand_ins, key=len, reverse=True)
        self._pattern = re.compile(
            "|".join(re.escape(each) if each in secrets else _whole(each) for each in longest_first)
        )

    def scrub(self, data: Any) -> Any:
        """A clean copy of JSON data."""
        return _map_strings(data, self._scrub_text, hide_fields=True)

    def scrub_pieces(self, messages: list[Any]) -> None:
        """Remove, in place, what is split over several messages. Call this before `scrub`."""
        substitute_across(messages, self._pattern, self._stand_in)

    def restore(self, data: Any) -> Any:
        """A copy with this run's directories in place of the recorded ones."""
        return _map_strings(data, lambda text: _PLACEHOLDER.sub(self._original, text))

    def _stand_in(self, found: re.Match[str]) -> str:
        return self._stand_ins[found[0]]

    def _original(self, found: re.Match[str]) -> str:
        return self._originals.get(found[0], found[0])

    def _scrub_text(self, text: str) -> str:
        text = self._pattern.sub(self._stand_in, text)
        # A snapshot of text that is still streaming can stop just short of a key's end.
        for secret, stand_in in self._secrets.items():
            start = text.rfind(secret[:_SHORTEST_REVEALING_START])
            if start >= 0 and secret.startswith(text[start:]) and not os.path.isabs(secret):
                text = text[:start] + stand_in
        return _SECRET_ASSIGNMENT.sub(rf"\1{_REDACTED}", text)


def _places(options: RunOptions) -> dict[str, list[str]]:
    environ = options.environ
    given: dict[str, list[str | None]] = {
        "cwd": [str(options.cwd)],
        "home": [environ.get("HOME"), os.path.expanduser("~")],
        "tmp": [environ.get("TMPDIR"), tempfile.gettempdir(), "/tmp"],
    }
    places = {
        f"<orca:{name}>": [
            spell(path)
            for path in paths
            if path and os.path.isabs(path)
            for spell in (os.path.normpath, os.path.realpath)
        ]
        for name, paths in given.items()
    }
    if len(options.cwd.parts) > 2:  # CLIs name a project's folder after its path
        places["<orca:cwd-as-name>"] = [re.sub(r"\W|_", "-", path) for path in places["<orca:cwd>"]]
    return {mark: paths for mark, paths in places.items() if paths}


def _whole(path: str) -> str:
    # Neither `src/root` nor `/rooted` is the home `/root`; after an escaped newline, it is.
    not_under_a_placeholder = "(?<!:cwd>)(?<!:home>)(?<!:tmp>)"
    return rf"(?:(?<![\w.])|(?<=\\n)){not_under_a_placeholder}{re.escape(path)}(?!\w)"


def _map_strings(data: Any, change: Callable[[str], str], *, hide_fields: bool = False) -> Any:
    def visit(value: Any, key: str = "") -> Any:
        if isinstance(value, str):
            return _REDACTED if hide_fields and _SECRET_FIELD.fullmatch(key) else change(value)
        if isinstance(value, dict):
            return {change(name): visit(item, name) for name, item in value.items()}
        return [visit(item, key) for item in value] if isinstance(value, list | tuple) else value

    return visit(data)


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
