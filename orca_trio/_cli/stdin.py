"""What is piped to `orca-trio run`. Reading blocks, and each fault is a `ValueError` for the user.

A pipe that a slow program has yet to write to looks just like one that a launcher left open.
Waiting for both would hang the command, and waiting for neither would lose input. What tells them
apart is who holds the other end. A shell that makes a pipeline gives that end to a *producer* and
keeps none, whereas a launcher keeps it, and is among our ancestors.

So stdin is read for as long as data keeps coming. After a silence, it is waited for only if it has
a producer. Otherwise the run goes on without the rest, and stderr says so.
"""

from __future__ import annotations

import os
import select
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import trio

from .._display.text import WARNING, one_line
from .files import MOST_BYTES, as_text
from .output import tell

FIRST_SILENCE_SECONDS = 3.0
LATER_SILENCE_SECONDS = 10.0
"""Longer, since whoever has begun to write is likely to go on."""

_TO_WAIT = "to wait for it, pipe the whole prompt and give - as PROMPT"
_TO_SKIP = "to do without it, add </dev/null"


def read_prompt() -> str:
    """All of stdin, however long it takes."""
    return _read(lambda _: True)


def read_piped(timeout: float) -> str:
    """What a file, a pipe or a socket on stdin has to give. A terminal is left alone."""
    return _read(_Patience(timeout).wait_for_more) if _is_redirected() else ""


async def warn_of_late_input() -> None:
    """Tell if stdin holds data that came after `read_piped` had given up."""
    with suppress(OSError):
        if _is_redirected() and _has_unread_data():
            await tell(f"input came on stdin too late, and was not used; {_TO_WAIT}", mark=WARNING)


def _is_redirected() -> bool:
    try:
        kind = stat.S_IFMT(os.fstat(0).st_mode)
    except OSError:
        return False
    # If stdin was closed, Python has none, and its number may have gone to a file of our own.
    usable = sys.__stdin__ is not None and sys.platform != "win32"
    return usable and kind in (stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK)


def _has_unread_data() -> bool:
    """This reads nothing, since whatever comes may be meant for the launcher's next command."""
    import fcntl  # Windows has neither
    import termios

    count = fcntl.ioctl(0, termios.FIONREAD, bytes(4))
    return int.from_bytes(count, sys.byteorder, signed=True) > 0


def _is_readable(seconds: float | None) -> bool:
    return bool(select.select([0], [], [], seconds)[0])


def _read(wait_for_more: Callable[[int], bool]) -> str:
    data = bytearray()
    try:
        while len(data) <= MOST_BYTES and wait_for_more(len(data)):
            try:
                piece = os.read(0, 1 << 20)
            except BlockingIOError:  # a launcher such as Node may have made it non-blocking
                _is_readable(FIRST_SILENCE_SECONDS)
                continue
            if not piece:
                break
            data += piece
    except OSError as error:
        raise ValueError(f"cannot read stdin: {error.strerror}") from None
    return as_text("stdin", bytes(data))


class _Patience:
    """Decides how long stdin is waited for, and says on stderr what it has decided."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._has_told = False

    def wait_for_more(self, received: int) -> bool:
        """Whether there is something to read: more data, or its end."""
        silence = LATER_SILENCE_SECONDS if received else FIRST_SILENCE_SECONDS
        while (left := self._deadline - time.monotonic()) > 0:
            if _is_readable(min(silence, left)):
                return True
            if (producer := _find_producer()) is not None:
                self._announce(producer)
            elif _is_readable(0):  # the producer ended while we looked for it
                return True
            else:
                part = f"the {received} bytes so far" if received else "nothing from it"
                _warn(f"stdin is open but silent, so the prompt has {part}; {_TO_WAIT}")
                return False
        raise ValueError(f"stdin did not end within the --timeout of {self._timeout:g} s")

    def _announce(self, producer: str) -> None:
        if not self._has_told:
            self._has_told = True
            _warn(f"waiting for {one_line(producer)} to finish writing to stdin; {_TO_SKIP}")


def _warn(text: str) -> None:
    trio.run(lambda: tell(text, mark=WARNING))


def _find_producer() -> str | None:
    """The name of a process that is writing to stdin in a pipeline. Only Linux shows who is."""
    import psutil

    writers = _writers_of_stdin()
    ourselves = psutil.Process()
    if writers & {each.pid for each in (ourselves, *ourselves.parents())}:
        return None
    for pid in sorted(writers, reverse=True):  # the youngest is the command, and not its shell
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if not _only_holds_a_pipe_open(name := process.name(), process.cmdline()):
                return name
    return None


def _only_holds_a_pipe_open(name: str, argv: list[str]) -> bool:
    return name == "sleep" or (name == "tail" and argv[-1:] == [os.devnull])


def _writers_of_stdin() -> set[int]:
    try:
        pipe = os.readlink("/proc/self/fd/0")
    except OSError:
        return set()
    writers = set()
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended, or is another user's
            if any(_writes_to(link, pipe) for link in (folder / "fd").iterdir()):
                writers.add(int(folder.name))
    return writers


def _writes_to(link: Path, pipe: str) -> bool:
    # The permissions of a descriptor's link are the mode in which it was opened.
    try:
        return os.readlink(link) == pipe and bool(link.lstat().st_mode & stat.S_IWUSR)
    except OSError:
        return False
