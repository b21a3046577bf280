"""The calls that every backend has, and the backends that stand in front of another."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack, final

import trio

from .._process.descriptors import nested, when_short
from .._tasks import Block, open_plain_nursery, require_trio
from .._values.ambient import merge_options
from .._values.arguments import require_count, require_positive
from .._values.errors import AnyError, Result
from .._values.outcomes import Outcome, Reply
from .._values.requests import QuestionHandler
from .adapter import Adapter
from .conversation import Conversation
from .options import (
    Handlers,
    Options,
    SessionOptions,
    TurnOptions,
    check_fork,
    parse_options,
)
from .pool import WarmSource
from .records import Record, observing
from .request import Request, resolve_options
from .run import Run, owner_reason
from .sharing import source_for
from .signal import AbortSignal
from .sources import BlockSource, SessionSource, Source, open_source
from .turn import Turn

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Any)


class Backend(Adapter):
    """An agent that can be given prompts, such as `claude()` or `codex()` gives.

    Making one starts nothing. Use `run` for just the outcome, `autonomous` or `start_soon` to watch
    a run, `interactive` to answer the agent, `session` for several turns of one conversation, and
    `warm` for many conversations on processes that are used again.

    To write a backend, subclass this with a `tag` and a `drive`. To add behaviour to an existing
    one, subclass `Wrapper`.

    Args:
        **options: `Options` for all its runs. A session or a run may override them.
    """

    # Class-level, so that a subclass with an `__init__` of its own need not call this one.
    _given: Mapping[str, Any] = MappingProxyType({})
    _source = Source()

    def __init__(self, **options: Unpack[Options]) -> None:
        self._given = parse_options(options, Options)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.tag}>"

    @trio.lowlevel.enable_ki_protection
    async def run(
        self,
        prompt: str,
        *,
        schema: type[T] | Mapping[str, Any] | None = None,
        **options: Unpack[TurnOptions],
    ) -> Outcome[T]:
        """Give the agent a prompt, and wait until it has finished and been cleaned up.

        No events are kept, which makes this the cheapest way to run. Cancelling the caller cancels
        the run, and `trio.Cancelled` comes through once the agent has stopped.

        Args:
            prompt: The task. It is only ever text: no slash command in it is run.
            schema: A type or a JSON Schema that the answer must fit. The answer is then at
                `result.structured`, and the agent is asked once to repair one that does not fit.
            **options: Laid over the backend's own, and described in `TurnOptions`:

                - `cwd`, `env`, `inherit_env`: where the agent works, and with which variables.
                - `model`, `effort`, `system_prompt`, `images`: what the model is, and is shown.
                - `access`, `tools`: what the agent may do, and Python functions that it may call.
                - `mcp_servers`: MCP servers whose tools it may call too.
                - `sandbox`, `trust_project`, `on_approval`: what holds it to that, whether the
                  project's own configuration is loaded, and a policy for each command and edit.
                - `resume`, `fork`: an earlier `session_id` to carry on from, or from a copy of.
                - `timeouts`, `limits`, `signal`: what ends the run early.
                - `command`, `extra_args`, `keep_daemons`: how the CLI is started and swept.

        Returns:
            `Success`, `Cancelled` or `Failed`. A run's failure is never raised.

        Raises:
            TypeError: For an unknown option, or a value of the wrong type.
            ValueError: For an empty prompt, or another value that makes no sense.
            trio.BusyResourceError: On a session that is in the middle of a turn.
            trio.ClosedResourceError: On a session or warm backend whose block has ended.

        Example:
            match await claude().run("Which tests fail?", schema=list[str], access="read-only"):
                case Success(result):
                    print(result.structured)
                case outcome:
                    print("no answer:", outcome)
        """
        require_trio()
        run = self._new_run(self._request(prompt, schema, options), keep_events=False)
        run.announce()
        with fronted_by(None):
            await run.supervise()
        assert run.conversation.outcome is not None
        return run.conversation.outcome

    def start_soon(
        self,
        nursery: trio.Nursery,
        prompt: str,
        *,
        schema: type[T] | Mapping[str, Any] | None = None,
        **options: Unpack[TurnOptions],
    ) -> Conversation[T]:
        """Start a run in the background, and return its `Conversation` at once.

        The nursery's block waits for the run to end, and cancelling the nursery cancels the run.
        The other arguments, and the exceptions, are those of `run`.

        Args:
            nursery: The owner of the run.

        Example:
            async with trio.open_nursery() as nursery:
                convos = [agent.start_soon(nursery, task) for task in tasks]
            print([convo.outcome for convo in convos])
        """
        return self._start(nursery, self._request(prompt, schema, options))

    def autonomous(
        self,
        prompt: str,
        *,
        schema: type[T] | Mapping[str, Any] | None = None,
        **options: Unpack[TurnOptions],
    ) -> AbstractAsyncContextManager[Conversation[T], None]:
        """Start a run for the length of an `async with` block, which gives its `Conversation`.

        Leaving the block cancels a run that has not finished, and waits until it has stopped. So
        call `await_result` inside it. Without `on_approval` nobody is asked anything: what would
        need approval is refused, and listed in the result's `denials`. The arguments and exceptions
        are those of `run`.

        Example:
            async with claude().autonomous("Fix the failing test.") as convo:
                async for event in convo.events():
                    print(event)
                outcome = await convo.await_result()
        """
        return Block(self._own(self._request(prompt, schema, options)))

    def interactive(
        self,
        prompt: str,
        *,
        on_question: QuestionHandler | None = None,
        schema: type[T] | Mapping[str, Any] | None = None,
        **options: Unpack[TurnOptions],
    ) -> AbstractAsyncContextManager[Conversation[T], None]:
        """Like `autonomous`, but the agent can put questions to you.

        `Timeouts.idle` is paused while a handler thinks. One that raises fails the run as
        `internal`, and a backend that cannot put requests to one fails it as `UnsupportedFeature`.
        The other arguments, and the exceptions, are those of `run`.

        Args:
            on_question: An async function from a `Question` to the answer's text.

        Example:
            async def answer(question: Question) -> str:
                return await trio.to_thread.run_sync(input, f"{question.text} ")

            async with agent.interactive("Ship the fix.", on_question=answer) as convo:
                outcome = await convo.await_result()
        """
        handlers = parse_options({"on_question": on_question}, Handlers)
        return Block(self._own(self._request(prompt, schema, options, **handlers)))

    def session(
        self, **options: Unpack[SessionOptions]
    ) -> AbstractAsyncContextManager[Session, None]:
        """Keep one conversation, on one live process, for the length of an `async with` block.

        The block gives a `Session`, each of whose runs sees the turns before it. If the process
        dies, the next turn resumes in a new one. Leaving the block cancels a turn that is still
        running, and ends all that the session's commands started.

        Args:
            **options: `SessionOptions`, laid over the backend's own. `resume` carries on from an
                earlier `session_id`, and `fork=True` from a copy of it.

        Raises:
            TypeError: For an unknown option, or a value of the wrong type.
            ValueError: For `fork` without `resume`, or another value that makes no sense.

        Example:
            async with claude().session() as session:
                await session.run("Find the cause of the failing test.")
                await session.run("Now fix it.")
        """
        given = merge_options(self._given, parse_options(options, SessionOptions))
        check_fork(given.get("fork"), given.get("resume"))
        return Block(self._open_session(given))

    def warm(
        self, *, limit: int = 8, idle_timeout: float = 120
    ) -> AbstractAsyncContextManager[Backend, None]:
        """Keep processes for reuse, for the length of an `async with` block.

        The block gives a backend whose runs are as independent as cold ones, but mostly need no
        start-up. Leaving it cancels the runs that are left, and ends the processes. On a backend
        that is warm already, or a session, it gives that same backend.

        Args:
            limit: How many runs may go on at once. The rest wait in the order of arrival, and that
                counts against no timeout. A run lends its place to those that its tools start.
            idle_timeout: The seconds after which a process that has had no run is ended.

        Raises:
            ValueError: If either is not above zero.

        Example:
            async with claude().warm(limit=4) as agent, trio.open_nursery() as nursery:
                convos = [agent.start_soon(nursery, task) for task in tasks]
        """
        require_count("limit", limit)
        require_positive("idle_timeout", idle_timeout)
        return Block(self._open_warm(limit, idle_timeout))

    @property
    def _in_session(self) -> bool:
        return isinstance(self._source, SessionSource)

    @property
    def _usual_given(self) -> Mapping[str, Any]:
        """The options that a run has unless it falls back."""
        return self._given

    def _request(
        self, prompt: str, schema: object, options: Mapping[str, object], **handlers: object
    ) -> Request:
        given = merge_options(self._given, parse_options(options, TurnOptions))
        if not self._in_session:
            check_fork(given.get("fork"), given.get("resume"))
        return Request(prompt, schema, given | handlers)

    def _new_run(self, request: Request, *, keep_events: bool) -> Run:
        source = source_for(self, self._source)
        if (make_front := _make_front.get()) is None:
            return Run(self, source, request, keep_events=keep_events)
        with observing((front := make_front(self, request.signal)).observe):
            return Run(front, source, request, keep_events=keep_events)

    @trio.lowlevel.enable_ki_protection
    def _start(self, nursery: trio.Nursery, request: Request) -> Conversation[Any]:
        run = self._new_run(request, keep_events=True)
        with fronted_by(None):
            nursery.start_soon(run.supervise, name=f"orca_trio conversation ({self.tag})")
        run.announce()
        return run.conversation

    @asynccontextmanager
    @trio.lowlevel.enable_ki_protection
    async def _own(self, request: Request) -> AsyncIterator[Conversation[Any]]:
        await trio.lowlevel.checkpoint()
        async with open_plain_nursery() as nursery:
            conversation = self._start(nursery, request)
            try:
                with nested():
                    yield conversation
            except BaseException as error:
                conversation.cancel_nowait(owner_reason(error))
                raise
            conversation.cancel_nowait("its block ended")

    @asynccontextmanager
    async def _open_session(self, given: dict[str, Any]) -> AsyncIterator[Session]:
        parent = source_for(self, self._source)
        parent.check_open()
        if isinstance(parent, SessionSource):  # code that opens one on "any backend" joins it
            await trio.lowlevel.checkpoint()
            yield Session(self, parent, given)  # its turns will be refused a `resume` or `fork`
            return
        options = resolve_options(given)
        of_turns = {name: value for name, value in given.items() if name not in ("resume", "fork")}
        async with open_source(
            lambda nursery: SessionSource(parent, self, options, nursery), options
        ) as source:
            with nested():
                yield Session(self, source, of_turns)

    @asynccontextmanager
    async def _open_warm(self, limit: int, idle: float) -> AsyncIterator[Backend]:
        parent = self._source
        parent.check_open()
        if isinstance(parent, BlockSource):
            await trio.lowlevel.checkpoint()
            yield self
            return
        options = resolve_options(self._given)
        async with open_source(
            lambda nursery: WarmSource(parent, limit, idle, nursery), options
        ) as source:
            with when_short(source.pool.close_idle_links):
                yield _Warm(self, source)


class _OfInner:
    """An attribute that a wrapper takes from the backend inside it, unless it sets its own."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Wrapper | None, owner: type) -> Any:
        return self if wrapper is None else getattr(wrapper.inner, self._name)


class Wrapper(Backend):
    """A backend that stands in front of another. Subclass it, and override `drive`.

    A wrapper is the inner backend in every other respect: it has its options, its `tag` and what
    it `supports`. Every turn comes through `drive`, whether from `run`, a loop, a session or a warm
    block. It is all one run, with one `Conversation`, so its usage is counted once.

    Args:
        inner: The backend to wrap: any, even a warm one, a session or another wrapper.
        **options: `Options`, laid over those of `inner`.

    Raises:
        TypeError: If `inner` is no backend.

    Example:
        class Brief(Wrapper):
            async def drive(self, turn: Turn) -> Result[Reply, AnyError]:
                return await super().drive(turn.replace(f"{turn.prompt} Be brief."))

        agent = Brief(claude(access="read-only"))
    """

    inner: Backend
    """The backend that it wraps."""

    handles_timeouts: bool = False
    """True has `Timeouts.startup` and `idle` end only the call of `super().drive` that they expire
    in, with an `Err`, so that the wrapper can try again. `Timeouts.total` always ends the run."""

    _is_wrapper = True

    if not TYPE_CHECKING:  # to a type checker, these are the plain attributes of any backend
        tag = _OfInner()
        supports = _OfInner()
        reports_cost = _OfInner()
        counts_requests = _OfInner()
        steers = _OfInner()
        fixed_at_launch = _OfInner()
        shares_transport = _OfInner()
        _connects = _OfInner()
        # So that one with an `__init__` of its own, such as a dataclass, need only set `inner`.
        _given = _OfInner()
        _source = _OfInner()

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        if cls.connect is not Adapter.connect:
            raise TypeError("a Wrapper cannot have a connect: the transport is its inner backend's")

    def __init__(self, inner: Backend, **options: Unpack[Options]) -> None:
        check_backend(inner)
        self.inner = inner
        self._given = merge_options(inner._given, parse_options(options, Options))

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Have the inner backend answer the turn. Call this as `await super().drive(turn)`.

        Pass on `turn.replace(...)` to change the prompt or the options. An override may call this
        several times, one after another, or answer by itself and not at all. The usage and denials
        of every call are added up, and the run's timeouts span them all. After a call that fails or
        is cancelled, the agent has been stopped. Each call gets its transport afresh, so a second
        survives a crash of the first.

        Returns:
            The inner backend's reply, or its failure. The run's answer and session are those
            of the reply that the override returns.
        """
        return await turn._pass_to(self.inner, turn)

    @property
    def _usual_given(self) -> Mapping[str, Any]:
        return merge_options(self.inner._usual_given, self._given)

    def _with_each_inner(self, replaced: Callable[[Backend], Backend]) -> Wrapper:
        """A shallow copy, with another in place of each backend that it passes turns to."""
        wrapper = copy.copy(self)
        wrapper.inner = replaced(self.inner)
        return wrapper


class Front(Wrapper):
    """A wrapper that a block puts before the backend of one run, and that gets its records."""

    @abstractmethod
    def observe(self, record: Record) -> None:
        """Take a record of that run."""


_MakeFront: TypeAlias = Callable[[Backend, AbortSignal | None], Front]
"""Makes the front of one run, from its backend and the signal that its caller gave it."""

_make_front = ContextVar[_MakeFront | None]("orca_trio.front", default=None)


@contextmanager
def fronted_by(make: _MakeFront | None) -> Iterator[None]:
    """Give a front to each run that starts in the block, but not to those that its tools start."""
    token = _make_front.set(make)
    try:
        yield
    finally:
        _make_front.reset(token)


def check_backend(backend: object) -> None:
    """Raise unless this can run a prompt."""
    if not isinstance(backend, Backend):
        raise TypeError(f"expected a backend, such as claude(), not {type(backend).__name__}")


class _Warm(Wrapper):
    """The same backend, with its transports from a pool."""

    _only_passes_on = True

    def __init__(self, inner: Backend, source: WarmSource) -> None:
        super().__init__(inner)
        self._source = source

    def __repr__(self) -> str:
        return f"<warm {self.tag}>"


@final
class Session(Wrapper):
    """A backend whose runs are turns of one conversation. `Backend.session` gives it.

    It takes one turn at a time: starting a second raises `trio.BusyResourceError`. A turn that
    would change what the session has fixed, such as `cwd` or `access`, fails as
    `UnsupportedFeature`.
    """

    _source: SessionSource
    _only_passes_on = True

    def __init__(self, inner: Backend, source: SessionSource, given: Mapping[str, Any]) -> None:
        super().__init__(inner)
        self._source = source
        self._given = given

    def __repr__(self) -> str:
        return f"<Session {self.tag} {self.id}>"

    @property
    def id(self) -> str | None:
        """What to pass as `resume=`, here or in another program. None until a turn has started."""
        return self._source.id
