"""The runtime: everything about a run that is the same for every backend."""

from .._values.bounds import Limits, Timeouts
from .backend import Backend, Session
from .conversation import Conversation
from .options import Access, Options
from .signal import AbortController, AbortSignal

__all__ = [
    "AbortController",
    "AbortSignal",
    "Access",
    "Backend",
    "Conversation",
    "Limits",
    "Options",
    "Session",
    "Timeouts",
]
