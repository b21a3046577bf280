"""The launcher's plan on Linux: Landlock for files, and a seccomp filter for what that lacks."""

from __future__ import annotations

import errno
import glob
import os
import socket
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .bounds import Bounds
from .places import folders_above, is_within

_WRITE_FILE, _READ_FILE, _LIST, _MAKE_DEVICES = 1 << 1, 1 << 2, 1 << 3, 1 << 6 | 1 << 11
_MAKE_AND_REMOVE = sum(1 << bit for bit in range(4, 13))
_MOVE, _TRUNCATE, _CONNECT = 1 << 13, 1 << 14, 1 << 16
_FIRST_WITH = {_MOVE: 2, _TRUNCATE: 3, _CONNECT: 9}
"""The version of Landlock that added each right."""
_FIRST_WITH_SCOPES, _ABSTRACT_SOCKETS = 6, 1
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")
_ACCELERATORS = ("/dev/nvidia*", "/dev/dri", "/dev/kfd")


class _SystemCalls(NamedTuple):
    """The numbers of the calls that the filter is about, on one architecture."""

    architecture: int
    socket: int
    truncate: int
    utimensat: int
    on_attributes: Sequence[int]
    """The other calls that change a file's mode, owner, times or extended attributes."""


_GENERIC = (198, 45, 88, (5, 6, 7, 14, 15, 16, 52, 53, 54, 55))
_CALLS = {
    "x86_64": _SystemCalls(
        *(0xC000003E, 41, 76, 280),
        (90, 91, 92, 93, 94, 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 268),
    ),
    "aarch64": _SystemCalls(0xC00000B7, *_GENERIC),
    "riscv64": _SystemCalls(0xC00000F3, *_GENERIC),
}
_NEWER_ON_ATTRIBUTES = (452, 463, 466, 469)
_IO_URING_SETUP = 425  # a ring can open sockets without a system call
_X32_CALLS = 0x40000000

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_REFUSE = (_RETURN, 0, 0, 0x00050000 | errno.EPERM)


def system_calls() -> _SystemCalls | None:
    """The numbers for this machine, or None if no filter can be written for it."""
    return _CALLS.get(os.uname().machine) if sys.maxsize > 2**32 else None


def lacks(version: int) -> list[str]:
    """What this version of Landlock cannot do that a later one can, in words for a user."""
    first_with = {
        "commands cannot rename or link a file into another folder": _FIRST_WITH[_MOVE],
        "a command can empty a file that it may only read": _FIRST_WITH[_TRUNCATE],
        "abstract Unix sockets stay in reach with the network off": _FIRST_WITH_SCOPES,
        "a daemon's socket, such as Docker's, cannot be hidden": _FIRST_WITH[_CONNECT],
    }
    return [f"before Landlock {n}, {lack}" for lack, n in first_with.items() if version < n]


def needing_masks(bounds: Bounds) -> list[str]:
    """The hidden paths that lie in a writable folder, where only a mount can hide them."""
    folders = tuple(f"{folder.rstrip('/')}/" for folder in bounds.writable)
    inside = [path for path in bounds.hidden if path.startswith(folders)]
    return _outermost(inside)


def plan(bounds: Bounds, version: int, spare: str, *, can_filter: bool) -> dict[str, Any]:
    """What the launcher is to do.

    Args:
        bounds: What to enforce.
        version: That of the kernel's Landlock.
        spare: An empty folder that the launcher may mount on.
        can_filter: Whether there can be a seccomp filter.
    """
    known = _WRITE_FILE | _READ_FILE | _LIST | _MAKE_AND_REMOVE
    known |= sum(right for right, first in _FIRST_WITH.items() if version >= first)
    online = bounds.network is not False
    scopes = _ABSTRACT_SOCKETS if version >= _FIRST_WITH_SCOPES and not online else 0
    devices = [f"/dev/{name}" for name in _DEVICES]
    devices += [] if bounds.read_only else [p for each in _ACCELERATORS for p in glob.glob(each)]
    # A folder above a hidden one must stay listable, and the right to list reaches all beneath it.
    rules = [("/", _LIST), *((device, known & (_WRITE_FILE | _TRUNCATE)) for device in devices)]
    rules += [(path, known & ~_MAKE_DEVICES) for path in _outermost(bounds.writable)]
    masked = needing_masks(bounds)
    pinned = folders_above((*masked, *bounds.locked), bounds.writable)
    pinned -= set(_outermost(bounds.writable))  # no command can rename these
    return {
        "handled": struct.pack("=3Q", known, 0, scopes),
        "for_files": known & (_WRITE_FILE | _READ_FILE | _TRUNCATE | _CONNECT),
        "to_read": _READ_FILE | (known & _CONNECT if online else 0),
        "readable": _encoded(["/", bounds.cwd]),
        "hidden": _encoded([path for path in bounds.hidden if path not in masked]),
        "rules": [(os.fsencode(path), rights) for path, rights in rules],
        "masked": _encoded(masked),
        "locked": _encoded(bounds.locked),
        "unlocked": _encoded(bounds.unlocked),
        "pinned": _encoded(sorted(pinned)),
        "spare": os.fsencode(spare),
        "filter": _filter(bounds, version) if can_filter else b"",
    }


def _filter(bounds: Bounds, version: int) -> bytes:
    calls = system_calls()
    assert calls is not None
    refused = [calls.truncate] if version < _FIRST_WITH[_TRUNCATE] else []
    only_with: dict[int, tuple[int, Sequence[int]]] = {}
    if bounds.network is False:
        refused.append(_IO_URING_SETUP)
        # A daemon would write for a read-only command, so it gets only sockets that Landlock rules.
        local = not bounds.read_only or version >= _FIRST_WITH[_CONNECT]
        only_with[calls.socket] = (0, [socket.AF_NETLINK, *([socket.AF_UNIX] if local else [])])
    if bounds.read_only:
        refused += [*calls.on_attributes, *_NEWER_ON_ATTRIBUTES]
        only_with[calls.utimensat] = (1, [0])  # with no path, as `touch` calls it on a new file
    if not refused:
        return b""
    steps = _program(calls.architecture, refused, only_with)
    return b"".join(struct.pack("=HBBI", *step) for step in steps)


def _program(
    architecture: int, refused: Sequence[int], only_with: Mapping[int, tuple[int, Sequence[int]]]
) -> Iterator[tuple[int, int, int, int]]:
    """Classic BPF: an operation, how far to jump if true, how far if false, and an operand.

    `only_with` maps a call to the place of one of its arguments, and the values allowed there.
    """
    yield from ((_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), _REFUSE)
    yield from ((_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), _REFUSE)
    for number in refused:
        yield from ((_IF_EQUAL, 0, 1, number), _REFUSE)
    for number, (place, values) in only_with.items():
        yield _IF_EQUAL, 0, 2 * len(values) + 2, number
        yield _LOAD, 0, 0, _ARGUMENTS + 8 * place
        for value in values:
            yield from ((_IF_EQUAL, 0, 1, value), _ALLOW)
        yield _REFUSE
    yield _ALLOW


def _outermost(paths: Sequence[str]) -> list[str]:
    return [a for a in paths if not any(a != b and is_within(a, b) for b in paths)]


def _encoded(paths: Sequence[str]) -> list[bytes]:
    return [os.fsencode(path) for path in paths]
