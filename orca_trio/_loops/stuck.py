"""Notices a loop whose cycles change nothing. In any doubt, they have changed something."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec

from .._tools import Git, git
from .._values.ambient import StrPath, resolve_directory, working_in
from .._values.results import Ok
from .._values.shapes import encode_json

PATIENCE = 3


class StuckDetector:
    """Stuck is `PATIENCE` cycles in a row that keep the state and measure, and end on one tree."""

    def __init__(self, directories: Iterable[StrPath | None]) -> None:
        self._directories = {None, *directories}
        self._position: object = None
        self._files: list[str] | None = None
        self._idle_cycles = 0

    async def is_stuck(self, state: object, remaining: float) -> bool:
        """Call it before each cycle."""
        position = (remaining, _snapshot(state))
        moved, self._position = position != self._position, position
        # Git is asked only when all else stands still, so a loop that moves pays nothing for it.
        files = None if moved else await self._fingerprints()
        if files is None:
            self._idle_cycles = 0
        else:
            self._idle_cycles = self._idle_cycles + 1 if files == self._files else 1
        self._files = files
        return self._idle_cycles >= PATIENCE

    async def _fingerprints(self) -> list[str] | None:
        if not isinstance(git(), Git):  # a fake that has only the methods that its owner calls
            return None
        fingerprints = []
        for directory in self._directories:
            with working_in(resolve_directory(directory)):
                fingerprint = await git().fingerprint()
            if not isinstance(fingerprint, Ok):
                return None
            fingerprints.append(fingerprint.ok_value)
        return fingerprints


def _snapshot(state: object) -> object:
    # Not the state itself, which would equal itself after a step changed it in place.
    try:
        return encode_json(state)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError):
        return object()
