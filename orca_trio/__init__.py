"""Run coding agents under Trio's structured concurrency."""

import importlib
from typing import Any

from ._values.errors import (
    AnyError,
    BackendFailed,
    BranchAlreadyExists,
    CommandFailed,
    FileSystemError,
    LoopRunError,
    NothingToCommit,
    OrcaError,
    PushRejected,
    StructuredOutputValidationFailed,
    TerminationContractError,
    UnsupportedFeature,
)
from ._values.events import (
    Event,
    Notice,
    Retrying,
    Started,
    TextDelta,
    ThinkingDelta,
    ToolCall,
    ToolResult,
    UsageUpdate,
)
from ._values.outcomes import BackendResult, Cancelled, Failed, Outcome, Success
from ._values.requests import Allow, ApprovalRequest, Denial, Deny, Question
from ._values.results import Err, Ok, Result, err, match_result, ok, or_throw
from ._values.usage import Usage

_PACKAGES = (
    "_conversation _backends.claude _backends.codex _backends.opencode _backends.pi _backends.acp"
    " _backends.select _stores _tools _flows _loops _display"
)


def __getattr__(name: str) -> Any:
    problems = []
    for package in () if name.startswith("_") or name in ("testing", "adapter") else _PACKAGES.split():
        try:
            module = importlib.import_module(f"{__name__}.{package}")
        except Exception as error:
            problems.append(f"{package}: {error!r}")
        else:
            if name in getattr(module, "__all__", ()):
                return getattr(module, name)
    raise AttributeError(f"{name} {problems}")
