"""The half of a backend that its author writes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Set
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

import trio

from .._values.errors import AnyError, Result, UnsupportedFeature
from .._values.outcomes import Reply
from .options import ADAPTER_OPTIONS, RunOptions
from .turn import Turn


class Transport:
    """An optional base for what `connect` gives, with the hooks that make reuse safe."""

    @property
    def alive(self) -> bool:
        """False once it cannot take another turn. The runtime then connects afresh."""
        return True

    async def release(self, session_id: str) -> None:
        """A conversation or session is done with this transport, which stays open for others."""
        await trio.lowlevel.checkpoint()

    async def tidy(self) -> None:
        """The last conversation has left this warm transport; remove what it left behind."""
        await trio.lowlevel.checkpoint()


class Adapter(ABC):
    """What the runtime needs from a backend."""

    tag: str
    """The backend's name in results and errors."""

    supports: Set[str] = frozenset()
    """The options that it honours. A run that sets any other fails as `UnsupportedFeature`."""

    reports_cost: bool = False
    """Whether its `Usage` has a `cost_usd`."""

    fixed_at_launch: Set[str] = ADAPTER_OPTIONS - {"images"}
    """The `RunOptions` fields that `connect` bakes in. A transport serves only runs that match."""

    shares_transport: bool = False
    """Whether one transport can serve several conversations at once."""

    @abstractmethod
    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Answer `turn.prompt`: in a fresh context, unless `turn.options.resume` names one."""

    def connect(self, options: RunOptions) -> AbstractAsyncContextManager[Any]:
        """Open a transport that spans turns; `drive` finds it at `turn.transport`."""
        return nullcontext()


def unsupported(adapter: Adapter, option: str) -> UnsupportedFeature:
    """The refusal of an option that is not in the adapter's `supports`."""
    return UnsupportedFeature(option, f"the {adapter.tag} backend cannot honour it")
