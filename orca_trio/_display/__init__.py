"""The live view of stages, loops and agents."""

from .block import show_progress

__all__ = ["show_progress"]
