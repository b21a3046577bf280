"""Checks on arguments, so that a mistake raises at the call and not an hour into the work."""

from __future__ import annotations

from .._stores.store import StateStore


def check_name(name: object) -> None:
    """Raise unless this can name a stage, a loop or a step."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    if not name.strip():
        raise ValueError("name must not be empty")


def check_store(store: object) -> None:
    """Raise unless this is an open store or None."""
    if store is not None and not isinstance(store, StateStore):
        raise TypeError(
            f"store must be a StateStore, not {type(store).__name__};"
            " use or_throw(await open_sqlite_store(...))"
        )


def check_function(name: str, value: object) -> None:
    """Raise unless this can be called."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}")


def check_count(name: str, value: object) -> None:
    """Raise unless this is a whole number above zero."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be int, not {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be greater than zero, not {value}")
