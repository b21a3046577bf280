"""Flows: a directory, a workspace, a budget and saved stages for everything beneath them."""

from .fanning import fan_out
from .flows import Flow, flow
from .stages import stage

__all__ = ["Flow", "fan_out", "flow", "stage"]
