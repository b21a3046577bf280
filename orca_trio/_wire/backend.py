"""The base of backends that run an agent CLI."""

from __future__ import annotations

from typing import Any

from .._conversation.backend import Backend
from .._conversation.turn import Turn
from .._values.errors import AnyError
from .._values.outcomes import Reply
from .._values.results import Result
from .translator import Translator


class TranslatingBackend(Backend):
    """A backend whose turns go through a `Translator`, and so can be recorded and replayed."""

    translator: type[Translator]

    async def drive(self, turn: Turn[Any]) -> Result[Reply, AnyError]:
        """Hand the turn to the transport's own `drive`."""
        reply: Result[Reply, AnyError] = await turn.transport.drive(turn)
        return reply
