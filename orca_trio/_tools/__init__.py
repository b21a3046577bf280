"""Git, files, commands and GitHub, with expected failures as values."""

from .command_tool import Command, CommandOutput
from .fs_tool import FileSystem
from .gh_tool import GitHub, Issue, PullRequest
from .git_tool import Git
from .overrides import command, fs, gh, git
from .status import StatusEntry
from .worktrees import Worktree

__all__ = [
    "Command",
    "CommandOutput",
    "FileSystem",
    "Git",
    "GitHub",
    "Issue",
    "PullRequest",
    "StatusEntry",
    "Worktree",
    "command",
    "fs",
    "gh",
    "git",
]
