"""A backend that acts out a script, on the real runtime and with no agent."""

from __future__ import annotations

import secrets
from collections import deque
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from contextvars import ContextVar
from typing import Any, Unpack

import attrs

from .._conversation.backend import Backend
from .._conversation.options import Options, RunOptions, all_but
from .._conversation.turn import Turn
from .._values.errors import AnyError, BackendFailed, Ok, Result
from .._values.events import (
    Started,
)
from .._values.outcomes import Reply, Usage
from .._wire.failures import describe_failure
from ._fake_player import (
    FakeCall,
    FakeReply,
    LateScript,
    ScriptItem,
    ScriptPlayer,
    ScriptProgress,
    items_of,
    script_of,
)
from ._fake_tools import FakeTools

_USAGE = Usage(input=100, output=10, cost_usd=0.001)


class FakeBackend(Backend):
    """A backend that acts out a script, for testing any code that takes a backend.

    It starts no agent, but it is on the real runtime: timeouts, cancellation, schemas, sessions and
    `warm` behave as they do with one. It works under an autojump clock.

    `Shell` and `WriteFile` really run, in the same sandbox as an agent's, and are put to
    `on_approval` with the same `kind`, `command`, `paths` and `call_id`. So a policy can be tested
    here. `Ask` goes to `on_question`, and `CallTool` to `tools`.

    On a host that cannot confine commands, `Shell` runs unconfined with a warning in the log. There
    a `Sandbox` that was given fails the run, and `"read-only"` refuses every command.

    It takes messages from `Conversation.send` before each step. One that comes after the last step
    brings a follow-up turn, which gets the next reply, or the same answer if there is none.
    `mcp_servers` are accepted, and never started.

    Each step that speaks or calls a tool is one model request, and so is the "done" that ends a
    reply with no answer. Each reports a growing share of `usage`, so a budget can stop a run
    midway.

    A `UsageLimit` or a `ProviderError` that no retry can mend fails the turn. If it has `times`,
    the session's next turn takes up the same reply where it stopped. So it does after a turn that
    has used up `Limits.requests`.

    Args:
        *replies: One for each turn, in order. A reply is the answer as a string, an error value, a
            step, a list of these and of events, or a function, plain or async, from the `FakeCall`
            to any of those. A function in last place serves every later turn. One inside a list
            is called when it is reached, so it can read the call's `messages`. When the replies
            run out, the turn fails and says so.
        usage: What each turn costs in all, even if it fails or stalls. One that is stopped between
            two steps costs only its steps so far.
        tag: The backend's name in results and errors.
        **options: `Options`, as for any backend.

    Raises:
        TypeError: For a reply of any other type.

    Example:
        agent = FakeBackend("a plan", [WriteFile("a.txt", "fixed"), "done"])
        await agent.run("Plan the change.")
        await agent.run("Make the change.")
        assert agent.calls[1].prompt == "Make the change."
    """

    supports = frozenset(
        {
            *("cwd", "env", "inherit_env", "command", "extra_args", "keep_daemons"),
            *("model", "effort", "system_prompt", "images", "resume", "fork"),
            *("access", "sandbox", "trust_project", "tools", "on_approval", "on_question"),
            "mcp_servers",
        }
    )
    _has_an_agent = False  # `FakeTools` keeps the watch, for a script that has commands
    steers = True
    counts_requests = True
    fixed_at_launch = all_but("images", "schema", "limits", "on_approval", "on_question")

    def __init__(
        self,
        *replies: FakeReply,
        usage: Usage = _USAGE,
        tag: str = "fake",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.tag = tag
        self.usage = usage
        self.calls: list[FakeCall] = []
        """Every turn that it has been given, oldest first."""
        self._replies = [reply if callable(reply) else items_of(reply) for reply in replies]
        self._served = 0
        self._sessions: dict[str, FakeSession] = {}

    @property
    def usage(self) -> Usage:
        """What each turn costs, unless its script has a `UsageUpdate` of its own."""
        return self._usage

    @usage.setter
    def usage(self, usage: Usage) -> None:
        if not isinstance(usage, Usage):
            raise TypeError(f"usage must be Usage, not {type(usage).__name__}")
        self._usage = usage
        self.reports_cost = usage.cost_usd is not None

    @asynccontextmanager
    async def connect(self, options: RunOptions) -> AsyncIterator[None]:
        """Fail as `launch` if there is no `cwd`, as an agent's process would."""
        # Having a transport at all is what makes a session refuse a turn that changes its options.
        if not options.cwd.is_dir():
            message = f"cannot work in the directory {str(options.cwd)!r}: there is none"
            raise BackendFailed(self.tag, message, "launch")
        yield

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Add the turn to `calls`, and act out the next reply."""
        director = current_director.get() or Director()
        session = self._session_for(turn.options, director.sessions_of(self))
        call = FakeCall(turn.prompt, turn.options, session.id, tuple(session.prompts))
        call.messages.extend(turn._messages_in_prompt)
        self.calls.append(call)
        session.prompts.append(turn.prompt)
        turn.emit(Started(session.id))
        progress = await director.script_for(self, turn, call, session)
        session.unfinished = []
        async with aclosing(FakeTools(turn)) as tools:
            player = ScriptPlayer(self.tag, turn, call, tools, self.usage, progress)
            result = await player.play(director.after_response)
        session.unfinished = player.unfinished
        if isinstance(result, Ok):
            session.answer = result.ok_value.output
        return result

    def _session_for(self, options: RunOptions, sessions: dict[str, FakeSession]) -> FakeSession:
        earlier = sessions.get(options.resume or "")
        if options.resume is not None and earlier is None:
            message = f"there is no session {options.resume!r}"
            raise describe_failure(self.tag, message, kind="session_not_found")
        if earlier is not None and not options.fork:
            return earlier
        session = FakeSession(
            f"fake-{secrets.token_hex(4)}", list(earlier.prompts if earlier else ())
        )
        sessions[session.id] = session
        return session

    def _reply_at(self, index: int, turn: Turn[Any], session: FakeSession) -> FakeReply:
        if index < len(self._replies):
            return self._replies[index]
        if self._replies and callable(self._replies[-1]):
            return self._replies[-1]
        # A repair or a follow-up is the runtime's idea. Unless the script foresaw it, the agent
        # stands by its answer, so that the run does not fail for a lack of replies.
        if turn.is_repair or turn.is_follow_up:
            return session.answer
        message = (
            f"FakeBackend has no reply left for turn {len(self.calls)} "
            f"({turn.prompt!r:.200}); give it another, or end with a function"
        )
        return BackendFailed(self.tag, message)


@attrs.define
class FakeSession:
    """What a fake agent remembers of one session."""

    id: str
    prompts: list[str]
    answer: str = ""
    unfinished: list[ScriptItem | LateScript] = attrs.Factory(list)


class Director:
    """Decides what a fake does with a turn. `check_flow` has one that spans several runs."""

    def sessions_of(self, fake: FakeBackend) -> dict[str, FakeSession]:
        """The sessions that it can resume, by id."""
        return fake._sessions

    async def script_for(
        self, fake: FakeBackend, turn: Turn[Any], call: FakeCall, session: FakeSession
    ) -> ScriptProgress:
        """What the session left unfinished, or else the next reply."""
        reply = session.unfinished or fake._reply_at(self.take_index(fake), turn, session)
        return ScriptProgress(deque(await script_of(reply, call)))

    def take_index(self, fake: FakeBackend) -> int:
        """The place of its next reply, which is then used up."""
        fake._served += 1
        return fake._served - 1

    async def after_response(self, step: ScriptItem) -> None:
        """Called once a step has been played and paid for."""


current_director = ContextVar[Director | None]("orca_trio.director", default=None)
