"""The choice of a backend by name."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Unpack

from ..adapter import Backend, Options, Program
from . import claude, codex, opencode, pi

BACKENDS: Mapping[str, Callable[..., Backend]] = {
    "claude": claude.claude,
    "codex": codex.codex,
    "opencode": opencode.opencode,
    "pi": pi.pi,
}
PROGRAMS: Mapping[str, Program] = {
    program.tag: program
    for program in (claude.PROGRAM, codex.PROGRAM, opencode.PROGRAM, pi.PROGRAM)
}


def select_backend(default: str = "claude", **options: Unpack[Options]) -> Backend:
    """Make the backend that the environment names, so that one program can run on any agent.

    `ORCA_BACKEND` is `claude`, `codex`, `opencode` or `pi`. `ORCA_BACKEND_MODEL`, if it is set,
    replaces the `model` option, since a model's name means nothing to another CLI.

    Args:
        default: The backend to make if `ORCA_BACKEND` is unset or empty.
        **options: Defaults for every run, as listed in `Options`.

    Raises:
        ValueError: If `default` or `ORCA_BACKEND` names no backend.

    Example:
        agent = select_backend("codex", access="read-only")
    """
    chosen = os.environ.get("ORCA_BACKEND", "").strip()
    for source, name in (("default", default), ("ORCA_BACKEND", chosen or default)):
        if name not in BACKENDS:
            raise ValueError(f"{source} is {name!r}, but must be one of: {', '.join(BACKENDS)}")
    if model := os.environ.get("ORCA_BACKEND_MODEL", "").strip():
        options["model"] = model
    return BACKENDS[chosen or default](**options)
