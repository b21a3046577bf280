"""Tells when a loop has stopped getting anywhere."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec

from .._values.ambient import StrPath, resolve_directory
from .._values.errors import Ok
from .._values.shapes import encode_json
from .._workspace import Git, git

_IDLE_CYCLES_WHEN_STUCK = 3


class StuckDetector:
    """Notices cycles in a row that change neither the state, nor the measure, nor any file."""

    def __init__(self, directories: Iterable[StrPath | None]) -> None:
        self._directories = {None, *directories}
        self._measure_and_state: object = None
        self._files: list[str] | None = None
        self._idle_cycles = 0

    async def is_stuck(self, state: object, remaining: float) -> bool:
        """Take note of where the loop stands. Call it once before each cycle."""
        current = (remaining, _snapshot(state))
        moved, self._measure_and_state = current != self._measure_and_state, current
        # Git is asked only when all else stands still, so a loop that moves pays nothing for it.
        files = None if moved else await self._fingerprints()
        if files is None:
            self._idle_cycles = 0
        else:
            self._idle_cycles = self._idle_cycles + 1 if files == self._files else 1
        self._files = files
        return self._idle_cycles >= _IDLE_CYCLES_WHEN_STUCK

    async def _fingerprints(self) -> list[str] | None:
        """One for each directory that the loop works in, or None if git cannot tell."""
        if not isinstance(git(), Git):  # a fake that has only the methods that its owner calls
            return None
        fingerprints = []
        places = set(map(resolve_directory, self._directories))
        if issubclass(type(git()), Git):  # not a mock; it may have a directory of its own
            places.add(git()._here().directory)
        for directory in sorted(places, key=str):
            fingerprint = await git(directory).fingerprint()
            if not isinstance(fingerprint, Ok):
                return None
            fingerprints.append(fingerprint.ok_value)
        return fingerprints


def _snapshot(state: object) -> object:
    # The state itself will not do, as it would equal itself after a step changed it in place.
    try:
        return encode_json(state)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError):
        return object()
