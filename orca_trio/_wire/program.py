"""What is known of an agent CLI before it runs."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence

import attrs

from .._conversation.options import RunOptions


@attrs.frozen
class Program:
    """An agent's executable, and what to tell a user who lacks it."""

    tag: str
    executable: str
    package: str | None = None
    """Its name on npm."""
    tested_version: str | None = None

    @property
    def install_command(self) -> str | None:
        """How to install or upgrade it."""
        return self.package and f"npm install -g {self.package}"

    def argv(self, options: RunOptions, args: Sequence[str]) -> list[str]:
        """The whole command line: `command` or the executable, `args`, then `extra_args`."""
        name, *prefix = options.command or (self.executable,)
        if "PATH" not in options.environ and os.sep not in name:
            name = shutil.which(name) or name  # as `inherit_env=False` alone should still find it
        return [name, *prefix, *args, *options.extra_args]
