"""Makes the hooks of a checkout run in a copy of it.

Git does so by itself unless `core.hooksPath` is relative, and leads to files that a new checkout
lacks. Those that git ignores, like husky's, are copied: they then call the copy's own scripts, and
lie where they do in the original, so an agent can change them just as far. For any others, git is
sent to the original's folder.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._files import as_file_errors
from .._tasks import in_thread
from .changes import read_status
from .checkout import Checkout
from .commands import lay_over_flow


async def bring_hooks(original: Checkout, copy: Checkout) -> Path | None:
    """Give a new copy the hooks that `core.hooksPath` names, or the folder to set that to."""
    if not (setting := await hooks_setting(original)):
        return None
    folder = original.directory / setting
    if os.path.isabs(setting):
        return None if setting == await hooks_setting(copy) else folder
    if await in_thread(_lies_in_both, setting, original.directory, copy.directory):
        return None if await _copy_ignored_files(original, copy, setting) else folder
    return folder


def settings_text(section: str, key: str, path: Path | str) -> bytes:
    """The lines of a git settings file that set one key to a path."""
    quoted = re.sub(r'["\\]', r"\\\g<0>", str(path)).replace("\n", "\\n")
    return os.fsencode(f'[{section}]\n\t{key} = "{quoted}"\n')


def including(settings: Path, entry: Path) -> Mapping[str, str]:
    """The variable with which git reads a settings file in one linked checkout, and in no other.

    Git's own file for that purpose would need an extension to be set in the user's repository.
    """
    pattern = re.sub(r"[\\*?\[]", r"\\\g<0>", str(entry))
    key, value = (
        "'{}'".format(text.replace("'", r"'\''"))
        for text in (f"includeIf.gitdir:{pattern}.path", str(settings))
    )
    inherited = lay_over_flow({}).get("GIT_CONFIG_PARAMETERS", "")
    return {"GIT_CONFIG_PARAMETERS": f"{inherited} {key}={value}".lstrip()}


async def hooks_setting(checkout: Checkout) -> str | None:
    """The value of `core.hooksPath`, if it is set."""
    return await checkout.ask("config", "--type=path", "--get", "core.hooksPath")


def _lies_in_both(folder: str, *roots: Path) -> bool:
    """Whether a relative path leads down into each working tree, and through no link."""
    parts = Path(os.path.normpath(folder)).parts
    inside = bool(parts) and parts[0] not in ("..", ".git")
    return inside and all(_is_real(root.joinpath(*parts)) for root in roots)


def _is_real(path: Path) -> bool:
    return os.path.realpath(path) == str(path)


async def _copy_ignored_files(original: Checkout, copy: Checkout, folder: str) -> bool:
    """Copy what is untracked in the folder, unless some of it would pass for the agent's work."""
    listing = await original.read("--literal-pathspecs", "ls-files", "-z", "--others", "--", folder)
    names = os.fsdecode(bytes(listing)).split("\0")[:-1]
    if any(name.endswith("/") for name in names):  # a repository of its own
        return False
    copied = await in_thread(_copy_missing, names, original.directory, copy.directory)
    if not copied or {entry.path for entry in await read_status(copy)}.isdisjoint(copied):
        return True
    for name in copied:
        with as_file_errors(copy.directory / name):
            await in_thread((copy.directory / name).unlink)
    return False


def _copy_missing(names: Sequence[str], original: Path, copy: Path) -> list[str]:
    missing = [name for name in names if not os.path.lexists(copy / name) and _is_real(copy / name)]
    for name in missing:
        with as_file_errors(copy / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            if (original / name).is_file():  # a link is followed, as its target may be ignored too
                shutil.copy(original / name, copy / name)
    return [name for name in missing if (copy / name).exists()]
