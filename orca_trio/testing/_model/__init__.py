"""A scripted model API on loopback, against which real agent CLIs run with no account."""

from orca_trio.testing._model.request import ModelRequest
from orca_trio.testing._model.scripted_model import ScriptedModel

__all__ = ["ModelRequest", "ScriptedModel"]
