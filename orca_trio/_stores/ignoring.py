"""Keeps stores out of git, without hiding or changing anything that is the user's."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterable
from pathlib import Path

from .._files import SCRATCH_PATTERN, write_atomically

_SIGNATURE = b"# Written by orca_trio, to keep its stores out of git."
_editing = threading.Lock()  # two stores may be opening in one folder


def ignore_folder(folder: Path) -> None:
    """Ignore all of a folder that belongs to one store."""
    if not (folder / ".gitignore").exists():
        _write_rules(folder, [_SIGNATURE, b"*"])


def ignore_files(folder: Path, names: Iterable[str]) -> None:
    """Ignore just these files, unless the folder is the user's, whose rules are theirs to write."""
    with _editing:
        rules = _our_rules(folder)
        if rules is None and _holds_only_stores(folder):
            rules = [_SIGNATURE, b"/.gitignore", f"/{SCRATCH_PATTERN}".encode()]
        if rules and (new := [rule for rule in map(_rule_for, names) if rule not in rules]):
            _write_rules(folder, rules + new)


def _our_rules(folder: Path) -> list[bytes] | None:
    file = folder / ".gitignore"
    rules = file.read_bytes().splitlines() if file.is_file() else []
    return rules if rules[:1] == [_SIGNATURE] else None


def _holds_only_stores(folder: Path) -> bool:
    try:
        return all(map(_is_stores_folder, folder.iterdir()))
    except PermissionError:  # then it is somebody else's
        return False


def _is_stores_folder(entry: Path) -> bool:
    if entry.is_symlink() or not entry.is_dir():
        return False
    return _our_rules(entry) is not None or _holds_only_stores(entry)


def _rule_for(name: str) -> bytes:
    literal = re.sub(r"[\\*?\[ ]", r"\\\g<0>", name)
    # A rule cannot spell a line break, and one left in would start a rule of its own.
    return b"/" + re.sub(r"[\r\n]", "?", literal).encode(errors="surrogateescape")


def _write_rules(folder: Path, rules: list[bytes]) -> None:
    write_atomically(folder / ".gitignore", b"\n".join([*rules, b""]))
