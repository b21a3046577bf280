"""Checks on what callers pass. Misuse raises before anything runs."""

from __future__ import annotations

import os
from collections.abc import Iterable

from .._values.ambient import StrPath


def require_string(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")


def require_text(name: str, value: str) -> None:
    require_string(name, value)
    if not value.strip():
        raise ValueError(f"{name} must not be empty")


def string_list(name: str, values: Iterable[StrPath]) -> list[str]:
    """Refuses a lone string, which would otherwise pass as a list of its letters."""
    if isinstance(values, str | bytes | os.PathLike):
        raise TypeError(f"{name} must be a list of strings, not one {type(values).__name__}")
    return [os.fsdecode(value) for value in values]
