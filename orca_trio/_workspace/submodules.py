"""Fills the submodules of a new worktree from those of the original, without the network.

Each gets a repository of its own, where `git submodule update` would put it: inside the worktree's
entry, which a confined agent may write to. It borrows the objects and the settings of the
original's submodule, and starts with the same refs, but nothing done in it reaches the original.
"""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

import attrs

from .._files import as_file_errors
from .._logs import logger
from .._tasks import in_thread
from .._values.errors import CommandFailed
from .checkout import Checkout
from .hooks import bring_hooks, hooks_setting, settings_text
from .linked import make_folder
from .survey import root_around

_SUBMODULE = re.compile(rb"(?:\A|\0)160000 (\w+) \d\t([^\0]+)")
# A partial clone would fetch what it lacks. The refs are written as a file, so need that format.
_VARIABLES = {"GIT_ALLOW_PROTOCOL": "", "GIT_DEFAULT_REF_FORMAT": "files"}


async def list_submodules(checkout: Checkout) -> dict[str, str]:
    """The commit that the index has for each submodule, by its path."""
    found = await in_thread(_SUBMODULE.findall, await checkout.read("ls-files", "--stage", "-z"))
    return {os.fsdecode(bytes(path)): commit.decode() for commit, path in found}


async def is_populated(submodule: Checkout) -> bool:
    """Whether a folder is the root of a working tree. If not, git would work in the one above."""
    return await in_thread(root_around, submodule.directory) == submodule.directory


async def populate_submodules(original: Checkout, copy: Checkout, git_folder: Path) -> None:
    """Check out in `copy` each submodule that `original` has checked out, and theirs in turn."""
    for path, commit in (await list_submodules(copy)).items():
        source, target = original.at(original.directory / path), copy.at(copy.directory / path)
        # A sparse checkout may leave the folder out, and a hook may have filled it.
        if not await is_populated(source) or not await in_thread(_is_empty, target.directory):
            continue
        own = git_folder / "modules" / path
        try:
            await _populate(source, target, own, commit)
        except CommandFailed as error:
            logger.warning("the submodule %s stays empty: %s", target.directory, error)
            for folder in (target.directory, own):
                await in_thread(shutil.rmtree, folder, True)
            await in_thread(make_folder, target.directory)
        else:
            await populate_submodules(source, target, own)


def _is_empty(folder: Path) -> bool:
    with as_file_errors(folder):
        return folder.is_dir() and not any(folder.iterdir())


async def _populate(source: Checkout, target: Checkout, own: Path, commit: str) -> None:
    offline = attrs.evolve(target, env={**target.env, **_VARIABLES})
    lender = await source.locate("--git-common-dir")
    refs = await source.read(
        *("for-each-ref", "--format=%(objectname) %(refname)"),
        *("refs/heads", "refs/remotes", "refs/tags"),
    )
    await in_thread(make_folder, own.parent)
    await offline.write(
        *("init", "--quiet", "--template=", f"--separate-git-dir={own}"),
        f"--object-format={'sha256' if len(commit) == 64 else 'sha1'}",
    )
    await in_thread(_borrow, lender, own, bytes(refs), target.directory)
    plain = ("--quiet", "--force", "--no-recurse-submodules")
    await offline.write("-c", f"core.hooksPath={os.devnull}", "checkout", *plain, commit, "--")
    folder = await bring_hooks(source, target) if await hooks_setting(source) else lender / "hooks"
    if folder is not None:
        await in_thread(_add_settings, own, settings_text("core", "hooksPath", folder))


def _borrow(lender: Path, own: Path, refs: bytes, working_tree: Path) -> None:
    with as_file_errors(own):
        (own / "objects/info/alternates").write_bytes(os.fsencode(lender / "objects") + b"\n")
        (own / "packed-refs").write_bytes(refs)
        (own / "info").mkdir(exist_ok=True)
        for name in ("shallow", "info/exclude", "info/attributes"):
            if (lender / name).is_file():
                shutil.copyfile(lender / name, own / name)
    _add_settings(own, settings_text("include", "path", lender / "config"))
    _add_settings(own, settings_text("core", "worktree", os.path.relpath(working_tree, own)))


def _add_settings(own: Path, text: bytes) -> None:
    # At the end, since `git config` would put them before the included ones, which would then win.
    with as_file_errors(own / "config"), (own / "config").open("ab") as stream:
        stream.write(text)
