"""Expected failures as values: `Result`, and the errors that it carries."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar, get_args, overload

import attrs
from result import Err as Err
from result import Ok as Ok
from result import Result as Result

T = TypeVar("T")
E = TypeVar("E")
A = TypeVar("A")


FailureKind: TypeAlias = Literal[
    "launch",
    "auth",
    "rate_limited",
    "model",
    "timeout",
    "crashed",
    "protocol",
    "session_not_found",
    "limit",
    "cleanup",
    "internal",
    "too_late",
]
"""Why a run failed, for programs.

- `launch`: the CLI is missing or too old, refused its flags, or has no directory to work in.
- `auth`: there are no credentials, the API refused them, or the account has no credit.
- `rate_limited`: the API throttled until the retries ran out, or a plan's usage limit is reached.
- `model`: any other failure of the API or the model.
- `timeout`: one of the `Timeouts`, which the message names.
- `crashed`: the process ended without an answer.
- `protocol`: the CLI said something that makes no sense.
- `session_not_found`: `resume` names no session.
- `limit`: past `Limits`, past the CLI's or the model's own limits, or an answer that was cut off.
- `cleanup`: cleanup raised or overran. `__cause__` says how.
- `internal`: an adapter or a handler raised. `__cause__` is the exception.
- `too_late`: `Conversation.send` came when the run was ending or over. No run fails with this.
"""

_RETRYABLE_KINDS = frozenset({"rate_limited", "timeout", "crashed"})
_SHOWN_OUTPUT_CHARS = 2000


def _strings(items: Iterable[str]) -> tuple[str, ...]:
    return (items,) if isinstance(items, str) else tuple(items)


def _command(command: str | Iterable[str]) -> str:
    return command if isinstance(command, str) else shlex.join(command)


def _with_output(summary: str, output: str | None) -> str:
    tail = (output or "").strip()[-_SHOWN_OUTPUT_CHARS:]
    return f"{summary}\n{tail}" if tail and tail not in summary else summary


class OrcaError(Exception):
    """The base of every error value.

    The library returns these, in an `Err` or a `Failed`. They are exceptions too, so that you can
    raise one, as `or_throw` does. They compare by value, pickle, and have a readable `str`.
    """

    tag: ClassVar[str] = "OrcaError"
    """The name of the error's class, for logs and JSON."""

    def __init_subclass__(cls) -> None:
        cls.tag = cls.__name__

    def __reduce__(self) -> tuple[Any, ...]:
        # Exception's own recipe restores fields with setattr, which a frozen class refuses.
        return type(self), attrs.astuple(self, recurse=False)  # type: ignore[arg-type]


# auto_exc=False makes attrs compare exceptions by value rather than by identity.
@attrs.frozen(auto_exc=False, slots=False)
class BackendFailed(OrcaError):
    """A run failed. `kind` is for programs, and `message` for people.

    Example:
        match outcome:
            case Failed(BackendFailed() as error) if error.retryable:
                await trio.sleep(error.retry_after or 30)
    """

    backend: str
    """The backend's tag."""
    message: str
    kind: FailureKind = attrs.field(
        default="internal", validator=attrs.validators.in_(get_args(FailureKind))
    )
    exit_code: int | None = None
    """The CLI's, if it has exited."""
    stderr: str | None = None
    """The last 8 KiB of the CLI's stderr and stray output, without secrets."""
    retry_after: float | None = None
    """The seconds that the model's API asked us to wait, if it said."""
    status: int | None = None
    """The HTTP status of the model's API, where that was the cause."""
    permanent: bool = attrs.field(default=False, repr=False)
    """Whether the cause is known to last, as a refusal or an unknown model does."""

    @property
    def retryable(self) -> bool:
        """Whether the same run, unchanged, could succeed later."""
        if self.permanent:
            return False
        if self.kind == "model":
            return self.status is None or self.status >= 500 or self.status == 408
        return self.kind in _RETRYABLE_KINDS

    def __str__(self) -> str:
        return _with_output(f"{self.backend} ({self.kind}): {self.message}", self.stderr)


@attrs.frozen(auto_exc=False, slots=False)
class StructuredOutputValidationFailed(OrcaError):
    """The answer did not fit the schema. Each issue starts with a path such as `$.items[0]`."""

    issues: tuple[str, ...] = attrs.field(converter=_strings)
    raw: str
    """The answer as the agent gave it."""

    def __str__(self) -> str:
        return f"the answer does not fit the schema: {'; '.join(self.issues)}"


@attrs.frozen(auto_exc=False, slots=False)
class UnsupportedFeature(OrcaError):
    """Something was asked for that this backend or system cannot honour."""

    feature: str
    """The name of the option, or of the system."""
    reason: str

    def __str__(self) -> str:
        return f"{self.feature} is not supported: {self.reason}"


@attrs.frozen(auto_exc=False, slots=False)
class CommandFailed(OrcaError):
    """A command failed. `exit_code` is None if it never started, or was stopped."""

    command: str = attrs.field(converter=_command)
    exit_code: int | None
    stdout: str
    stderr: str

    def __str__(self) -> str:
        ending = "failed" if self.exit_code is None else f"exited with {self.exit_code}"
        return _with_output(f"`{self.command}` {ending}", self.stderr.strip() or self.stdout)


@attrs.frozen(auto_exc=False, slots=False)
class NothingToCommit(OrcaError):
    """A commit was asked for with nothing staged."""

    def __str__(self) -> str:
        return "nothing is staged to commit"


@attrs.frozen(auto_exc=False, slots=False)
class BranchAlreadyExists(OrcaError):
    """A new branch was given a name that is taken."""

    branch: str

    def __str__(self) -> str:
        return f"the branch {self.branch!r} already exists"


@attrs.frozen(auto_exc=False, slots=False)
class PushRejected(OrcaError):
    """The remote refused a push."""

    remote: str
    stderr: str

    def __str__(self) -> str:
        return _with_output(f"{self.remote} rejected the push", self.stderr)


@attrs.frozen(auto_exc=False, slots=False)
class FileSystemError(OrcaError):
    """A file or a store could not be read or written."""

    path: str
    message: str

    def __str__(self) -> str:
        return f"{self.path}: {self.message}"


@attrs.frozen(auto_exc=False, slots=False)
class TerminationContractError(OrcaError):
    """A loop was run without a rule that could stop it."""

    message: str

    def __str__(self) -> str:
        return self.message


AnyError: TypeAlias = (
    BackendFailed
    | StructuredOutputValidationFailed
    | UnsupportedFeature
    | CommandFailed
    | NothingToCommit
    | BranchAlreadyExists
    | PushRejected
    | FileSystemError
)
"""Every error that a run, a store or the workspace can give, as a closed union to match on."""
LoopRunError: TypeAlias = AnyError | TerminationContractError
"""What a loop can fail with: any error of its steps, or the lack of a stop rule."""


@overload
def ok() -> Ok[None]: ...
@overload
def ok(value: T) -> Ok[T]: ...
def ok(value: object = None) -> Ok[object]:
    """Wrap a value as a success. `ok()` is `Ok(None)`."""
    return Ok(value)


def err(error: E) -> Err[E]:
    """Wrap an error as a failure."""
    return Err(error)


def or_throw(result: Result[T, object]) -> T:
    """Return the value of an `Ok`, or raise the error of an `Err`.

    Raises:
        OrcaError: The error itself, so that `except` can name its class. An error that is no
            exception is raised inside `result.UnwrapError`.

    Example:
        commit = or_throw(await git().commit("Fix the parser"))
    """
    if isinstance(result, Ok):
        return result.ok_value
    if isinstance(result.err_value, BaseException):
        raise result.err_value
    return result.unwrap()  # not raisable as it is: UnwrapError carries it


def match_result(result: Result[T, E], on_ok: Callable[[T], A], on_err: Callable[[E], A]) -> A:
    """Call `on_ok` with an `Ok`'s value or `on_err` with an `Err`'s error, and return its answer.

    Example:
        line = match_result(await git().head(), lambda commit: commit[:7], str)
    """
    return on_ok(result.ok_value) if isinstance(result, Ok) else on_err(result.err_value)


def failed_as(result: Result[Any, Any], kind: FailureKind) -> bool:
    """Whether this is an `Err` of a `BackendFailed` of that kind."""
    return isinstance(error := result.err(), BackendFailed) and error.kind == kind
