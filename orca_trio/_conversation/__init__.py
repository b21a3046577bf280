"""The runtime: everything about a run that is the same for every backend."""

from .backend import Backend, Session
from .conversation import Conversation
from .options import Access, Limits, Options, Timeouts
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
