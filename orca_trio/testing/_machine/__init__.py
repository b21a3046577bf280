"""Property tests for backends. Only this part of the kit needs Hypothesis."""

from . import strategies
from .conversations import backend_machine
from .stepping import TrioMachine

__all__ = ["TrioMachine", "backend_machine", "strategies"]
