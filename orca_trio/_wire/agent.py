"""An agent CLI's process, as a transport that speaks JSON lines, and the backend that runs it."""

from __future__ import annotations

import os
import shutil
import signal
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, ClassVar, Self, TypeVar

import attrs
import msgspec
import trio

from .._conversation.adapter import Transport
from .._conversation.backend import Backend
from .._conversation.options import RunOptions
from .._conversation.turn import Turn
from .._logs import logger
from .._process.child import EOF_GRACE_SECONDS, Child, SpawnError, spawn
from .._process.lines import Line, LineFramer, LineTooLong, Tail
from .._tasks import open_plain_nursery
from .._values.errors import AnyError, BackendFailed, OrcaError, Result
from .._values.outcomes import Reply
from .decoding import MessageDecoder, Stray
from .failures import describe_failure, kind_named_in
from .feed import Feed, PendingRequests
from .translator import Translator


@attrs.frozen
class Program:
    """An agent's executable, and what to tell a user who lacks it."""

    tag: str
    executable: str
    package: str | None = None
    """Its name on npm."""
    tested_version: str | None = None

    @property
    def install_command(self) -> str | None:
        """How to install or upgrade it."""
        return self.package and f"npm install -g {self.package}"

    def argv(self, options: RunOptions, args: Sequence[str]) -> list[str]:
        """The whole command line: `command` or the executable, `args`, then `extra_args`."""
        name, *prefix = options.command or (self.executable,)
        if "PATH" not in options.environ and os.sep not in name:
            name = shutil.which(name) or name  # as `inherit_env=False` alone should still find it
        return [name, *prefix, *args, *options.extra_args]


T = TypeVar("T", bound=Translator)

_STDERR_BYTES = 8192
_STRAY_LINES_KEPT = 20
_STRAY_NOTICES_PER_TURN = 1000
_INTERRUPT_GRACE_SECONDS = 1.0
_SHARED_INTERRUPT_GRACE_SECONDS = 5.0  # giving up would fail the other conversations too


class AgentProcess(Transport):
    """Subclass it with a `receive`, enter `running` in `connect`, and `follow` each turn.

    Once the process has gone, whatever waits on it raises a `BackendFailed` that says why.
    """

    message_type: ClassVar[Any] = dict[str, Any]
    """What each line of stdout is decoded as."""

    eof_grace: ClassVar[float] = EOF_GRACE_SECONDS
    """How long it may take to exit once stdin closes, before it is sent SIGTERM."""

    nursery: trio.Nursery
    """For tasks that live as long as the `running` block."""

    def __init__(self, program: Program, options: RunOptions) -> None:
        self.program = program
        self.options = options
        self.requests = PendingRequests()
        self.feeds: list[Feed[Any]] = []
        """The turns being followed, oldest first."""
        self.spoke = False
        """Whether it has sent any protocol. If it exits before then, it failed to launch."""
        self._error: AnyError | None = None
        self._framer = LineFramer(options.limits.line_bytes)
        self._decoder = MessageDecoder(self.message_type)
        self._stderr = Tail(_STDERR_BYTES)
        self._strays: deque[str] = deque(maxlen=_STRAY_LINES_KEPT)
        self._unreported: deque[str] = deque(maxlen=_STRAY_LINES_KEPT)
        self._notices_left = _STRAY_NOTICES_PER_TURN

    def receive(self, message: Any) -> None:
        """Handle one message, without blocking. By default, the newest turn gets it."""
        if self.feeds:
            self.feeds[-1].push(message)

    def receive_all(self, messages: Sequence[Any]) -> None:
        """Handle the messages of one read."""
        for message in messages:
            self.receive(message)

    def receive_stray(self, text: str) -> None:
        """Handle a line that is not protocol. By default, it becomes a `Notice`."""
        self._strays.append(text)
        self._notices_left -= 1
        if self._notices_left < 0:
            return
        if self._notices_left == 0:
            text = "further stray output is not reported"
        if len(self.feeds) == 1:  # among several, it might be about another's business
            self.feeds[0].notice(text)
        elif not self.feeds:
            self._unreported.append(text)

    def diagnose(self, exit_code: int, output: str) -> BackendFailed:
        """Say why the process exited. `output` is the end of its stray lines and stderr."""
        tag = self.program.tag
        if not self.spoke and exit_code > 0 and kind_named_in(output) == "auth":
            return describe_failure(tag, f"{tag} has no usable credentials", kind="auth")
        if not self.spoke and exit_code > 0:
            message = f"{tag} exited with {exit_code} as it started; check extra_args"
            if self.program.tested_version:
                upgrade = self.program.install_command
                message += f", and upgrade it if it is older than {self.program.tested_version}"
                message += f" ({upgrade})" if upgrade else ""
            return BackendFailed(tag, message, "launch")
        return BackendFailed(tag, f"{tag} {_ending(exit_code)} before it answered", "crashed")

    @asynccontextmanager
    @trio.lowlevel.enable_ki_protection
    async def running(
        self, args: Sequence[str] = (), env: Mapping[str, str | None] | None = None
    ) -> AsyncIterator[Self]:
        """Run the program with `args`, and with `env` laid over the run's environment."""
        environ = {**self.options.environ, **(env or {})}
        try:
            async with (
                spawn(
                    self.program.argv(self.options, args),
                    cwd=self.options.cwd,
                    env={name: value for name, value in environ.items() if value is not None},
                    on_stdout=self._read,
                    on_stderr=self._stderr.feed,
                    keep_daemons=self.options.keep_daemons,
                    eof_grace=self.eof_grace,
                    needs_exit_code=False,  # an agent's answer is on stdout
                    is_idle=lambda: self.spoke and not self.feeds,
                ) as self._child,
                open_plain_nursery() as self.nursery,
            ):
                logger.debug("%s: process %d started", self.program.tag, self._child.pid)
                self.nursery.start_soon(self._report_exit, self._child)
                self.nursery.start_soon(self._report_hang_up, self._child)
                yield self
                self.nursery.cancel_scope.cancel()
        except SpawnError as error:
            raise self._launch_failure(error) from error.__cause__
        finally:
            self.fail(BackendFailed(self.program.tag, "the process was stopped", "crashed"))

    @property
    def alive(self) -> bool:
        return self._error is None and self._child.running

    async def tidy(self) -> None:
        await self._child.kill_leftovers()

    def send(self, message: object) -> None:
        """Write one line of JSON. Never blocks, and does nothing once the process has gone."""
        self._child.send(msgspec.json.encode(message) + b"\n")

    def follow(
        self,
        turn: Turn[Any],
        translator: T,
        interrupt: Callable[[Feed[T]], Awaitable[object]] | None = None,
    ) -> Feed[T]:
        """Attach a turn until its cleanup.

        If the translator has not `ended` by then, `interrupt` must stop the agent and wait until
        it has stopped. Without one, or if it fails or is slow, the process is ended instead.
        """
        feed = Feed(turn, translator)
        self.feeds.append(feed)
        self._notices_left = _STRAY_NOTICES_PER_TURN
        turn.on_cleanup(lambda: self._leave(feed, interrupt))
        while self._unreported:
            feed.notice(self._unreported.popleft())
        if self._error is not None:
            feed.fail(self._error)
        return feed

    def fail(self, error: AnyError) -> None:
        """Give the process up: fail whatever waits on it, and have the runtime replace it."""
        if self._error is None:
            self._error = error
            self.requests.fail(error)
            for feed in self.feeds:
                feed.fail(error)

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Emit all that is pushed in this block at once. Reads of stdout do so already."""
        feeds = list(self.feeds)
        for feed in feeds:
            feed.held = True
        try:
            yield
        finally:
            for feed in feeds:
                feed.held = False
                feed.flush()

    async def _leave(
        self, feed: Feed[T], interrupt: Callable[[Feed[T]], Awaitable[object]] | None
    ) -> None:
        try:
            if not feed.translator.ended and not await self._interrupt(feed, interrupt):
                message = "the process was ended, because a turn on it would not stop"
                self.fail(BackendFailed(self.program.tag, message, "crashed"))
                await self._child.stop(eof_grace=0)
        finally:
            feed.close()
            self.feeds.remove(feed)

    async def _interrupt(
        self, feed: Feed[T], interrupt: Callable[[Feed[T]], Awaitable[object]] | None
    ) -> bool:
        if interrupt is None or not self.alive:
            return False
        await self._child.remember_descendants()
        shared = any(other.turn.nursery is not feed.turn.nursery for other in self.feeds)
        grace = _SHARED_INTERRUPT_GRACE_SECONDS if shared else _INTERRUPT_GRACE_SECONDS
        with trio.move_on_after(grace), suppress(OrcaError):
            await interrupt(feed)
            return True
        return False

    def _read(self, data: bytes) -> None:
        if self._error is not None:
            return
        try:
            lines = self._framer.feed(data)
        except LineTooLong as error:
            self._deliver(error.lines)
            self.fail(BackendFailed(self.program.tag, str(error), "limit"))
            return
        if len(lines) == 1 and (messages := self._decoder.decode_clean(lines)):
            self.spoke = True  # the short way, for tokens that arrive at a model's pace
            self.receive_all(messages)
        else:
            self._deliver(lines)

    def _deliver(self, lines: Sequence[Line]) -> None:
        if (messages := self._decoder.decode_clean(lines)) is not None:
            self._dispatch(messages)
            return
        for line in lines:
            if self._notices_left <= 0 and b"{" not in line:  # a flood must not stall the loop
                continue
            if isinstance(message := self._decoder.decode(line), Stray):
                self.receive_stray(message.text)
            elif message is not None:
                self._dispatch([message])

    def _dispatch(self, messages: Sequence[Any]) -> None:
        if messages:
            self.spoke = True
            with self.batch():
                self.receive_all(messages)

    @trio.lowlevel.enable_ki_protection
    async def _report_exit(self, child: Child) -> None:
        exit_code = await child.wait()
        self._deliver(self._framer.finish())
        output = "\n".join([*self._strays, self._stderr.text()]).strip()[-_STDERR_BYTES:]
        error = self.diagnose(exit_code, output)
        self.fail(attrs.evolve(error, exit_code=exit_code, stderr=output or None))

    @trio.lowlevel.enable_ki_protection
    async def _report_hang_up(self, child: Child) -> None:
        if await child.hangs_up():
            self._deliver(self._framer.finish())
            message = f"{self.program.tag} closed its output before it answered"
            stderr = self._stderr.text().strip() or None
            self.fail(BackendFailed(self.program.tag, message, "crashed", stderr=stderr))

    def _launch_failure(self, error: SpawnError) -> BackendFailed:
        message = str(error)
        if error.missing and self.program.install_command:
            message += f"; install it with `{self.program.install_command}`, or set command="
        return BackendFailed(self.program.tag, message, "launch")


def _ending(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with {exit_code}"
    return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"


class TranslatingBackend(Backend):
    """A backend whose turns go through a `Translator`, and so can be recorded and replayed."""

    translator: type[Translator]

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Hand the turn to the transport's own `drive`."""
        reply: Result[Reply, AnyError] = await turn.transport.drive(turn)
        return reply
