"""Takes keys and this machine's paths out of a recording, and puts a replay's paths back in.

The pieces of one stream are in the same field of successive messages. Where streams interleave,
some id tells them apart; there is no knowing which, so each is tried.
"""

from __future__ import annotations

import bisect
import itertools
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from ..._conversation.options import RunOptions
from ..._sandbox.confinement import FOLDER_PREFIX
from ..._values.redaction import REDACTED, MarkedSpan, Secrets, marked, merged

_Finder: TypeAlias = Callable[[str], Iterable[MarkedSpan]]

_PLACEHOLDER = re.compile(r"<orca:[a-z-]+>")
_VARIABLES_MARK = re.compile(r"<(\w+)>")
# Recordings differ in how much of such a value they hide, so none of it is compared.
_ASSIGNED_KEY = re.compile(
    rf"""((?:KEY|TOKEN|SECRET|PASSWORD)=["']?)(?:{REDACTED}|[\w+/=-]{{16}})\S*"""
)
# Each run's sandbox has a folder with a new name, which shows wherever a command's TMPDIR does.
_SANDBOX = "<orca:sandbox>"
_SANDBOX_FOLDER = re.compile(rf"(?:/[\w.@+-]{{1,255}}+){{0,12}}?/{FOLDER_PREFIX}\w+")
# Credentials that were never in our environment, such as an echoed header.
_SECRET_FIELD = re.compile(
    r"(proxy-)?authorization|(set-)?cookie|(x-)?api[_-]?key|(access|refresh)_?token"
    r"|client_?secret|private_?key",
    re.IGNORECASE,
)
_NAMES_A_STREAM = re.compile(r"(id|index|type|method)$", re.IGNORECASE)


class Scrubber:
    """For one run: its own directories, and the secrets of every run."""

    def __init__(self, options: RunOptions, secrets: Secrets) -> None:
        places = _places(options)
        self._originals = {mark: paths[0] for mark, paths in places.items()}
        self._originals[_SANDBOX] = f"/{FOLDER_PREFIX}replayed"
        self._marks = {path: mark for mark, paths in reversed(places.items()) for path in paths}
        self._marks.pop(os.sep, None)
        self._paths = re.compile("|".join(map(_whole, sorted(self._marks, key=len, reverse=True))))
        self._secrets = secrets
        self._environ = options.environ

    def scrub(self, data: Any) -> Any:
        """A clean copy of JSON data."""
        return _map_strings(data, self._scrub_text, hide_fields=True)

    def scrub_pieces(self, messages: list[Any]) -> None:
        """Remove, in place, what is split over several messages. Call this before `scrub`."""
        streams = sorted((pieces for pieces in _streams(messages) if len(pieces) > 1), key=len)
        # What is known exactly goes first, and then the narrowest streams. Otherwise the start of a
        # key might be taken from a stream that mixes two, and its end be left in the right one.
        for find in (self._find_known, self._secrets.find):
            for pieces in streams:
                _substitute(pieces, find)

    def restore(self, data: Any) -> Any:
        """A copy with this run's directories in place of the recorded ones."""
        return _map_strings(data, lambda text: _PLACEHOLDER.sub(self._original, text))

    def comparable(self, prompt: str) -> str:
        """A form that is equal for a prompt and its recording, whatever that has hidden."""
        whole = _VARIABLES_MARK.sub(self._value, self.restore(prompt))
        return self._scrub_text(_ASSIGNED_KEY.sub(rf"\1{REDACTED}", whole))

    def _original(self, found: re.Match[str]) -> str:
        return self._originals.get(found[0], found[0])

    def _value(self, found: re.Match[str]) -> str:
        return self._environ.get(found[1]) or os.environ.get(found[1]) or found[0]

    def _scrub_text(self, text: str) -> str:
        return marked(text, [*self._find_places(text), *self._secrets.find(text)])

    def _find_known(self, text: str) -> list[MarkedSpan]:
        return [*self._find_places(text), *self._secrets.find_whole(text)]

    def _find_places(self, text: str) -> Iterator[MarkedSpan]:
        for found in self._paths.finditer(text):
            yield MarkedSpan(*found.span(), self._marks[found[0]])
        if FOLDER_PREFIX in text:
            yield from (
                MarkedSpan(*each.span(), _SANDBOX) for each in _SANDBOX_FOLDER.finditer(text)
            )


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
            return REDACTED if hide_fields and _SECRET_FIELD.fullmatch(key) else change(value)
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


def _substitute(pieces: list[_Leaf], find: _Finder) -> None:
    """Put each mark in the piece where its span began, and take the rest from those after it."""
    texts: list[str] = [piece.value for piece in pieces]
    starts = [0, *itertools.accumulate(map(len, texts))]
    # From the end, so that the offsets of earlier matches stay true.
    for start, end, mark in reversed(list(merged(find("".join(texts))))):
        first = bisect.bisect_right(starts, start) - 1
        last = bisect.bisect_left(starts, end) - 1
        if first < last:
            texts[first] = texts[first][: start - starts[first]] + mark
            texts[first + 1 : last] = [""] * (last - first - 1)
            texts[last] = texts[last][end - starts[last] :]
    for piece, text in zip(pieces, texts, strict=True):
        piece.holder[piece.key] = text
