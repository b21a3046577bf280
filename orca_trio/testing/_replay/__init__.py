"""Saves what agents sent in real runs, and acts it out again with no CLI."""

from .recorder import record
from .replayer import replay

__all__ = ["record", "replay"]
