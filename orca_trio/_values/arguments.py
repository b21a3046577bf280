"""Checks on what callers pass, so that misuse raises at the call and not an hour into the work."""

from __future__ import annotations

import os
from collections.abc import Iterable

from .ambient import StrPath


def require_string(name: str, value: object) -> None:
    """Raise unless this is a string."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")


def require_text(name: str, value: str) -> None:
    """Raise unless this is a string that is not blank."""
    require_string(name, value)
    if not value.strip():
        raise ValueError(f"{name} must not be empty")


def require_positive(name: str, value: object) -> None:
    """Raise unless `value` is a number above zero."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not value > 0:  # NaN fails this too
        raise ValueError(f"{name} must be greater than zero, not {value}")


def require_count(name: str, value: object) -> None:
    """Raise unless this is a whole number above zero."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be int, not {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be greater than zero, not {value}")


def require_function(name: str, value: object) -> None:
    """Raise unless this can be called."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}")


def string_list(name: str, values: Iterable[StrPath]) -> list[str]:
    """Refuses a lone string, which would otherwise pass as a list of its letters."""
    if isinstance(values, str | bytes | os.PathLike):
        raise TypeError(f"{name} must be a list of strings, not one {type(values).__name__}")
    return [os.fsdecode(value) for value in values]
