"""Temporary indexes, in which git can work without writing to the repository or taking its lock."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import attrs
import trio

from .._files import file_error
from .._process.lines import Tail
from .._tasks import in_thread
from .checkout import Checkout, git_environment
from .commands import TAIL_BYTES

_REFUSED_PATH = re.compile(r"^Ignoring path (.*)", re.MULTILINE)
_SCRATCH_SETTINGS = (
    "core.abbrev=12",
    "core.bigFileThreshold=512m",
    "core.hooksPath=/dev/null",
    "core.ignoreStat=false",
    "core.looseCompression=0",
    "core.safecrlf=false",
    "core.splitIndex=false",
    "diff.indentHeuristic=true",
)


def for_reading(checkout: Checkout) -> Checkout:
    """The same, with no setting that would change a patch or let a temporary index leave traces."""
    return attrs.evolve(checkout, env=git_environment(*_SCRATCH_SETTINGS))


@contextlib.asynccontextmanager
async def scratch_index(top: Checkout, *, keep_objects: bool = False) -> AsyncIterator[Checkout]:
    """The same working tree with a copy of its index. New objects go with the copy, unless kept."""
    settings = ("core.splitIndex=false",) if keep_objects else _SCRATCH_SETTINGS
    async with with_copy_of_index(attrs.evolve(top, env=git_environment(*settings))) as scratch:
        if not keep_objects:
            own = Path(scratch.env["GIT_INDEX_FILE"]).with_name("objects")
            await in_thread(_make_object_folder, own, await top.locate("--git-path", "objects"))
            scratch = attrs.evolve(scratch, env={**scratch.env, "GIT_OBJECT_DIRECTORY": str(own)})
        yield scratch


@contextlib.asynccontextmanager
async def with_copy_of_index(top: Checkout) -> AsyncIterator[Checkout]:
    """The same working tree with a copy of its index."""
    index = await top.locate("--git-path", "index")
    async with with_empty_index(top) as scratch:
        await in_thread(_copy_index, index, Path(scratch.env["GIT_INDEX_FILE"]))
        yield scratch


@contextlib.asynccontextmanager
async def with_empty_index(top: Checkout) -> AsyncIterator[Checkout]:
    """The same working tree with a new index, whose cost does not depend on the tree's size."""
    async with _scratch_folder() as folder:
        yield attrs.evolve(top, env={**top.env, "GIT_INDEX_FILE": f"{folder}/index"})


async def update_index(scratch: Checkout, records: Sequence[bytes], *options: str) -> None:
    """Give paths or entries to `git update-index`, if there are any."""
    if not records:
        return
    update = scratch.invocation("update-index", "-z", *options, stdin=b"\0".join([*records, b""]))
    await update.run(Tail(TAIL_BYTES), remarks := Tail(TAIL_BYTES))
    # Git passes over a path such as `.GIT/x`, and still exits with 0.
    if refused := _REFUSED_PATH.search(remarks.text()):
        raise update.failure(f"git cannot track the path {refused[1]!r}; rename or ignore it")


@contextlib.asynccontextmanager
async def _scratch_folder() -> AsyncIterator[Path]:
    try:
        folder = await in_thread(lambda: tempfile.mkdtemp(prefix="orca-git-"))
        try:
            yield Path(folder)
        finally:
            with trio.CancelScope(shield=True):
                await in_thread(shutil.rmtree, folder, True)
    except OSError as error:
        raise file_error(error.filename or "the temporary folder", error) from error


def _make_object_folder(folder: Path, fallback: Path) -> None:
    (folder / "info").mkdir(parents=True)
    (folder / "info/alternates").write_bytes(os.fsencode(fallback) + b"\n")


def _copy_index(index: Path, copy: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # nothing was ever staged
        # Git rereads files that are as new as the index, so the copy must not look newer.
        written = index.stat()
        shutil.copyfile(index, copy)
        os.utime(copy, ns=(written.st_atime_ns, written.st_mtime_ns))
