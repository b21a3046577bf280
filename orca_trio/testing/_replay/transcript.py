"""The file that holds recorded runs: JSON, with one wire message on each line."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, get_args

import attrs
import msgspec

from ..._files import file_error, write_atomically
from ..._values.errors import AnyError, FileSystemError
from ..._values.requests import Denial

_MARK = "orca_trio_recording"
_VERSION = 2
_DEPTH_OF_A_MESSAGE = 6
_ERRORS: dict[str, type[AnyError]] = {variant.tag: variant for variant in get_args(AnyError)}


class RecordedTurn(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """One prompt, and what its translator was fed."""

    prompt: str
    backend: str | None = None
    """Whose messages these are, if the run has fallen back from the backend that it names."""
    resume: str | None = None
    fork: bool = False
    messages: list[Any] = []
    after_cancel: list[Any] = []
    """The messages that came once the run had been cancelled."""
    notices: list[tuple[int, str]] = []
    """Each after so many messages. Stray output becomes a notice without passing a translator."""
    is_follow_up: bool = False
    taken: list[tuple[int, str]] = []
    """The messages that the agent took, each after so many events that `marks_a_place` counts."""


class RecordedRun(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A run's turns, and what the wire does not tell.

    A turn after the first is a schema's repair, a follow-up, or another that a wrapper passed on.
    """

    backend: str
    denials: list[Denial] = []
    error: dict[str, Any] | None = None
    cancelled_after: float | None = None
    """Seconds from its start."""
    sent: list[str] = []
    """What `Conversation.send` accepted."""
    turns: list[RecordedTurn]


def describe_error(error: AnyError) -> dict[str, Any]:
    """An error value as JSON data."""
    return {"tag": error.tag, **attrs.asdict(error)}


def error_from(described: dict[str, Any]) -> AnyError:
    """Undo `describe_error`. Raises ValueError."""
    try:
        return msgspec.convert(described, _ERRORS[described["tag"]])
    except (KeyError, TypeError, msgspec.ValidationError):
        raise ValueError(f"this is no error value: {described!r:.200}") from None


def save(path: Path, runs: list[Any]) -> None:
    """Write runs that are already JSON data. Blocks, and raises `FileSystemError`."""
    text = _lay_out({_MARK: _VERSION, "runs": runs}) + "\n"
    try:
        write_atomically(path, text.encode(errors="replace"))
    except OSError as error:
        raise file_error(path, error) from error


def load(path: Path) -> list[RecordedRun]:
    """Read and check a file. Blocks, and raises `FileSystemError`."""
    try:
        document = json.loads(path.read_bytes())
        _check_version(path, document)
        runs = msgspec.convert(document.get("runs"), list[RecordedRun])
        for run in runs:
            _check_run(run)
    except OSError as error:
        raise file_error(path, error) from error
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise damaged(path, error) from None
    return runs


def damaged(path: Path, cause: object) -> FileSystemError:
    """The error for a file that is not as it was written."""
    return FileSystemError(str(path), f"the recording is damaged ({cause}); record it again")


def _check_version(path: Path, document: object) -> None:
    version = document.get(_MARK) if isinstance(document, dict) else None
    if type(version) is not int:
        raise FileSystemError(str(path), f"this is not a recording: it has no {_MARK!r} number")
    if version > _VERSION:
        message = f"the recording has format {version}, and this orca_trio reads up to {_VERSION}"
        raise FileSystemError(str(path), f"{message}; upgrade orca_trio, or record it again")


def _check_run(run: RecordedRun) -> None:
    if not run.turns:
        raise ValueError("a run has no turn")
    if run.error is not None:
        error_from(run.error)


def _lay_out(value: Any, depth: int = 0) -> str:
    if depth == _DEPTH_OF_A_MESSAGE or not value or not isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        items = [f"{json.dumps(key)}: {_lay_out(item, depth + 1)}" for key, item in value.items()]
    else:
        items = [_lay_out(item, depth + 1) for item in value]
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    lines = ",\n".join(" " * (depth + 1) + item for item in items)
    return f"{opening}\n{lines}\n{' ' * depth}{closing}"
