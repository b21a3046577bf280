"""The calls that every backend has, and the backends that `session` and `warm` give."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Unpack, final

import trio

from .._tasks import Block, open_plain_nursery
from .._values.arguments import require_count, require_positive
from .._values.errors import AnyError, Result
from .._values.outcomes import Outcome, Reply
from .._values.requests import ApprovalHandler, QuestionHandler
from .adapter import Adapter
from .conversation import Conversation
from .options import Options, SessionOptions, TurnOptions, merge_options, parse_options
from .pool import Pool
from .request import Request, resolve_options
from .run import Run, owner_reason
from .sources import SessionSource, Source, open_source
from .turn import Turn

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Any)


class Backend(Adapter):
    """Runs prompts. Subclass it with a `tag` and a `drive` to get every call here."""

    # Class-level, so that a subclass with an `__init__` of its own need not call this one.
    _given: Mapping[str, Any] = MappingProxyType({})
    _shared_source: Source | None = None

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
        """Run to the end, and return just the outcome. No events are kept."""
        run = Run(self._source, self._request(prompt, schema, options), keep_events=False)
        run.announce()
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
        """Start a conversation that `nursery` owns."""
        return self._start(nursery, self._request(prompt, schema, options))

    def autonomous(
        self,
        prompt: str,
        *,
        schema: type[T] | Mapping[str, Any] | None = None,
        **options: Unpack[TurnOptions],
    ) -> AbstractAsyncContextManager[Conversation[T], None]:
        """A conversation that the block owns: leaving the block cancels it, if it is unfinished."""
        return Block(self._own(self._request(prompt, schema, options)))

    def interactive(
        self,
        prompt: str,
        *,
        on_approval: ApprovalHandler | None = None,
        on_question: QuestionHandler | None = None,
        schema: type[T] | Mapping[str, Any] | None = None,
        **options: Unpack[TurnOptions],
    ) -> AbstractAsyncContextManager[Conversation[T], None]:
        """Like `autonomous`, but the agent may ask."""
        return Block(self._own(self._request(prompt, schema, options, on_approval, on_question)))

    def session(
        self, **options: Unpack[SessionOptions]
    ) -> AbstractAsyncContextManager[Session, None]:
        """One context and one live process, over many turns."""
        given = merge_options(self._given, parse_options(options, SessionOptions))
        _check_fork(given)
        return Block(self._open_session(given))

    def warm(
        self, *, limit: int = 8, idle_timeout: float = 120
    ) -> AbstractAsyncContextManager[Backend, None]:
        """A backend that reuses its processes, and runs at most `limit` conversations at once.

        A process that has been idle for `idle_timeout` seconds is retired.
        """
        require_count("limit", limit)
        require_positive("idle_timeout", idle_timeout)
        return Block(self._open_warm(limit, idle_timeout))

    @property
    def _source(self) -> Source:
        return self._shared_source or Source(self)

    def _request(
        self,
        prompt: str,
        schema: object,
        options: Mapping[str, object],
        on_approval: ApprovalHandler | None = None,
        on_question: QuestionHandler | None = None,
    ) -> Request:
        given = merge_options(self._given, parse_options(options, TurnOptions))
        if not isinstance(self, Session):
            _check_fork(given)
        return Request(prompt, schema, given, on_approval, on_question)

    @trio.lowlevel.enable_ki_protection
    def _start(self, nursery: trio.Nursery, request: Request) -> Conversation[Any]:
        run = Run(self._source, request, keep_events=True)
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
                yield conversation
            except BaseException as error:
                conversation.cancel_nowait(owner_reason(error))
                raise
            conversation.cancel_nowait("its block ended")

    @asynccontextmanager
    async def _open_session(self, given: dict[str, Any]) -> AsyncIterator[Session]:
        parent = self._source
        parent.check_open()
        options = resolve_options(given)
        async with open_source(
            lambda nursery: SessionSource(parent, options, nursery), options
        ) as source:
            yield Session(source, given)

    @asynccontextmanager
    async def _open_warm(self, limit: int, idle: float) -> AsyncIterator[Backend]:
        parent = self._source
        parent.check_open()
        if self._shared_source is not None:
            await trio.lowlevel.checkpoint()
            yield self
            return
        options = resolve_options(self._given)
        async with open_source(lambda nursery: Pool(parent, limit, idle, nursery), options) as pool:
            yield _Sourced(pool, self._given)


class _Sourced(Backend):
    """Another backend's adapter, with its transports from a session or a pool."""

    def __init__(self, source: Source, given: Mapping[str, Any]) -> None:
        self._shared_source = source
        self._given = given
        self.tag = source.adapter.tag
        self.supports = source.adapter.supports
        self.reports_cost = source.adapter.reports_cost

    def __repr__(self) -> str:
        return f"<warm {self.tag}>"

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        return await self._source.adapter.drive(turn)


@final
class Session(_Sourced):
    """A backend whose runs are turns of one conversation with the agent, one at a time."""

    def __init__(self, source: SessionSource, given: Mapping[str, Any]) -> None:
        super().__init__(source, {k: v for k, v in given.items() if k not in ("resume", "fork")})
        self._turns = source

    def __repr__(self) -> str:
        return f"<Session {self.tag} {self.id}>"

    @property
    def id(self) -> str | None:
        """What to pass as `resume=`, here or in another program. None until a turn has started."""
        return self._turns.id

    @asynccontextmanager
    async def _open_session(self, given: dict[str, Any]) -> AsyncIterator[Session]:
        # So that code which opens a session on "any backend" joins this one.
        self._turns.check_open()
        await trio.lowlevel.checkpoint()
        joined = Session(self._turns, given)
        joined._given = given  # a `resume` or `fork` is for its turns to be refused on
        yield joined


def _check_fork(given: Mapping[str, Any]) -> None:
    if given.get("fork") and "resume" not in given:
        raise ValueError("fork=True needs resume=, the id of the session to fork")
