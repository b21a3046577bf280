"""The empty folders that Codex mounts on, at the top of each writable folder, on Linux.

All commands that can write to a folder share its placeholders. To remove one fails a command that
is starting, and unmounts it from one that is running. So each command and edit signs a registry
in its `TMPDIR`, and the last to end removes them. That works only if all have the one registry,
and if we heed it too when we clear up after a command that was killed.
"""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import trio

_REGISTRY = "codex-bwrap-synthetic-mount-targets"
_LOCK_POLL_SECONDS = 0.002
_LOCK_GRACE_SECONDS = 1.0


def common_temp() -> str | None:
    """The host's `TMPDIR`, which all runs can agree on, and which the user's own Codex has."""
    folder = os.environ.get("TMPDIR") or "/tmp"
    is_usable = os.path.isabs(folder) and os.access(folder, os.W_OK | os.X_OK)
    return folder if sys.platform == "linux" and is_usable else None


async def remove_unused(paths: Iterable[Path]) -> None:
    """Remove those that no live command has signed for. Bounded, and a cancel does not cut it."""
    with trio.move_on_after(_LOCK_GRACE_SECONDS, shield=True), suppress(OSError):
        left = list(filter(os.path.lexists, paths))
        while left:
            try:
                _remove_unused_now(left)
                break
            except BlockingIOError:
                await trio.sleep(_LOCK_POLL_SECONDS)


def _remove_unused_now(paths: Iterable[Path]) -> None:
    """These few calls are quick, so no worker is used. Raises if Codex has the registry's lock."""
    import fcntl  # Windows lacks it

    registry = Path(common_temp() or "/tmp", f"{_REGISTRY}-{os.geteuid()}")
    lock = None
    with suppress(OSError):  # then no command has signed it
        lock = os.open(registry / "lock", os.O_RDONLY | os.O_NONBLOCK)
    try:
        if lock is not None:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for path in paths:
            signatures = registry / _key_of(path)
            if not _has_a_live_signer(signatures):
                shutil.rmtree(signatures, ignore_errors=True)
                with suppress(OSError):
                    path.rmdir()
    finally:
        if lock is not None:
            os.close(lock)


def _key_of(path: Path) -> str:
    """The FNV-1a hash of its real path."""
    value = 0xCBF29CE484222325
    for byte in os.fsencode(os.path.realpath(path)):
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return f"{value:016x}"


def _has_a_live_signer(signatures: Path) -> bool:
    with suppress(OSError):
        return any(map(_is_running, os.listdir(signatures)))
    return False


def _is_running(pid: str) -> bool:
    """A command that was killed a moment ago may be a zombie still."""
    with suppress(OSError):
        return Path("/proc", pid, "stat").read_bytes().rpartition(b") ")[2][:1] not in b"ZX"
    return False
