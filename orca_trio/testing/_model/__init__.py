"""A scripted model API on loopback, against which real agent CLIs run with no account."""

from .request import ModelRequest
from .scripted_model import ScriptedModel

__all__ = ["ModelRequest", "ScriptedModel"]
