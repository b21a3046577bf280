"""An agent's program: how it is started, and what to say when it does not start or dies."""

from __future__ import annotations

import functools
import os
import shutil
import signal
from collections.abc import Sequence

import attrs

from .._conversation.options import RunOptions
from .._process.child import SpawnError
from .._values.errors import BackendFailed, FileSystemError
from .._values.shapes import encodable
from .failures import describe_failure, kind_named_in

PROCESS_OPTIONS = frozenset({"cwd", "env", "inherit_env", "command", "extra_args", "keep_daemons"})
"""The options that `AgentProcess` honours by itself, for a backend's `supports`."""


@attrs.frozen
class Program:
    """An agent's executable, and what to tell a user who lacks it or has too old a version.

    Example:
        PROGRAM = Program("minnow", executable="minnow", package="minnow-cli")
    """

    tag: str
    """Its name in errors, which is usually the backend's `tag`."""
    executable: str
    """What is looked up on `PATH` when a run gives no `command`."""
    package: str | None = None
    """Its name on npm."""
    tested_version: str | None = None
    """The version to advise if it exits as it starts."""

    @property
    def install_command(self) -> str | None:
        """The shell command that installs or upgrades it, if it has a `package`."""
        return self.package and f"npm install -g {self.package}"

    def argv(self, options: RunOptions, args: Sequence[str]) -> list[str]:
        """The whole command line: `command` or the executable, `args`, then `extra_args`."""
        name, *prefix = options.command or (self.executable,)
        if "PATH" not in options.environ and os.sep not in name:
            name = shutil.which(name) or name  # as `inherit_env=False` alone should still find it
        return [name, *prefix, *args, *options.extra_args]


@functools.cache
def shipped_text(package: str, name: str) -> str:
    """A file that is shipped in one of our packages, for a CLI to be given a copy of. This blocks.

    It is read only once, since the package may be installed where commands can change it.

    Raises:
        FileSystemError: If it cannot be read.
    """
    import pkgutil  # only some backends ship a file

    try:
        return (pkgutil.get_data(package, name) or b"").decode()
    except OSError as error:
        raise FileSystemError(name, f"cannot read it from {package}: {error}") from error


def cwd_as_text(tag: str, options: RunOptions) -> str:
    """The run's directory, for an agent that is told of it in a message.

    Args:
        tag: The backend's name, for the error.
        options: The run's.

    Raises:
        BackendFailed: With `kind="launch"`, if JSON could only name some other directory.
    """
    if encodable(text := str(options.cwd)) != text:
        message = f"cannot work in the directory {text!r}: its name is not UTF-8"
        raise BackendFailed(tag, message, "launch")
    return text


def explain_spawn(program: Program, error: SpawnError) -> BackendFailed:
    """The failure for a program that could not be started."""
    message = str(error)
    if error.missing and program.install_command:
        message += f"; install it with `{program.install_command}`, or set command="
    return BackendFailed(program.tag, message, "launch")


def explain_exit(program: Program, exit_code: int, output: str, *, spoke: bool) -> BackendFailed:
    """The failure for a program that has exited. If it never spoke, it failed to start."""
    tag = program.tag
    if spoke or exit_code <= 0:
        return BackendFailed(tag, f"{tag} {_ending(exit_code)} before it answered", "crashed")
    if kind_named_in(output) == "auth":
        return describe_failure(tag, f"{tag} has no usable credentials", kind="auth")
    message = f"{tag} exited with {exit_code} as it started; check extra_args"
    if program.tested_version:
        message += f", and upgrade it if it is older than {program.tested_version}"
        message += f" ({program.install_command})" if program.package else ""
    return BackendFailed(tag, message, "launch")


def _ending(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with {exit_code}"
    return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
