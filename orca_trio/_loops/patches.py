"""A patch as reviewers get it: of a size that a model can take, and open about what it lacks."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Sequence

import msgspec

_MOST_CHARACTERS = 300_000  # about 100,000 tokens, which leaves a reviewer room to read files
_START_OF_A_LONG_FILE = 10_000
_MOST_LISTED = 50

_FILE_START = re.compile(r"^(?=diff --git )", re.MULTILINE)
_RENAMED = re.compile(r'^rename (?:from|to) "?(.*?)"?$', re.MULTILINE)
_SUBMODULE_MOVED = re.compile(r"@@\n(?:-Subproject commit (\w+)\n)?\+Subproject commit \w+\n\Z")
_FIRST_LINE_PATHS = re.compile(r'(?<=--git) "?a/| "?b/')
_HEADER_PATHS = re.compile(r'^(?:--- "?a/|\+\+\+ "?b/|rename (?:from|to) "?)', re.MULTILINE)


class BoundedPatch(msgspec.Struct, frozen=True):
    """A diff, cut down if it must be."""

    text: str
    digest: str
    """Of the whole diff."""
    files: frozenset[str]
    """All that the whole diff names."""
    left_out: str
    """A list of the files that `text` lacks in whole or in part. It is empty if there are none."""


def bound_patch(diff: str) -> BoundedPatch:
    """Keep as many whole files as fit, smallest first, and then the starts of others."""
    sections = [section for section in _FILE_START.split(diff) if section]
    shown, room = [""] * len(sections), _MOST_CHARACTERS
    for at in sorted(range(len(sections)), key=lambda at: len(sections[at])):
        section = sections[at]
        if len(section) <= room:
            shown[at] = section
        elif room > _START_OF_A_LONG_FILE:
            shown[at] = section[: section.rfind("\n", 0, _START_OF_A_LONG_FILE) + 1]
        room -= len(shown[at])
    missing = [
        f"{_names(section)[-1]} ({'all but its start' if part else 'all of it'})"
        for section, part in zip(sections, shown, strict=True)
        if len(part) < len(section)
    ]
    digest = hashlib.sha256(diff.encode(errors="replace")).hexdigest()
    files = frozenset(name for section in sections for name in _names(section))
    return BoundedPatch("".join(shown), digest, files, listed(missing))


def moved_submodules(diff: str) -> dict[str, str | None]:
    """By path, the earlier commit of each submodule that a patch names. A new one has None."""
    sections = _FILE_START.split(diff) if "Subproject commit" in diff else ()
    found = ((section, _SUBMODULE_MOVED.search(section)) for section in sections)
    return {_names(section)[-1]: move[1] for section, move in found if move}


def beneath(folder: str, diff: str) -> str:
    """The same patch, with its paths put into a folder."""

    def moved(section: str) -> str:
        header, *hunks = section.partition("\n@@")
        first, newline, rest = header.partition("\n")
        first = _FIRST_LINE_PATHS.sub(lambda found: f"{found[0]}{folder}/", first, count=2)
        rest = _HEADER_PATHS.sub(lambda found: f"{found[0]}{folder}/", rest)
        return "".join((first, newline, rest, *hunks))

    return "".join(map(moved, _FILE_START.split(diff)))


def _names(section: str) -> list[str]:
    """The path of one file's patch, or both paths of a rename."""
    header = section[:_START_OF_A_LONG_FILE].partition("\n@@")[0]
    both = header.partition("\n")[0].removeprefix("diff --git ")
    # Without a rename, the two halves of the first line name the same path.
    return _RENAMED.findall(header) or [both[len(both) // 2 :].strip(' "').removeprefix("b/")]


def listed(names: Sequence[str]) -> str:
    """A list of paths for a prompt, of bounded length."""
    lines = [f"- {os.fsencode(name).decode(errors='replace')}" for name in names[:_MOST_LISTED]]
    more = len(names) - len(lines)
    return "\n".join([*lines, f"- and {more} more"] if more else lines)
