"""Notes what a backend does to its host: the programs that it starts and the files that it writes.

It works for any adapter, whether that uses our process layer, Trio's or the standard library's.
All of them start programs with `subprocess.Popen`, whose constructor is wrapped while a check runs,
and Python's audit hook tells of files and connections. A context variable says whose doing each
is, so the rest of the host is neither noted nor disturbed.
"""

from __future__ import annotations

import contextvars
import errno
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import attrs
import psutil

from . import relay

_LARGEST_FILE_BYTES = 1024 * 1024
_GUARDIAN = "orca-trio-guardian"

_current = contextvars.ContextVar["Footprints | None"]("orca_trio.footprints", default=None)


@attrs.frozen(kw_only=True)
class Mischief:
    """What the relay does to an agent's output. By default it only takes notes."""

    unescape: bool = False
    """Write JSON's `\\u` escapes as the characters that they stand for."""
    cut: bool = False
    """End a write after the first byte of a message, and wait for the adapter to read it."""
    split: bool = False
    """The same, in the middle of a character."""
    pad: bool = False
    """Put megabytes of spaces into the message that begins the text."""
    unknown: bool = False
    """Before that message, send one of a type that nobody knows."""
    flood_seconds: float = 0
    """Before it, write more to stderr than a pipe holds. Give up if stuck for this long."""
    exit_before_text: bool = False
    """Exit with 1 in place of that message."""
    exit_cleanly: bool = False
    """Exit with 0, however the agent ends."""
    swaps: Sequence[tuple[str, object, object]] = ()
    """Each is a key, a value to look for under it, and the value to send instead."""

    @property
    def by_line(self) -> bool:
        """Whether it needs an agent that writes lines of JSON."""
        return bool(
            self.unescape or self.pad or self.unknown or self.exit_before_text or self.swaps
        )


@attrs.frozen(eq=False)
class Launch:
    """One program that the backend started, or tried to."""

    argv: tuple[str, ...]
    cwd: str
    env: Mapping[str, str]
    has_stderr_pipe: bool
    log: Path | None
    """Where its relay takes notes, if it has one."""

    @property
    def program(self) -> str:
        """The program's name, without its folder."""
        return os.path.basename(self.argv[0])

    def logged(self, suffix: str) -> bytes:
        """One of the relay's logs. This blocks."""
        with suppress(FileNotFoundError):
            return Path(f"{self.log}.{suffix}").read_bytes() if self.log else b""
        return b""


@attrs.define(eq=False)
class Footprints:
    """What was done in one `noting` block, and in the tasks and threads that were started in it."""

    folder: Path
    """Where relays keep their logs."""
    text: str
    """What the agent is to say."""
    mischief: Mischief | None = None
    """None starts programs with no relay."""
    hidden: Collection[str] = ()
    """The names of the programs that seem to be missing."""
    launches: list[Launch] = attrs.Factory(list)
    processes: dict[psutil.Process, Launch] = attrs.Factory(dict)
    """Each is identified as it starts, so a later process with its id is never taken for it."""
    has_forked: bool = False
    """Whether it has started a process without `Popen`, which is then not among `processes`."""
    has_connected: bool = False
    """Whether it has connected a socket, by which it may have sent what we cannot see."""
    has_listened: bool = False
    """Whether it has bound a socket, on which it may have answered what we cannot see."""
    temporary: set[str] = attrs.Factory(set)
    """The temporary files and folders that it has made."""
    _written: dict[str, bytes] = attrs.Factory(dict)

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Take notes for the length of a block, which must be within `watching_the_host`."""
        with _noted_in(self):
            yield

    def forget(self) -> None:
        """Start the notes afresh, so that they tell only of the next run."""
        for notes in (self.launches, self.temporary, self._written):
            notes.clear()

    def files_written(self) -> list[bytes]:
        """What the files that it wrote hold, or held before they were removed. This blocks."""
        for path in list(self._written):
            self._written[path] = contents_of(path) or self._written[path]
        return list(self._written.values())

    def running(self) -> list[psutil.Process]:
        """Those of its programs that have not exited."""
        return list(filter(_is_alive, list(self.processes)))

    def _note_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.connect":
            self.has_connected = True
        elif event == "socket.bind":
            self.has_listened = True
        elif event in _FORKS:
            self.has_forked = True
        elif event in ("os.remove", "os.rename", "shutil.rmtree"):
            self.files_written()
        elif isinstance(arguments[0], str | bytes | os.PathLike):
            if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
                return
            path = os.path.abspath(os.fsdecode(arguments[0]))
            self._written.setdefault(path, b"")
            if event.startswith("tempfile") or _seems_temporary(path):
                self.temporary.add(path)

    def _start(self, construct: Callable[..., int], args: Any, keywords: dict[str, Any]) -> None:
        """Note a launch, and make it with `construct`, which gives the id of the process."""
        args = args if _is_one_word(args) else list(args)
        launch = self._note_launch(args, keywords)
        if launch.program in self.hidden and not keywords.get("shell"):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), launch.argv[0])
        if self.mischief is not None and launch.log is not None:
            args = self._relay_command(launch, self.mischief, keywords.get("stdin") is not None)
            keywords = keywords | {"shell": False}
        with _noted_in(None), suppress(psutil.Error):
            self.processes[psutil.Process(construct(args, **keywords))] = launch

    def _note_launch(self, args: Any, keywords: Mapping[str, Any]) -> Launch:
        argv = [os.fsdecode(each) for each in ([args] if _is_one_word(args) else args)]
        uses_shell = keywords.get("shell", False)
        env = os.environ if keywords.get("env") is None else keywords["env"]
        launch = Launch(
            ("/bin/sh", "-c", *argv) if uses_shell else tuple(argv),
            os.fsdecode(keywords.get("cwd") or os.getcwd()),
            {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()},
            keywords.get("stderr") not in (None, subprocess.STDOUT, subprocess.DEVNULL),
            None,
        )
        if self.mischief is not None and _can_relay(launch, keywords):
            launch = attrs.evolve(launch, log=self.folder / f"relay-{os.urandom(4).hex()}")
        self.launches.append(launch)
        return launch

    def _relay_command(self, launch: Launch, mischief: Mischief, has_stdin: bool) -> list[Any]:
        plan = attrs.asdict(mischief) | {
            "by_line": mischief.by_line,
            "text": self.text[:1000],
            "has_stdin": has_stdin,
            "has_stderr": launch.has_stderr_pipe,
        }
        return [sys.executable, "-IS", relay.__file__, launch.log, json.dumps(plan), *launch.argv]


@contextmanager
def _noted_in(footprints: Footprints | None) -> Iterator[None]:
    token = _current.set(footprints)
    try:
        yield
    finally:
        _current.reset(token)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def contents_of(path: str) -> bytes:
    """The start of a regular file, or nothing. This blocks."""
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(_LARGEST_FILE_BYTES)
    return b""


def kill_descendants(processes: Sequence[psutil.Process], *, and_themselves: bool) -> None:
    """Kill what descends from programs that the backend under test started. This blocks."""
    for process in processes:
        with suppress(psutil.Error):
            family = process.children(recursive=True)
            for member in [process, *family] if and_themselves else family:
                with suppress(psutil.Error):
                    member.kill()  # psutil refuses if the id has been given to another process


def _seems_temporary(path: str) -> bool:
    return os.path.dirname(path) in (tempfile.tempdir, "/tmp", os.getcwd()) or path.endswith(".tmp")


def _is_one_word(args: object) -> bool:
    return isinstance(args, str | bytes | os.PathLike)


def _can_relay(launch: Launch, keywords: Mapping[str, Any]) -> bool:
    if keywords.get("executable") or keywords.get("stdout") in (None, subprocess.DEVNULL):
        return False
    # A program that is missing has to fail in `Popen`, as it would with no relay.
    program = launch.argv[0]
    program = os.path.join(launch.cwd, program) if os.sep in program else program
    return shutil.which(program, path=launch.env.get("PATH", os.defpath)) is not None


_FORKS = ("os.fork", "os.forkpty", "os.posix_spawn", "os.system")
_AUDITED = frozenset(
    {
        *_FORKS,
        *("open", "os.mkdir", "tempfile.mkstemp", "tempfile.mkdtemp"),
        *("os.remove", "os.rename", "shutil.rmtree", "socket.connect", "socket.bind"),
    }
)


@functools.cache
def _install_audit_hook() -> None:
    """Python cannot remove a hook, so this one stays, and does nothing outside a check."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _AUDITED and (footprints := _current.get()) is not None:
            with suppress(OSError):
                footprints._note_event(event, arguments)

    sys.addaudithook(hook)


class _PopenWrapper:
    """Wraps the constructor of `Popen` for as long as any check needs that."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._original: Any = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            _install_audit_hook()
            if not self._users:
                self._original = subprocess.Popen.__init__
                subprocess.Popen.__init__ = _noting_launches(self._original)  # type: ignore[method-assign]
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    subprocess.Popen.__init__ = self._original  # type: ignore[method-assign]


def _noting_launches(construct: Any) -> Any:
    @functools.wraps(construct)
    def wrapper(process: Any, args: Any, *more: Any, **keywords: Any) -> None:
        def start(args: Any, **keywords: Any) -> int:
            construct(process, args, *more, **keywords)
            return int(process.pid)

        # The guardian serves the whole host, and belongs to no run.
        if (footprints := _current.get()) is None or more or _GUARDIAN in str(args):
            construct(process, args, *more, **keywords)
        else:
            footprints._start(start, args, keywords)

    return wrapper


watching_the_host = _PopenWrapper().installed
"""A block in which notes can be taken. Enter it outside any Trio run that may be abandoned."""
