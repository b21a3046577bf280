"""An agent CLI's process, as a transport that speaks JSON lines, and the backend that runs it.

A process is running, and then it has failed, for good: it exited, closed its output, or was given
up. The first failure is kept, and goes to all that waits on the process then or later. A running
process can also be *retired*, which disturbs nobody, and only keeps later turns off it.

One reader takes the process's output, and hands each message to `receive`. A turn gets messages
from `follow` until its cleanup. If the agent is still at work by then, it is interrupted, and the
commands that it was running are killed. An agent that cannot be interrupted is ended, so no agent
ever works on for a run that has its outcome.

A process that was kept for reuse may have died while it waited. If it is certain that it never saw
the prompt, the turn raises `StaleTransport` and is repeated on a new process. In any doubt the run
fails as `crashed`, so that no work is done twice.

It may also have frozen. When a turn on a shared process is stopped before it could send its prompt,
the process is pinged, and later turns wait for the answer. If none comes they go to a new process,
so the sessions that were idle on it do not each pay a timeout. Unless a turn is running on it, it
is also ended, since it may hold a lock that the new process needs.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, ClassVar, Self, TypeVar

import attrs
import trio

from .._conversation.adapter import StaleTransport, Transport
from .._conversation.backend import Backend
from .._conversation.deadlines import outlast
from .._conversation.options import Limits, RunOptions, lay_over_host
from .._conversation.turn import Turn
from .._logs import logger
from .._process.child import EOF_GRACE_SECONDS, SpawnError, spawn
from .._process.descendants import CONVERSATION_VARIABLE, MARKS_VARIABLE
from .._process.lines import Line, LineFramer, LineTooLong, Tail
from .._tasks import open_plain_nursery
from .._values.errors import AnyError, BackendFailed, Err, Result
from .._values.outcomes import Reply
from .._values.redaction import end_of
from .decoding import MessageDecoder, Stray, encode_message
from .feed import Feed, PendingRequests
from .interrupts import FollowedTurn
from .program import Program, cwd_as_text, explain_exit, explain_spawn
from .steering import Courier, Deliver, Withdraw
from .translator import Translator

T = TypeVar("T", bound=Translator)
R = TypeVar("R")

_STDERR_BYTES = 8192
_STRAY_LINES_KEPT = 20
_STRAY_NOTICES_PER_TURN = 1000
_IDLE_LINE_BYTES = Limits().line_bytes
_PING_SECONDS = 4.0  # a new OpenCode waits only five for a frozen one's lock on their database
_FROZEN = "the process has stopped answering"
_DEAF = "the process was ended, because a turn on it would not stop"


class TranslatingBackend(Backend):
    """A backend whose turns go through a `Translator`, and so can be recorded and replayed.

    Set `translator`, and have `connect` give a transport with an `async def drive(self, turn)`.
    If that is an `AgentProcess`, one that died while it waited for reuse is replaced unnoticed.
    """

    translator: type[Translator]
    """The class that a replay builds for each turn."""

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Hand the turn to the transport's own `drive`, and return what that returns."""
        reply: Result[Reply, AnyError]
        if isinstance(process := turn.transport, AgentProcess):
            if "cwd" not in self.fixed_at_launch:
                cwd_as_text(turn.backend, turn.options)  # it will have to be sent in a message
            reply = await process._take_turn(turn, shared=self.shares_transport)
        else:
            reply = await process.drive(turn)
        return reply


class AgentProcess(Transport):
    """An agent CLI that reads JSON lines on stdin, and writes them on stdout.

    It takes care of spawning, framing, stderr, crashes and the sweep of descendants. Subclass it
    with a `drive` that calls `follow` and then sends the prompt, and enter `running` in the
    backend's `connect`. Once the process has gone, whatever waits on it gets a `BackendFailed`
    that says why.

    Args:
        program: What to run.
        options: Those that `connect` was given.

    Example:
        class MinnowProcess(AgentProcess):
            async def drive(self, turn):
                feed = self.follow(turn, MinnowTranslator.for_turn(turn))
                self.send({"prompt": turn.prompt})
                return await feed.result()
    """

    message_type: ClassVar[Any] = dict[str, Any]
    """What each line of stdout is decoded as: a dict, or a msgspec Struct where speed counts."""

    eof_grace: ClassVar[float] = EOF_GRACE_SECONDS
    """How many seconds it may take to exit once stdin closes, before it is sent SIGTERM."""

    prompts_on_stdin: ClassVar[bool] = True
    """Set this to False if prompts take another way, so that unread input proves nothing."""

    nursery: trio.Nursery
    """For tasks that live as long as the `running` block."""

    def __init__(self, program: Program, options: RunOptions) -> None:
        self.program = program
        self.options = options
        self.requests = PendingRequests()
        """Our requests to the agent that wait for a response."""
        self.feeds: list[Feed[Any]] = []
        """The turns being followed, oldest first."""
        self.spoke = False
        """Whether it has sent any protocol. If it exits before then, it failed to launch."""
        self._error: AnyError | None = None
        self._retired_because: str | None = None
        self._shared = False
        self._ping_judged: trio.Event | None = None
        """There while a ping is unanswered, and set when it is answered or overdue."""
        self._driven: list[Turn[Any]] = []
        self._followed: dict[Feed[Any], FollowedTurn] = {}
        self._framer = LineFramer(options.limits.line_bytes)
        self._decoder = MessageDecoder(self.message_type)
        self._stderr = Tail(_STDERR_BYTES)
        self._strays: tuple[str, ...] = ()
        self._unreported: tuple[str, ...] = ()
        self._notices_left = _STRAY_NOTICES_PER_TURN

    # What a subclass overrides

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Answer one turn, as `Backend.drive` does. A `TranslatingBackend` calls this."""
        raise NotImplementedError(f"{type(self).__name__} needs a drive method")

    def receive(self, message: Any) -> None:
        """Handle one message, without blocking. By default, the newest turn gets it."""
        if self.feeds:
            self.feeds[-1].push(message)

    def receive_all(self, messages: Sequence[Any]) -> None:
        """Handle the messages of one read. Override it to pass a run of tokens on in one call."""
        for message in messages:
            self.receive(message)

    def receive_stray(self, text: str) -> None:
        """Handle a line that is not protocol. By default, it becomes a `Notice`."""
        self._strays = (*self._strays, text)[-_STRAY_LINES_KEPT:]
        self._notices_left -= 1
        if self._notices_left < 0:
            return
        if self._notices_left == 0:
            text = "further stray output is not reported"
        if len(self.feeds) == 1:  # among several, it might be about another's business
            self.feeds[0].notice(text)
        elif not self.feeds:
            self._unreported = (*self._unreported, text)[-_STRAY_LINES_KEPT:]

    def receive_stderr(self, data: bytes) -> None:
        """Keep the end of stderr for errors. Extend it to read the agent's log. Never block."""
        self._stderr.feed(data)

    def diagnose(self, exit_code: int, output: str) -> BackendFailed:
        """Say why the process exited. Override it for what only this CLI's words can tell.

        Args:
            exit_code: Negative if a signal killed it.
            output: The end of its stray lines and its stderr.

        Returns:
            The failure, to which the exit code and the output are then added. By default it is
            `auth` or `launch` if the process never spoke its protocol, and otherwise `crashed`.
        """
        return explain_exit(self.program, exit_code, output, spoke=self.spoke)

    async def ping(self) -> None:
        """Return once the agent has answered a request that takes it no work.

        Override it in a process that conversations share, so that one timeout shows them all that
        it has frozen. By default it is taken to be well.
        """
        await trio.lowlevel.checkpoint()

    def serves_others(self, turn: Turn[Any]) -> bool:
        """Whether ending the process would harm a conversation other than this turn's.

        If so, an interrupt is given longer. By default only running turns count. Override it to
        count idle sessions too, which would lose what their commands have left running.
        """
        return bool(self._other_runs(turn))

    # The life of the process

    @asynccontextmanager
    @trio.lowlevel.enable_ki_protection
    async def running(
        self, args: Sequence[str] = (), env: Mapping[str, str | None] | None = None
    ) -> AsyncIterator[Self]:
        """Run the program for an `async with` block. When that ends, so has all that it started.

        Args:
            args: What comes between the executable and the run's `extra_args`.
            env: Variables to lay over the run's environment. None unsets one.

        Raises:
            BackendFailed: With `kind="launch"`, if the program cannot be started.
        """
        try:
            async with (
                spawn(
                    self.program.argv(self.options, args),
                    cwd=self.options.cwd,
                    env=lay_over_host({**self.options.environ, **(env or {})}, inherit=False),
                    on_stdout=self._read,
                    on_stderr=self.receive_stderr,
                    keep_daemons=self.options.keep_daemons,
                    eof_grace=self.eof_grace,
                    needs_exit_code=False,  # an agent's answer is on stdout
                    is_idle=lambda: self.spoke and not self.feeds,
                ) as self._child,
                open_plain_nursery() as self.nursery,
            ):
                logger.debug("%s: process %d started", self.program.tag, self._child.pid)
                self._child.call_when_stdout_closes(
                    lambda: self.nursery.start_soon(self._report_the_end)
                )
                try:
                    yield self
                finally:
                    self._child.call_when_stdout_closes(None)
                    self.fail(BackendFailed(self.program.tag, "the process was stopped", "crashed"))
                self.nursery.cancel_scope.cancel()
        except SpawnError as error:
            raise explain_spawn(self.program, error) from error.__cause__

    @property
    def pid(self) -> int:
        """Its process id, which may be another's once it is no longer `alive`."""
        return self._child.pid

    @property
    def alive(self) -> bool:
        """Whether it is running, and has not been given up."""
        return self._error is None and self._child.running

    @property
    def error(self) -> AnyError | None:
        """Why it has gone or was given up, or None if that has not happened."""
        return self._error

    def fail(self, error: AnyError) -> None:
        """Give the process up: fail all that waits on it, and have the runtime replace it.

        This is for a process that is broken. For a healthy one, use `retire`.
        """
        if self._error is None:
            self._error = error
            self.requests.fail(error)
            for feed in self.feeds:
                feed.fail(error)

    def retire(self, reason: str) -> None:
        """Keep later turns off this process, and let those that are on it finish.

        `tidy` and the next turn then raise `StaleTransport` with this reason.
        """
        self._retired_because = reason

    async def tidy(self) -> None:
        """Kill what finished commands left running, and spare the agent and its MCP servers.

        Raises:
            StaleTransport: If the process is retired.
        """
        self._refuse_if_retired()
        await self._child.kill_leftovers()

    def variables_that_mark(self, mark: str) -> dict[str, str]:
        """What a command's environment must hold for `kill_marked` to find it.

        Commands inherit all of it but `CONVERSATION_VARIABLE`, unless the agent filters their
        environment.
        """
        return {MARKS_VARIABLE: self._child.marks, CONVERSATION_VARIABLE: mark}

    async def kill_marked(self, mark: str) -> None:
        """Kill what one conversation's commands left running, and wait until it has gone.

        A process that serves several conversations calls this from `release`. With `keep_daemons`
        it kills nothing.

        Args:
            mark: The value that the agent gives `CONVERSATION_VARIABLE` in the environment of that
                conversation's commands: one word, which no other conversation uses.

        Raises:
            ChildProcessError: If something would not die.
        """
        await self._child.kill_marked(mark)

    async def kill_servers(self, mark: str) -> None:
        """Kill one conversation's MCP servers, which `kill_marked` spares, and all they started.

        Args:
            mark: One for those servers alone, whose environment holds `variables_that_mark(mark)`.

        Raises:
            ChildProcessError: If something would not die.
        """
        await self._child.kill_helpers(mark)

    def send(self, message: object) -> None:
        """Write one line of JSON. Never blocks, and does nothing once the process has gone.

        A lone surrogate, as in an undecodable file name, is sent as `?`.
        """
        self._child.send(encode_message(message) + b"\n")

    # Turns

    def follow(
        self,
        turn: Turn[Any],
        translator: T,
        interrupt: Callable[[Feed[T]], Awaitable[object]] | None = None,
        *,
        mark: str | None = None,
    ) -> Feed[T]:
        """Attach a turn to the process until its cleanup. Call it before the prompt is sent.

        The turn's `Limits.line_bytes` holds meanwhile. Among several turns the largest holds, so a
        backend that shares its transport keeps `limits` in `fixed_at_launch`.

        Args:
            turn: The turn that `drive` was given.
            translator: A new one, as from `Translator.for_turn`.
            interrupt: Called at cleanup if the translator has not `ended`. It must stop the agent
                and wait until it has stopped, within a second, or five if other runs are on the
                process. Without one, or if it fails or is late, the process is ended instead.
            mark: As for `kill_marked`. The commands of an interrupted turn are killed, and on a
                shared process only this tells them from those of other conversations.

        Returns:
            The feed to push this turn's messages into, and to await its result from.

        Raises:
            StaleTransport: If the process was kept for reuse, and has died.
        """
        if _can_repeat(turn) and (not self.alive or self._child.is_being_killed):
            raise StaleTransport("the process has died")
        feed = Feed(turn, translator)
        followed = FollowedTurn(feed, interrupt, mark, self._child.now(), self._child.bytes_sent)
        for other in self._other_runs(turn):
            other.overlapped = followed.overlapped = self._shared = True
        self.feeds.append(feed)
        self._followed[feed] = followed
        turn.on_cleanup(lambda: self._leave(followed))
        self._apply_limits()
        self._notices_left = _STRAY_NOTICES_PER_TURN
        unreported, self._unreported = self._unreported, ()
        for text in unreported:
            feed.notice(text)
        if self._error is not None:
            feed.fail(self._error)
        return feed

    async def steer(
        self, feed: Feed[Any], deliver: Deliver, withdraw: Withdraw
    ) -> Result[Reply, AnyError]:
        """Like `feed.result`, and meanwhile pass on the messages of `Conversation.send`.

        The translator calls `take_message` when the agent takes one. If a call here raises an
        error value or is too slow, the process is retired, so that no later turn gets the message.

        Args:
            feed: From `follow`. Nothing is delivered until its translator has called `start`.
            deliver: `await deliver(id, text)` hands one message over as plain text, and returns
                without waiting for it to be taken. `id` is a new UUID. It returns False if the
                agent refused, and is then not called again in this turn.
            withdraw: `await withdraw(ids)` makes sure that the agent will never act on these. It
                is called at most once, when the turn is over, and before any interrupt.
        """
        return await Courier(feed, deliver, withdraw, self.retire).result()

    @contextmanager
    def preparing(self, feed: Feed[Any]) -> Iterator[None]:
        """Mark what is sent between `follow` and the prompt, such as a reset, as no part of it.

        Without this, a reused process that dies having read any of that fails the run as `crashed`.
        With it, the turn is repeated on a new process. An interrupt also spares what the agent
        started meanwhile, such as MCP servers.
        """
        followed = self._followed[feed]
        followed.sent_before = None
        yield
        followed.sent_before, followed.began = self._child.bytes_sent, self._child.now()

    @property
    def newest_feed(self) -> Feed[Any] | None:
        """The last of `feeds`, if any. With one conversation at a time, messages are for this."""
        return self.feeds[-1] if self.feeds else None

    def answer(
        self,
        feed: Feed[T] | None,
        decide: Callable[[Feed[T]], Awaitable[R]],
        respond: Callable[[R], object],
        refusal: R,
    ) -> None:
        """Answer a request that the agent is blocked on, such as one for approval. Never blocks.

        The agent gets exactly one response, unless the process has gone by then.

        Args:
            feed: The turn that the request is for, or None if it is nobody's.
            decide: Works the response out, in a task of that turn. An exception fails that run,
                and no other.
            respond: Sends a response, without blocking. If that takes I/O, it starts a task in
                `nursery`.
            refusal: The response if the turn is missing or over, or if `decide` raises or is
                cancelled.

        Example:
            self.answer(self.newest_feed, decide, self.send, refusal={"allow": False})
        """
        if self._error is not None:
            return
        if feed is None or not feed.live or feed not in self._followed:
            respond(refusal)
            return
        decisions = self._followed[feed].decisions
        decisions.add(scope := trio.CancelScope())

        @trio.lowlevel.enable_ki_protection
        async def decide_and_respond() -> None:
            response = refusal
            try:
                with scope:
                    response = await decide(feed)
            finally:
                decisions.discard(scope)
                if self._error is None:
                    respond(response)

        feed.turn.nursery.start_soon(decide_and_respond)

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

    async def _take_turn(self, turn: Turn[Any], *, shared: bool) -> Result[Reply, AnyError]:
        self._refuse_if_retired()
        await self._refuse_if_frozen()
        self._shared |= shared
        self._driven.append(turn)
        self._apply_limits()
        try:
            reply = await self.drive(turn)
        except BackendFailed as error:
            self._repeat_if_unseen(turn, error)
            raise
        except trio.Cancelled:
            # A turn that is followed will be interrupted, which tests the process just as well.
            if shared and not any(feed.turn is turn for feed in self.feeds):
                self._start_ping()
            raise
        finally:
            self._driven.remove(turn)
            self._apply_limits()
        self._repeat_if_unseen(turn, reply.err_value if isinstance(reply, Err) else None)
        return reply

    def _refuse_if_retired(self) -> None:
        if self._retired_because is not None:
            raise StaleTransport(self._retired_because)

    def _start_ping(self) -> None:
        if self._ping_judged is None and self._error is None:
            self._ping_judged = trio.Event()
            self.nursery.start_soon(self._await_ping, self._ping_judged)

    async def _await_ping(self, judged: trio.Event) -> None:
        async def end_if_still_silent() -> None:
            await outlast(_PING_SECONDS)
            judged.set()
            if self._give_up_if_idle():
                with trio.CancelScope(shield=True):  # giving up has ended the ping
                    await self._child.stop(eof_grace=0)

        with suppress(Exception):  # a failure of the process reaches each turn by itself
            async with open_plain_nursery() as nursery:
                nursery.start_soon(end_if_still_silent)
                await self.ping()
                nursery.cancel_scope.cancel()
        self._ping_judged = None
        judged.set()

    async def _refuse_if_frozen(self) -> None:
        if (judged := self._ping_judged) is None:
            return
        await judged.wait()
        if self._ping_judged is judged or self._error is not None:
            self._give_up_if_idle()
            raise StaleTransport(_FROZEN)

    def _give_up_if_idle(self) -> bool:
        if idle := not (self._driven or self.feeds):
            self.fail(BackendFailed(self.program.tag, _FROZEN, "crashed"))
        return idle

    def _repeat_if_unseen(self, turn: Turn[Any], error: object) -> None:
        crashed = isinstance(error, BackendFailed) and error.kind == "crashed" and not self.alive
        if crashed and _can_repeat(turn) and not self._may_have_seen(turn):
            raise StaleTransport("the process died before it read the prompt")

    def _may_have_seen(self, turn: Turn[Any]) -> bool:
        for feed, followed in self._followed.items():
            if (feed.turn.run_id, feed.turn._number) == (turn.run_id, turn._number):
                if followed.sent_before is None:
                    return False
                # If nothing was written after `follow`, the prompt went some other way.
                on_stdin = self.prompts_on_stdin and self._child.bytes_sent > followed.sent_before
                return not on_stdin or self._child.may_have_read(followed.sent_before)
        return False

    def _apply_limits(self) -> None:
        turns = [*self._driven, *(feed.turn for feed in self.feeds)]
        limits = (turn.options.limits.line_bytes for turn in turns)
        self._framer.limit = max(limits, default=_IDLE_LINE_BYTES)

    def _other_runs(self, turn: Turn[Any]) -> list[FollowedTurn]:
        return [each for each in self._followed.values() if each.feed.turn.run_id != turn.run_id]

    # Stopping a turn

    @trio.lowlevel.enable_ki_protection
    async def _leave(self, followed: FollowedTurn) -> None:
        feed = followed.feed
        try:
            if not feed.translator.ended:
                # One run's `Timeouts.cleanup` must not cost the others their process.
                with trio.CancelScope(shield=self._shared):
                    await followed.stop_work(
                        self._child,
                        alive=self.alive,
                        is_shared=lambda: self.serves_others(feed.turn),
                        give_up=lambda: self.fail(
                            BackendFailed(self.program.tag, _DEAF, "crashed")
                        ),
                    )
        finally:
            for decision in followed.decisions:
                decision.cancel()
            self.feeds.remove(feed)
            del self._followed[feed]
            self._apply_limits()
            feed.close()

    # Reading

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
    async def _report_the_end(self) -> None:
        if await self._child.outlives_stdout():
            self._report_hang_up()
        self._report_exit(await self._child.wait())

    def _report_exit(self, exit_code: int) -> None:
        self._deliver(self._framer.finish())
        output = end_of("\n".join([*self._strays, self._stderr.quotable()]).strip(), _STDERR_BYTES)
        error = self.diagnose(exit_code, output)
        self.fail(attrs.evolve(error, exit_code=exit_code, stderr=output or None))

    def _report_hang_up(self) -> None:
        self._deliver(self._framer.finish())
        message = f"{self.program.tag} closed its output before it answered"
        stderr = self._stderr.quotable().strip() or None
        self.fail(BackendFailed(self.program.tag, message, "crashed", stderr=stderr))


def _can_repeat(turn: Turn[Any]) -> bool:
    # A new process that dies is a failure to report, since the next would most likely die too.
    return not turn.transport_is_new and not turn._sink.agent_has_spoken
