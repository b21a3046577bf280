"""A process that speaks Claude's protocol from a script, and misbehaves on request."""

from .backend import FakeClaude
from .faults import Fault

__all__ = ["FakeClaude", "Fault"]
