"""Finds the files that git ignores only by rules which are newer than a loop.

Otherwise an agent could add a protected file unseen, with a `.gitignore` that names it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs

from .._tasks import in_thread
from .._workspace.checkout import Checkout

# Tools make these as the gates run, and often have them ignore themselves.
_SIGNS_OF_A_PRODUCT = ("CACHEDIR.TAG", "pyvenv.cfg")
_PRODUCTS = ("node_modules", "htmlcov")


@attrs.define
class IgnoreRules:
    """The rules that a loop began with, each as its file and its pattern."""

    known: set[str] = attrs.Factory(set)
    is_learning: bool = True
    """Whether all rules that are met count as such."""

    async def newly_ignored(self, here: Checkout, root: Path, sources: list[Path]) -> list[Path]:
        """The files and folders that other rules hide. `sources` are visible ignore files."""
        listing = await here.read(
            "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
        )
        fields = []
        if listing:
            paths = b"./" + listing[:-1].replace(b"\0", b"\0./")  # a colon would start a pattern
            asking = here.invocation("check-ignore", "-vz", "--stdin", stdin=bytes(paths))
            fields = os.fsdecode(bytes((await asking.read(accept=(0, 1)))[1])).split("\0")[:-1]
        hidden = [
            (root / fields[at], fields[at + 2], here.directory / fields[at + 3])
            for at in range(0, len(fields), 4)
        ]
        if not self.is_learning:
            return await in_thread(lambda: list(self._by_new_rules(hidden, here.directory, root)))
        above = (folder / ".gitignore" for folder in here.directory.parents)
        files = [*above, *sources, here.directory / ".gitignore", root / ".git/info/exclude"]
        await in_thread(self._learn, {*files, *(source for source, _, _ in hidden)}, root)
        return []

    def _learn(self, files: Iterable[Path], root: Path) -> None:
        for file in files:
            if file.is_relative_to(root) and os.path.isfile(file) and os.access(file, os.R_OK):
                lines = os.fsdecode(file.read_bytes()).removeprefix("\ufeff").splitlines()
                self.known.update(_rule(file, root, line) for line in lines)

    def _by_new_rules(
        self, hidden: Iterable[tuple[Path, str, Path]], folder: Path, root: Path
    ) -> Iterator[Path]:
        for source, pattern, path in hidden:
            # Rules outside the working tree, such as the user's global ones, are out of reach.
            if source.is_relative_to(root) and _rule(source, root, pattern) not in self.known:
                places = (each for each in (path, *path.parents) if folder in each.parents)
                if not any(map(_is_product, places)):
                    yield path


def _rule(file: Path, root: Path, pattern: str) -> str:
    return f"{file.relative_to(root)}:{pattern.strip()}"


def _is_product(folder: Path) -> bool:
    if folder.name.startswith(".") or folder.name in _PRODUCTS:
        return os.path.isdir(folder)
    return any(os.path.exists(folder / sign) for sign in _SIGNS_OF_A_PRODUCT)
