"""Plain git, to set up and to check what `git()` did."""

import subprocess
from pathlib import Path

from orca_trio import Err, fs, git, or_throw


def sh(*arguments, cwd=None):
    done = subprocess.run(["git", *arguments], cwd=cwd, capture_output=True, text=True, check=True)
    return done.stdout.strip()


def checkouts():
    return len(sh("worktree", "list").splitlines())


def branches():
    return sh("branch", "--format=%(refname:short)").split()


def write_script(path, body):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def error_of(result, kind):
    assert isinstance(result, Err), result
    assert isinstance(result.err_value, kind), result
    return result.err_value


async def commit_file(name, text="text\n"):
    or_throw(await fs().write_text(name, text))
    or_throw(await git().add([name]))
    return or_throw(await git().commit(f"Write {name}"))
