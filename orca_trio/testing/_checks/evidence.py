"""What was seen of one run: its outcome, and all that passed between the adapter and its agent."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from ..._values.errors import BackendFailed
from ..._values.events import ToolResult
from ..._values.outcomes import Failed, Outcome, Success, Usage
from .footprints import Footprints, Launch
from .relay import message_in
from .scenario import skip_unless
from .spy import RunTrace

PROMPT = "do task"
"""How every prompt begins."""


@attrs.frozen(eq=False)
class RunEvidence:
    """One run. What concerns processes covers the backend's earlier runs too."""

    outcome: Outcome[Any]
    trace: RunTrace
    launches: Sequence[Launch]
    told: bytes
    """All that an agent could learn from its arguments, environment, input and files."""
    stdin: bytes
    stdout: bytes
    was_stuck_on_stderr: bool
    has_connected: bool
    has_listened: bool

    @classmethod
    def gather(cls, outcome: Outcome[Any], trace: RunTrace, footprints: Footprints) -> RunEvidence:
        """Read the relays' logs and the adapter's files. This blocks."""
        launches = list(footprints.launches)
        stdin, stdout, stuck = (
            b"".join(launch.logged(suffix) for launch in launches)
            for suffix in ("in", "out", "stuck")
        )
        settings = [(launch.argv, launch.cwd, launch.env) for launch in launches]
        shown = json.dumps(settings, ensure_ascii=False).encode(errors="replace")
        told = b"\n".join([shown, stdin, *footprints.files_written()])
        sockets = footprints.has_connected, footprints.has_listened
        return cls(outcome, trace, launches, told, stdin, stdout, bool(stuck), *sockets)

    @property
    def succeeded(self) -> bool:
        """Whether the outcome is a `Success`."""
        return isinstance(self.outcome, Success)

    @property
    def failure(self) -> BackendFailed | None:
        """The outcome's error, if it has one of that type."""
        error = self.outcome.error if isinstance(self.outcome, Failed) else None
        return error if isinstance(error, BackendFailed) else None

    @property
    def usage(self) -> Usage:
        """What the run is said to have cost."""
        return self.outcome.usage or Usage()

    @property
    def is_all_seen(self) -> bool:
        """Whether we see all that the agent is told, so that what is not in `told` was dropped."""
        return bool(self.launches) and self.was_told(PROMPT) and not self.has_connected

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The lines of the agent's output that are JSON objects."""
        return [each for each in map(message_in, self.stdout.split(b"\n")) if each is not None]

    @property
    def tool_error(self) -> str:
        """An ending for a message that misses a command's effect: how a tool failed, if one did."""
        failed = (e for e in self.trace.events if isinstance(e, ToolResult) and e.is_error)
        return next((f"; the tool failed with {e.output.strip()[-300:]!r}" for e in failed), "")

    def was_told(self, *any_of: str | bytes) -> bool:
        """Whether one of these reached the agent."""
        return any(
            (each.encode() if isinstance(each, str) else each) in self.told for each in any_of
        )

    def skip_unless_it_succeeded(self) -> None:
        """For a run that may rightly refuse what it was given, and then proves nothing."""
        skip_unless(self.succeeded, f"the run that tries it ended as {self.outcome!r:.300}")


def leaves(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], object]]:
    """Each plain value in some JSON data, with the keys that lead to it."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield from leaves(part, (*path, key))
    elif isinstance(value, list):
        for part in value:
            yield from leaves(part, path)
    else:
        yield path, value
