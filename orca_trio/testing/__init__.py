"""Stand-ins and contract checks, for testing flows and adapters with no account and no tokens.

`FakeBackend` stands in for any agent, and `FakeClaude` does so with a real process. `ScriptedModel`
stands in for the model behind a real CLI. `record` and `replay` repeat what a real agent once sent.
`check_flow` checks that a flow survives a kill. `check_backend` and `backend_machine` check an
adapter, and `check_state_store` a store.
"""

from typing import TYPE_CHECKING

from ._checks import BackendReport, Scenario, check_backend
from ._fake_backend import FakeBackend
from ._fake_claude import FakeClaude, Fault
from ._fake_player import FakeCall
from ._flow_check import FlowReport, check_flow
from ._model import ModelRequest, ScriptedModel
from ._replay import record, replay
from ._steps import (
    Answer,
    Ask,
    CallTool,
    Cut,
    Delay,
    Delegate,
    HttpError,
    ProviderError,
    Say,
    Shell,
    Stall,
    Step,
    Think,
    ThinkSilently,
    UsageLimit,
    WriteFile,
)
from ._store_checks import check_state_store

if TYPE_CHECKING:
    from ._machine import TrioMachine, backend_machine, strategies
else:

    def __getattr__(name):
        # These need Hypothesis, which the rest of the kit does without.
        if name not in ("TrioMachine", "backend_machine", "strategies"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            from . import _machine
        except ModuleNotFoundError as error:
            raise ImportError(f"{name} needs Hypothesis: install orca-trio[testing]") from error
        return getattr(_machine, name)


__all__ = [
    "Answer",
    "Ask",
    "BackendReport",
    "CallTool",
    "Cut",
    "Delay",
    "Delegate",
    "FakeBackend",
    "FakeCall",
    "FakeClaude",
    "Fault",
    "FlowReport",
    "HttpError",
    "ModelRequest",
    "ProviderError",
    "Say",
    "Scenario",
    "ScriptedModel",
    "Shell",
    "Stall",
    "Step",
    "Think",
    "ThinkSilently",
    "TrioMachine",
    "UsageLimit",
    "WriteFile",
    "backend_machine",
    "check_backend",
    "check_flow",
    "check_state_store",
    "record",
    "replay",
    "strategies",
]
