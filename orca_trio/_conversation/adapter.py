"""The seam: the half of a backend that its author writes.

The seam fails closed. An option or a handler that an adapter has not named in `supports` is
refused, and one that it has not left out of `fixed_at_launch` gets a transport of its own. So an
option that is added later is never dropped in silence by an adapter that has not heard of it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Set
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, ClassVar

import trio

from .._values.errors import AnyError, Result, UnsupportedFeature
from .._values.outcomes import Reply
from .options import RunOptions, all_but, check_option_names
from .turn import Turn


class StaleTransport(Exception):
    """Raise this to say that a transport which was kept for reuse should be replaced.

    From `drive`, it is valid only before the prompt has been sent: the runtime then repeats the
    turn on another transport, and the caller notices nothing. Once the agent may have seen the
    prompt, fail with `kind="crashed"` instead, so that no work is done twice. Raised after the
    turn has emitted an event other than a `Notice`, it fails the run as `internal`.

    From `Transport.release` or `Transport.tidy`, it is no failure either.

    In each case the transport is given to no further conversation. Those that share it carry on,
    and it is closed when the last of them has left.
    """


class Transport:
    """An optional base for what `connect` gives, with the hooks that make reuse safe."""

    @property
    def alive(self) -> bool:
        """False once it has died. The runtime then closes it, and connects afresh."""
        return True

    async def release(self, session_id: str) -> None:
        """Let go of a conversation or session that has ended. The transport stays open for others.

        Raises:
            StaleTransport: If the transport should not be used again.
        """
        await trio.lowlevel.checkpoint()

    async def tidy(self) -> None:
        """Remove what conversations have left behind. None is running, and none starts meanwhile.

        Raises:
            StaleTransport: If the transport should not be used again.
        """
        await trio.lowlevel.checkpoint()


class Adapter(ABC):
    """What the runtime needs from a backend."""

    tag: str
    """The backend's name in results and errors."""

    supports: Set[str] = frozenset()
    """The options that it honours, and `"on_approval"` and `"on_question"` if it puts requests to
    those handlers. A run that sets any other fails as `UnsupportedFeature`. A name that is no
    option raises `ValueError`."""

    reports_cost: bool = False
    """Whether its `Usage` has a `cost_usd`, which a `cost_budget` needs."""

    counts_requests: bool = False
    """Whether it tells `Turn.note_request` of each model request, and makes none once
    `Turn.requests_left` is 0. Otherwise `Limits.requests` is refused."""

    steers: bool = False
    """Whether its runs accept `Conversation.send`, which also needs `"resume"` in `supports`. What
    `drive` does not pass on from `Turn.receive_messages`, the runtime sends in a follow-up turn."""

    fixed_at_launch: Set[str] = all_but("images", "schema", "limits")
    """The options that `connect` bakes in: a transport serves only runs that match in these. Write
    it with `all_but`, naming what `drive` sets for each turn."""

    shares_transport: bool = False
    """Whether one transport can serve several conversations at once. If so, the runs of this
    backend beneath a `flow` share one, as they would under `warm`."""

    _has_an_agent: ClassVar[bool] = True
    """False for a stand-in, whose turns need no watch over git's hooks and settings."""
    _is_wrapper: ClassVar[bool] = False
    _only_passes_on: ClassVar[bool] = False
    """Whether it is a wrapper that does nothing more once the inner backend has answered."""
    _is_stateless: ClassVar[bool] = False
    """Whether its options are all that it holds, so that any two of its class connect alike."""

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        check_declarations(cls)

    @abstractmethod
    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Answer `turn.prompt`: in a fresh context, unless `turn.options.resume` names one.

        Report progress with `turn.emit`, and let `trio.Cancelled` through: that is how a cancel
        or a timeout arrives. Register whatever must then be stopped with `turn.on_cleanup`.

        Returns:
            `Ok(Reply(...))`, or `Err(error)`. Raising an error value, such as `BackendFailed`, is
            the same as returning it. Any other exception fails the run as `internal`.

        Raises:
            StaleTransport: Before the prompt is sent, to have the turn repeated on a new transport.
        """

    def connect(self, options: RunOptions) -> AbstractAsyncContextManager[Any]:
        """Open a transport that spans turns, such as a process. This is optional.

        `drive` finds what the block gives at `turn.transport`. A cold run has a block of its own;
        sessions and `warm` keep one open over many turns. An error value that is raised here is
        the run's failure.

        Args:
            options: Those of the first run. Later runs match it in `fixed_at_launch`.
        """
        return nullcontext()

    @property
    def _connects(self) -> bool:
        return getattr(self.connect, "__func__", None) is not Adapter.connect

    def _connects_like(self, other: Adapter) -> bool:
        """Whether, given the same options, one can use the other's transport."""
        return other is self or (self._is_stateless and type(other) is type(self))

    async def _read_at_launch(self, options: RunOptions) -> object:
        """What a new transport would read once and keep, such as a login, in a form to compare.

        Runs that did not ask to share a transport do so only where this is equal, and not None.
        """
        return ()


def check_declarations(adapter: Adapter | type[Adapter]) -> None:
    """Raise `ValueError` if the adapter names an option that does not exist."""
    for attribute in ("supports", "fixed_at_launch"):
        if isinstance(names := getattr(adapter, attribute), Set | list | tuple):  # or a property
            check_option_names(attribute, names)


def unsupported(adapter: Adapter, option: str) -> UnsupportedFeature:
    """The refusal of an option that is not in the adapter's `supports`."""
    return UnsupportedFeature(option, f"the {adapter.tag} backend cannot honour it")
