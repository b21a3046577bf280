"""What a user may add to the sandbox that commands run in, or take from it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import attrs

from .ambient import StrPath
from .arguments import string_list


def _entries(name: str, values: Iterable[StrPath]) -> tuple[str, ...]:
    entries = tuple(string_list(name, values))
    if any(not entry or "\0" in entry for entry in entries):
        raise ValueError(f"an entry in {name} is empty or holds a NUL character")
    return entries


def _to_write(paths: Iterable[StrPath]) -> tuple[str, ...]:
    return _entries("write", paths)


def _to_hide(paths: Iterable[StrPath]) -> tuple[str, ...]:
    return _entries("hide", paths)


def _to_pass(names: Iterable[str]) -> tuple[str, ...]:
    entries = _entries("pass_env", names)
    if any("=" in name for name in entries):
        raise ValueError("pass_env takes the names of variables; give their values in env")
    return entries


def _check_network(_: object, __: object, value: bool | None) -> None:
    if not isinstance(value, bool | None):
        raise TypeError(f"network must be True, False or None, not {type(value).__name__}")


@attrs.frozen(kw_only=True)
class Sandbox:
    """The limits on an agent's commands and tools, and on gates. `Sandbox()` is the default.

    With `access="write"`, they can change only `cwd`, what `git commit` needs there, temp folders
    and package caches. With `"read-only"`, they can change only a private temp folder, and have no
    network. In both, credential files cannot be read, and commands get no secret variables.
    `access="full"` and `sandbox=False` lift all of that.

    A relative path starts at the run's `cwd`, and `~` is its home. There are no wildcards. A run
    that asks for more than the host can enforce fails as `UnsupportedFeature`.

    Raises:
        TypeError: For one string in place of a list, or another value of the wrong type.
        ValueError: For an empty entry.

    Example:
        agent = claude(sandbox=Sandbox(write=["../shared"], hide=[".env"], pass_env=["NPM_TOKEN"]))
    """

    write: tuple[str, ...] = attrs.field(default=(), converter=_to_write)
    """More files and folders that `access="write"` may change. They must exist. Naming a
    credential file here also makes it readable."""
    hide: tuple[str, ...] = attrs.field(default=(), converter=_to_hide)
    """More files and folders that cannot be read or changed."""
    network: bool | None = attrs.field(default=None, validator=_check_network)
    """Whether commands have the network with `access="write"`, loopback included. None leaves it to
    the CLI: off on Codex, and otherwise on."""
    pass_env: tuple[str, ...] = attrs.field(default=(), converter=_to_pass)
    """The names of variables that commands get even though they look like secrets."""


def parse_sandbox(name: str, value: object) -> Sandbox | Literal[False]:
    """Check a `sandbox=` that was given. True stands for `Sandbox()`."""
    if isinstance(value, Sandbox) or value is False:
        return value
    if value is not True:
        raise TypeError(f"{name} must be a Sandbox, or False for none, not {type(value).__name__}")
    return Sandbox()
