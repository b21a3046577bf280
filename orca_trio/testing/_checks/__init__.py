"""The backend contract, as checks that need no test framework."""

from .rules import check_backend
from .scenario import Scenario

__all__ = ["Scenario", "check_backend"]
