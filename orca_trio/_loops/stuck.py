"""Tells when a loop has stopped getting anywhere."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import msgspec

from .._values.ambient import StrPath, resolve_directory
from .._values.errors import Ok
from .._values.shapes import encode_json
from .._workspace import Git, git

_IDLE_CYCLES_WHEN_STUCK = 3


class Standstill(msgspec.Struct, frozen=True):
    """All that the detector remembers, which a loop saves so that a kill does not lose it."""

    iterations: int | None = None
    """How many cycles had finished when it last looked."""
    digest: str | None = None
    """That of the measure and the state, if JSON can hold them."""
    files: list[str] | None = None
    idle_cycles: int = 0


class StuckDetector:
    """Notices cycles in a row that change neither the state, nor the measure, nor any file."""

    def __init__(self, directories: Iterable[StrPath | None]) -> None:
        self.standstill = Standstill()
        self._directories = {None, *directories}

    async def is_stuck(self, state: object, remaining: float, iterations: int) -> bool:
        """Take note of where the loop stands before a cycle. One that is resumed counts once."""
        if iterations != (last := self.standstill).iterations:
            digest = _digest(state, remaining)
            moved = digest is None or digest != last.digest
            # Git is asked only when all else stands still, so a loop that moves pays nothing.
            files = None if moved else await self._fingerprints()
            idle = 0 if files is None else last.idle_cycles + 1 if files == last.files else 1
            self.standstill = Standstill(iterations, digest, files, idle)
        return self.standstill.idle_cycles >= _IDLE_CYCLES_WHEN_STUCK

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


def _digest(state: object, remaining: float) -> str | None:
    # The state itself will not do, as it would equal itself after a step changed it in place.
    try:
        return hashlib.sha256(f"{float(remaining)} ".encode() + encode_json(state)).hexdigest()
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError):
        return None
