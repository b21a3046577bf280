"""Stands between an adapter and its agent: `relay.py LOG PLAN PROGRAM [ARGUMENT...]`.

It starts the agent, passes its input and output on, and ends as the agent does. What the agent was
told goes to `LOG.in`, and what it said to `LOG.out`. The plan is a `Mischief` as JSON, which says
how the output is to be changed on its way. If stderr fills up for good, `LOG.stuck` is written.

This runs as a script in a bare Python, and so imports nothing from the package.
"""

from __future__ import annotations

import _thread
import json
import os
import select
import signal
import stat
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:  # every import slows each start of an agent
    from collections.abc import Iterator
    from typing import Any

_TYPE_KEYS = ("type", "event", "kind", "op", "tag", "t", "ev")
_UNKNOWN = "orca_trio_unknown"
_PADDING_BYTES = 3 * 1024 * 1024
_FLOOD_LINES = 2048
_FLOOD_LINE = (
    b"warning: this is only noise, which check_backend adds to fill the pipe. " * 2 + b"\n"
)
_CUTS_IN_A_WRITE = 6
_READ_SECONDS = 0.02
_PR_SET_PDEATHSIG = 1


def strings_in(value: object) -> Iterator[str]:
    """Every string among the values of some JSON data."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from strings_in(part)


def message_in(line: bytes) -> dict[str, Any] | None:
    """The JSON object that is this line, if it is one."""
    try:
        message = json.loads(line)
    except ValueError:
        return None
    return message if isinstance(message, dict) else None


def begins_the_text(message: object, text: str) -> bool:
    """Whether the message carries the start of the scenario's text, or all of it."""
    return any(each and text.startswith(each) for each in strings_in(message))


class Relay:
    """The agent's output, on its way to the adapter."""

    def __init__(self, log: str, plan: dict[str, Any]) -> None:
        self._log = log
        self._plan = plan
        self._partial = b""
        self._has_reached_the_text = False

    def note(self, suffix: str, data: bytes) -> None:
        """Append to one of the logs."""
        with open(f"{self._log}.{suffix}", "ab") as file:
            file.write(data)

    def take(self, data: bytes) -> None:
        """Pass on what the agent has written, with the plan's changes."""
        if not self._plan["by_line"]:
            self._flood_once()
            self._pass_on(data)
            return
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            message = message_in(line)
            self._pass_on((line if message is None else self._changed(line, message)) + b"\n")

    def finish(self) -> None:
        """Pass on a last line that has no end."""
        self._pass_on(self._partial)

    def _changed(self, line: bytes, message: dict[str, Any]) -> bytes:
        plan, original = self._plan, json.dumps(message)
        if plan["swaps"] and json.dumps(message := self._swapped(message)) != original:
            line = json.dumps(message).encode()
        if plan["unescape"]:
            line = json.dumps(message, ensure_ascii=False).encode(errors="backslashreplace")
        if self._has_reached_the_text or not begins_the_text(message, plan["text"]):
            return line
        if plan["exit_before_text"]:
            raise SystemExit(1)
        self._flood_once()
        if plan["unknown"]:
            self._pass_on(json.dumps(_of_unknown_type(message, plan["text"])).encode() + b"\n")
        return line.replace(b"{", b"{" + b" " * _PADDING_BYTES, 1) if plan["pad"] else line

    def _swapped(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: self._swapped(part, name) for name, part in value.items()}
        if isinstance(value, list):
            return [self._swapped(part, key) for part in value]
        for name, old, new in self._plan["swaps"]:
            if name == key and type(old) is type(value) and old == value:
                return new
        return value

    def _flood_once(self) -> None:
        has_flooded, self._has_reached_the_text = self._has_reached_the_text, True
        seconds = self._plan["flood_seconds"]
        if has_flooded or not seconds or not self._plan["has_stderr"]:
            return
        for _ in range(_FLOOD_LINES):
            if not select.select([], [2], [], seconds)[1]:
                self.note("stuck", b"stderr")
                return
            os.write(2, _FLOOD_LINE)

    def _pass_on(self, data: bytes) -> None:
        self.note("out", data.replace(b" " * _PADDING_BYTES, b"") if self._plan["pad"] else data)
        start = 0
        for cut in self._cuts_in(data):
            _write_all(1, data[start:cut])
            start = cut
            _wait_until_read()
        _write_all(1, data[start:])

    def _cuts_in(self, data: bytes) -> list[int]:
        if self._plan["split"] and not data.isascii():
            return [index + 1 for index, byte in enumerate(data) if byte >= 0xC0][:_CUTS_IN_A_WRITE]
        return [1] if self._plan["cut"] and len(data) > 1 and data[:1].isascii() else []


class RelayedAgent:
    """The agent's process."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.exit_code: int | None = None

    def send_signal(self, number: int) -> None:
        """Do nothing once it has been waited for, since its id may then be another process's."""
        if self.exit_code is None:
            os.kill(self._pid, number)

    def wait(self, flags: int) -> None:
        """Set `exit_code` if it has exited."""
        exited, status = os.waitpid(self._pid, flags)
        self.exit_code = os.waitstatus_to_exitcode(status) if exited else None


def _of_unknown_type(message: dict[str, Any], text: str) -> dict[str, Any]:
    """What a later version of the agent might send, in the envelope of a real message."""
    envelope = {
        key: value
        for key, value in message.items()
        if not isinstance(value, dict | list) and not begins_the_text(value, text)
    }
    if "method" in message:
        envelope.pop("id", None)
        return {**envelope, "method": _UNKNOWN, "params": {}}
    if keys := [key for key in _TYPE_KEYS if isinstance(message.get(key), str)]:
        return {**envelope, **dict.fromkeys(keys, _UNKNOWN)}
    return {_UNKNOWN: True}


def _wait_until_read() -> None:
    import fcntl
    import termios

    # Only Linux tells the writer how much of a pipe is unread. Elsewhere one pause has to do.
    for _ in range(50):
        time.sleep(_READ_SECONDS / 4 if sys.platform == "linux" else _READ_SECONDS)
        if sys.platform != "linux" or not any(fcntl.ioctl(1, termios.FIONREAD, bytes(4))):
            return


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        select.select([], [descriptor], [])
        rest = rest[os.write(descriptor, rest[:65536]) :]


def _pass_input(relay: Relay, to_agent: int) -> None:
    try:
        while select.select([0], [], []) and (data := os.read(0, 65536)):
            relay.note("in", data)
            _write_all(to_agent, data)
    except OSError:
        pass  # the agent has stopped reading, which the adapter will learn from its exit
    os.close(to_agent)


def _start_agent(argv: list[str], stdin: int, stdout: int) -> int:
    if pid := os.fork():
        return pid
    try:
        os.dup2(stdin, 0)
        os.dup2(stdout, 1)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        if sys.platform == "linux":  # an adapter that kills the relay means to kill the agent
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.execvp(argv[0], argv)
    finally:
        os._exit(127)


def _pass_output(relay: Relay, from_agent: int, agent: RelayedAgent) -> int:
    """Go on until the agent has exited, though its children may hold the pipe. Give its code."""
    watched = [from_agent]
    while True:
        if select.select(watched, [], [], _READ_SECONDS if agent.exit_code is None else 0)[0]:
            if data := os.read(from_agent, 65536):
                relay.take(data)
                continue
            watched = []
        if agent.exit_code is not None:
            relay.finish()
            return agent.exit_code
        agent.wait(os.WNOHANG if watched else 0)


def _main(log: str, plan_as_json: str, *argv: str) -> None:
    plan = json.loads(plan_as_json)
    relay = Relay(log, plan)
    from_agent, stdout = os.pipe()
    is_piped = plan["has_stdin"] and stat.S_ISFIFO(os.fstat(0).st_mode)
    stdin, to_agent = os.pipe() if is_piped else (0, 0)
    agent = RelayedAgent(_start_agent(list(argv), stdin, stdout))
    os.close(stdout)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: agent.send_signal(number))
    if to_agent:
        os.close(stdin)
        _thread.start_new_thread(_pass_input, (relay, to_agent))
    try:
        exit_code = _pass_output(relay, from_agent, agent)
    except (SystemExit, OSError):
        agent.send_signal(signal.SIGKILL)
        os._exit(1)
    if plan["exit_cleanly"]:
        os._exit(0)
    if exit_code < 0:
        if -exit_code != signal.SIGKILL:
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code)


if __name__ == "__main__":
    _main(*sys.argv[1:])
