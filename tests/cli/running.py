"""Runs the command as a user would: as a process, on pipes or on a terminal."""

import os
import pty
import re
import shlex
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress

from orca_trio._sandbox.host import mechanism
from tests.support import processes_with

COMMAND = [sys.executable, "-m", "orca_trio"]
WITH_NO_SANDBOX = [
    *(sys.executable, "-c"),
    "from orca_trio._sandbox import host; host.mechanism = lambda: host.Mechanism('it is bare');"
    "import sys; from orca_trio._cli import main; sys.exit(main())",
]
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\u202eevil\r[bold red]markup[/]"
_ESCAPE = re.compile(r"\x1b(?:\[([?\d]*)([A-Za-z])|([78D]))|(.)", re.DOTALL)


def command_line(command, arguments):
    """On a host that cannot confine, a run says so, as a user there would."""
    if mechanism().lack and command[-3:] == COMMAND and arguments[:1] == ("run",):
        return [*command, "run", "--no-sandbox", *arguments[1:]]
    return [*command, *arguments]


class Machine:
    """A folder to work in, and a PATH that holds only what a test puts there."""

    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "bin"
        self.bin.mkdir()
        self.env = {"PATH": str(self.bin), "HOME": str(folder), "TERM": "xterm", "PYTHONUTF8": "1"}

    def install(self, name, script):
        (self.bin / name).write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{script}\n")
        (self.bin / name).chmod(0o755)

    def install_claude(self, argv):
        self.install("claude", f'echo "$@" > "$HOME/arguments"\nexec {shlex.join(argv)} "$@"')

    def run(self, *arguments, command=COMMAND, **options):
        options = {"capture_output": True, "input": b"", "timeout": 60, **options}
        return subprocess.run(
            command_line(command, arguments), env=self.env, cwd=self.folder, **options
        )

    @contextmanager
    def start(self, *arguments, command=COMMAND, **streams):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        streams.setdefault("stdin", subprocess.DEVNULL)
        place = {"env": self.env, "cwd": self.folder}
        with subprocess.Popen(command_line(command, arguments), **place, **streams) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextmanager
    def on_terminal(self, *arguments, keyboard=False, **options):
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 100))
        options.update({"stdin": theirs} if keyboard else {})
        with self.start(*arguments, **{"stdout": theirs, "stderr": theirs, **options}) as process:
            os.close(theirs)
            with open(ours, "r+b", buffering=0) as reader:
                yield process, Terminal(reader)

    def leftovers(self):
        """All but the guardian, which ends a moment after its host."""
        lines = []
        for process in processes_with("HOME", str(self.folder)):
            with suppress(Exception):
                lines.append(" ".join(process.cmdline()))
        return [line for line in lines if line and "guardian" not in line]


class Terminal:
    """What a person would see. An escape that the display has no reason to send is an error."""

    def __init__(self, reader):
        self._reader = reader
        self.raw = b""

    def read_until(self, text):
        while text.encode() not in self.raw:
            assert self._read(), f"{text!r} never came: {self.raw!r}"

    def read_frames(self, count):
        """Read until the live view has been drawn so many more times."""
        due = self.raw.count(b"running") + count
        while self.raw.count(b"running") < due:
            assert self._read(), f"the view was not drawn: {self.raw!r}"

    def type(self, text):
        self._reader.write(text.encode())

    def read_all(self):
        while self._read():
            pass
        return screen_of(self.raw.decode())

    def _read(self):
        try:
            data = self._reader.read(65536)
        except OSError:  # how Linux says that the other side has closed
            data = b""
        self.raw += data
        return bool(data)


def screen_of(output):
    """The lines left on an endless screen after `output`."""
    lines, row, column, saved = [""], 0, 0, (0, 0)
    for number, letter, short, character in _ESCAPE.findall(output):
        if character == "\n" or short == "D":
            row += 1
            lines += [""] * (row + 1 - len(lines))
        elif character == "\r":
            column = 0
        elif character:
            assert character.isprintable(), f"{character!r} reached the terminal"
            lines[row] = lines[row][:column].ljust(column) + character + lines[row][column + 1 :]
            column += 1
        elif short:
            saved = (row, column) if short == "7" else saved
            row, column = saved
        elif letter == "A":
            row -= int(number)
        elif (number, letter) == ("", "J"):
            lines[row:] = [lines[row][:column]]
        else:
            assert letter == "m" or number == "?7", f"unexpected escape {number}{letter}"
    return "\n".join(lines).rstrip().splitlines()
