"""A working tree as a patch, made without storing any object.

Git compares the tracked files, and meanwhile searches for new ones, which it compares through an
index of their own. The two patches are then merged. Only if a new file may be a tracked one that
was renamed must git compare them all together.
"""

from __future__ import annotations

import codecs
import functools
import hashlib
import re
from collections.abc import Sequence

from .._tasks import in_thread
from . import commands
from .changes import list_untracked, resolve_base, side_by_side
from .checkout import Checkout
from .scratch import for_reading, update_index, with_copy_of_index, with_empty_index

_HEADER = b"diff --git "
_SIGN_OF_REMOVAL = re.compile(rb"\n(?:deleted file mode|rename from) ")


async def read_diff(here: Checkout, base: str | None) -> str:
    """The patch behind `Git.diff`."""
    here = for_reading(here)
    start = await resolve_base(here, base)
    patch: bytearray
    patch, (entries, additions) = await side_by_side(
        functools.partial(_read_patch, here, start),
        functools.partial(_read_new_files, here, start),
    )
    if len(patch) + len(additions) > commands.WHOLE_OUTPUT_BYTES:
        problem = f"its output is larger than {commands.WHOLE_OUTPUT_BYTES} bytes"
        raise here.invocation("diff-index", start).failure(problem)
    if entries and await in_thread(_SIGN_OF_REMOVAL.search, patch):
        async with with_copy_of_index(here) as scratch:
            await update_index(scratch, entries, "--index-info")
            patch = await _read_patch(scratch, start)
    elif entries:
        patch = await in_thread(_merge, patch, additions)
    return patch.decode(errors="replace")


async def read_staged_diff(top: Checkout, base: str | None) -> str:
    """The patch from a commit to the index."""
    patch = await _read_patch(top, await resolve_base(top, base), "--cached")
    return patch.decode(errors="replace")


async def _read_patch(checkout: Checkout, start: str, *options: str) -> bytearray:
    # Unlike `git diff`, this reads none of the settings for prefixes, context or drivers.
    return await checkout.read(
        "diff-index", *options, "--patch", "-M", "--ignore-submodules=dirty", start, "--"
    )


async def _read_new_files(here: Checkout, start: str) -> tuple[list[bytes], bytearray]:
    """Index entries for the untracked files, and the patch that adds them."""
    algorithm = "sha256" if len(start) == 64 else "sha1"
    empty_tree = hashlib.new(algorithm, b"tree 0\0", usedforsecurity=False).hexdigest()
    if not (entries := _placeholders(await list_untracked(here), empty_tree)):
        return [], bytearray()
    async with with_empty_index(here) as scratch:
        await update_index(scratch, entries, "--index-info")
        return entries, await _read_patch(scratch, empty_tree)


def _placeholders(paths: Sequence[bytes], no_blob: str) -> list[bytes]:
    """Entries that no file matches, so that git reads the files themselves."""
    start = f"100644 {no_blob} 0\t".encode()
    return [start + path for path in paths if not path.endswith(b"/")]


def _merge(*patches: bytearray) -> bytearray:
    """One patch, in git's order, from several that rename nothing."""
    # No line of a file can look like a header, as each has a sign or a space in front.
    sections = [
        section
        for patch in patches
        for section in (b"\n" + patch.removesuffix(b"\n")).split(b"\n" + _HEADER)[1:]
    ]
    return bytearray().join(b"%b%b\n" % (_HEADER, each) for each in sorted(sections, key=_path_of))


def _path_of(section: bytes) -> bytes:
    names = section[: section.index(b"\n")]
    name = names[: len(names) // 2]  # the same twice, as `a/name b/name`
    return codecs.escape_decode(name[1:-1])[0] if name.startswith(b'"') else name
