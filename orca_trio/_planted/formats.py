"""Reads git's settings and its index without starting git. Everything here blocks."""

from __future__ import annotations

import functools
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress

_ITEM = re.compile(
    r"""[#;][^\n]*
    | \[ (?P<section>[\w.-]*) (?:\s+ "(?P<subsection>(?:[^"\\\n]|\\.)*)")? \]
    | (?P<name>[A-Za-z][\w-]*) [ \t]* (?:=(?P<value>(?:[^\n"\\#;]|\\.|"(?:[^"\\\n]|\\.)*")*+))?""",
    re.VERBOSE | re.DOTALL,
)
_QUOTING = re.compile(r'"|\\(.)', re.DOTALL)
_ESCAPES = {None: "", "\n": "", "n": "\n", "t": "\t", "b": "\b"}
_MOST_INCLUDES = 10  # as deep as git goes

_GITLINK = (0o160000).to_bytes(4)
_HEADER_BYTES, _MODE_AT, _HASH_AT = 12, 24, 40
_HAS_MORE_FLAGS = 0x40


def content_of(file: str) -> bytes:
    """What a regular file holds, and nothing for any other. Opening a pipe would never return."""
    if os.path.isfile(file):
        with suppress(FileNotFoundError, PermissionError), open(file, "rb") as stream:
            return stream.read()
    return b""


def settings_in(file: str, depth: int = 0) -> Iterator[tuple[str, str, str]]:
    """The file, key and value of each setting, with all that is included under any condition."""
    for key, value in _parse(content_of(file)):
        yield file, key, value
        if key.startswith(("include.", "includeif.")) and depth < _MOST_INCLUDES:
            yield from settings_in(path_from(os.path.dirname(file), value), depth + 1)


def path_from(folder: str, setting: str) -> str:
    """The path that a setting names, if a relative one starts at `folder`."""
    return os.path.join(folder, os.path.expanduser(setting.partition("\0")[0]))


@functools.lru_cache(maxsize=64)
def _parse(content: bytes) -> list[tuple[str, str]]:
    settings, section = [], ""
    for item in _ITEM.finditer(os.fsdecode(content).replace("\r\n", "\n")):
        if item["section"] is not None:
            section = item["section"].lower()
            section += "" if item["subsection"] is None else f".{item['subsection']}"
        elif item["name"]:
            value = (item["value"] or "").strip(" \t\r")
            value = _QUOTING.sub(lambda quoted: _ESCAPES.get(quoted[1], quoted[1]), value)
            settings.append((f"{section}.{item['name'].lower()}", value))
    return settings


def gitlinks_in(git_folder: str, hash_bytes: int) -> list[str]:
    """The paths at which the index has an inner repository, and maybe a few more."""
    try:
        facts = os.stat(index := os.path.join(git_folder, "index"))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    stamp = (facts.st_ino, facts.st_size, facts.st_ctime_ns)
    return _gitlinks(index, hash_bytes, stamp) if stat.S_ISREG(facts.st_mode) else []


@functools.lru_cache(maxsize=256)
def _gitlinks(index: str, hash_bytes: int, stamp: object) -> list[str]:
    folder = os.path.dirname(index)
    shared = [name for name in os.listdir(folder) if name.startswith("sharedindex.")]
    parts = [content_of(os.path.join(folder, name)) for name in ("index", *shared)]
    if not any(_GITLINK in part for part in parts):
        return []
    entries = [entry for part in parts for entry in _entries(part, hash_bytes)]
    # A split index leaves out the name of an entry that replaces a shared one, so it may be any.
    any_of_them = (True, b"") in entries
    return [os.fsdecode(name) for is_link, name in entries if name and (is_link or any_of_them)]


def _entries(index: bytes, hash_bytes: int) -> Iterator[tuple[bool, bytes]]:
    """Whether each entry is a gitlink, and its name."""
    version, at, name = int.from_bytes(index[4:8]), _HEADER_BYTES, b""
    with suppress(IndexError, ValueError):  # git does not get past the damage either
        for _ in range(int.from_bytes(index[8:12])):
            is_link, flags = index.startswith(_GITLINK, at + _MODE_AT), at + _HASH_AT + hash_bytes
            start = flags + (4 if index[flags] & _HAS_MORE_FLAGS else 2)
            if version < 4:
                name = index[start : (end := index.index(0, start))]
                at += (end - at + 8) & ~7
            else:  # a name is the one before, less so many bytes at its end, and then its own
                dropped = index[start] & 127
                while index[start] & 128:
                    dropped = (dropped + 1) << 7 | index[start := start + 1] & 127
                at = index.index(0, start + 1) + 1
                name = name[: len(name) - dropped] + index[start + 1 : at - 1]
            yield is_link, name
