"""Run coding agents under Trio's structured concurrency.

`claude`, `codex`, `opencode`, `pi` and `acp` each give a `Backend`, which runs prompts. A live run
is a `Conversation`, and every run ends in one `Outcome`. Other calls that can fail give a `Result`.
When a block ends, every task and process that it started has ended.

`flow`, `stage`, `loop` and `fan_out` arrange many runs, and `git`, `fs`, `command` and `gh` act on
the workspace between them. `orca_trio.adapter` is for writing or wrapping a backend, and
`orca_trio.testing` for testing without tokens.
"""

import typing as _typing

from . import _lazy
from ._conversation.backend import Backend, Session
from ._conversation.conversation import Conversation
from ._conversation.options import Access, Limits, Options, SessionOptions, Timeouts, TurnOptions
from ._conversation.records import DoneAgain, FilesChanged, StopReason
from ._conversation.signal import AbortController, AbortSignal
from ._values.ambient import StrPath
from ._values.errors import (
    AnyError,
    BackendFailed,
    BranchAlreadyExists,
    CommandFailed,
    Err,
    FailureKind,
    FileSystemError,
    LoopRunError,
    NothingToCommit,
    Ok,
    OrcaError,
    PushRejected,
    Result,
    StructuredOutputValidationFailed,
    TerminationContractError,
    UnsupportedFeature,
    err,
    match_result,
    ok,
    or_throw,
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
    UserMessage,
)
from ._values.images import Image
from ._values.outcomes import BackendResult, Cancelled, Failed, Outcome, Success, Usage
from ._values.requests import (
    Allow,
    ApprovalHandler,
    ApprovalRequest,
    Denial,
    Deny,
    Question,
    QuestionHandler,
    ToolKind,
)
from ._values.sandbox import Sandbox

# Most programs use one backend and few of the rest, so each of these loads when it is first named.
if _typing.TYPE_CHECKING:
    from ._backends.acp import acp
    from ._backends.claude import claude
    from ._backends.codex import codex
    from ._backends.opencode import opencode
    from ._backends.pi import pi
    from ._backends.selection import select_backend
    from ._conversation.recovery import fallback, retry
    from ._display import show_progress
    from ._flows import Flow, fan_out, flow, stage
    from ._flows.watching import FlowRecord, WorkEnded, WorkStarted
    from ._from_asyncio import run_from_asyncio
    from ._loops import (
        Cycle,
        Finding,
        Loop,
        LoopOutcome,
        Rule,
        loop,
        review_and_fix,
        times,
        until_gates_green,
    )
    from ._stores import StateStorage, StateStore, open_snapshot_store, open_sqlite_store
    from ._values.json_lines import to_json
    from ._workspace import (
        Command,
        CommandOutput,
        FileSystem,
        Git,
        GitHub,
        Issue,
        PullRequest,
        StatusEntry,
        Worktree,
        command,
        fs,
        gh,
        git,
    )
else:
    __getattr__, __dir__ = _lazy.exports(
        globals(),
        {
            "._backends.selection": "select_backend",
            "._backends.acp": "acp",
            "._backends.claude": "claude",
            "._backends.codex": "codex",
            "._backends.opencode": "opencode",
            "._backends.pi": "pi",
            "._conversation.recovery": "fallback retry",
            "._display": "show_progress",
            "._flows": "Flow fan_out flow stage",
            "._flows.watching": "FlowRecord WorkEnded WorkStarted",
            "._from_asyncio": "run_from_asyncio",
            "._loops": (
                "Cycle Finding Loop LoopOutcome Rule loop review_and_fix times until_gates_green"
            ),
            "._stores": "StateStorage StateStore open_snapshot_store open_sqlite_store",
            "._values.json_lines": "to_json",
            "._workspace": (
                "Command CommandOutput FileSystem Git GitHub Issue PullRequest StatusEntry "
                "Worktree command fs gh git"
            ),
        },
    )

__all__ = [
    "AbortController",
    "AbortSignal",
    "Access",
    "Allow",
    "AnyError",
    "ApprovalHandler",
    "ApprovalRequest",
    "Backend",
    "BackendFailed",
    "BackendResult",
    "BranchAlreadyExists",
    "Cancelled",
    "Command",
    "CommandFailed",
    "CommandOutput",
    "Conversation",
    "Cycle",
    "Denial",
    "Deny",
    "DoneAgain",
    "Err",
    "Event",
    "Failed",
    "FailureKind",
    "FileSystem",
    "FileSystemError",
    "FilesChanged",
    "Finding",
    "Flow",
    "FlowRecord",
    "Git",
    "GitHub",
    "Image",
    "Issue",
    "Limits",
    "Loop",
    "LoopOutcome",
    "LoopRunError",
    "NothingToCommit",
    "Notice",
    "Ok",
    "Options",
    "OrcaError",
    "Outcome",
    "PullRequest",
    "PushRejected",
    "Question",
    "QuestionHandler",
    "Result",
    "Retrying",
    "Rule",
    "Sandbox",
    "Session",
    "SessionOptions",
    "Started",
    "StateStorage",
    "StateStore",
    "StatusEntry",
    "StopReason",
    "StrPath",
    "StructuredOutputValidationFailed",
    "Success",
    "TerminationContractError",
    "TextDelta",
    "ThinkingDelta",
    "Timeouts",
    "ToolCall",
    "ToolKind",
    "ToolResult",
    "TurnOptions",
    "UnsupportedFeature",
    "Usage",
    "UsageUpdate",
    "UserMessage",
    "WorkEnded",
    "WorkStarted",
    "Worktree",
    "acp",
    "claude",
    "codex",
    "command",
    "err",
    "fallback",
    "fan_out",
    "flow",
    "fs",
    "gh",
    "git",
    "loop",
    "match_result",
    "ok",
    "open_snapshot_store",
    "open_sqlite_store",
    "opencode",
    "or_throw",
    "pi",
    "retry",
    "review_and_fix",
    "run_from_asyncio",
    "select_backend",
    "show_progress",
    "stage",
    "times",
    "to_json",
    "until_gates_green",
]
