"""Reads the content of many files from HEAD, and writes many as blobs, with few processes.

Git converts a file on its way in and out, and only a process for each file does that reliably. But
it leaves alone one that has no filter and no carriage return, so all of those go together.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Mapping, Sequence

import attrs

from .changes import resolve_base
from .checkout import Checkout

FILES_AT_ONCE = 100
_MOST_BYTES_READ_AHEAD = 1024 * 1024
_CONVERSIONS = ("filter", "ident", "working-tree-encoding")


@attrs.frozen
class HeadFile:
    """A regular file as HEAD has it."""

    path: str
    mode: str
    blob: str
    _unfiltered: bytes | None
    """Its content, if it has no filter and is small."""

    async def content(self, top: Checkout, like: bytes) -> bytes:
        """As checked out, but with the line ends of `like` if git takes them for the same."""
        if self._unfiltered is not None and b"\r" not in self._unfiltered + like:
            return self._unfiltered
        content = bytes(await top.read("cat-file", "--filters", f"--path={self.path}", self.blob))
        if (b"\r\n" in like) != (b"\r\n" in content):
            ends = (b"\n", b"\r\n") if b"\r\n" in like else (b"\r\n", b"\n")
            if await _hash(top, self.path, converted := content.replace(*ends)) == self.blob:
                return converted
        return content


async def files_in_head(top: Checkout, paths: Sequence[str]) -> dict[str, HeadFile]:
    """Those of the paths that are regular files there. Give it one to `FILES_AT_ONCE` of them."""
    head = await resolve_base(top, None)
    listing = await top.read("--literal-pathspecs", "ls-tree", "-z", "--long", head, "--", *paths)
    rows = (line.partition("\t") for line in os.fsdecode(bytes(listing)).split("\0"))
    files = {path: facts.split() for facts, _, path in rows if facts.startswith("100")}
    small = (path for path, (*_, size) in files.items() if int(size) <= _MOST_BYTES_READ_AHEAD)
    unfiltered = await _without_filters(top, small)
    contents = await _read_blobs(top, {path: files[path][2] for path in unfiltered})
    return {
        path: HeadFile(path, mode, blob, contents.get(path))
        for path, (mode, _, blob, _) in files.items()
    }


async def write_blobs(top: Checkout, contents: Mapping[str, bytes]) -> dict[str, str]:
    """Store each content as `git add` would at its path, and give the hashes."""
    plain = await _without_filters(top, (p for p, data in contents.items() if b"\r" not in data))
    script = b"".join(
        b"blob\nmark :1\ndata %d\n%b\nget-mark :1\n" % (len(contents[path]), contents[path])
        for path in plain
    )
    hashes = (await _output(top, script, "fast-import", "--quiet")).decode().split()
    blobs = dict(zip(plain, hashes, strict=True))
    for path in contents.keys() - blobs.keys():
        blobs[path] = await _hash(top, path, contents[path], "-w")
    return blobs


async def _without_filters(top: Checkout, paths: Iterable[str]) -> list[str]:
    paths = list(paths)
    names = b"".join(os.fsencode(path) + b"\0" for path in paths)
    output = await _output(top, names, "check-attr", "-z", "--stdin", *_CONVERSIONS)
    fields = os.fsdecode(output).split("\0")[:-1]
    values = zip(fields[::3], fields[2::3], strict=True)
    filtered = {path for path, value in values if value != "unspecified"}
    return [path for path in paths if path not in filtered]


async def _read_blobs(top: Checkout, blobs: Mapping[str, str]) -> dict[str, bytes]:
    names = "".join(f"{blob}\n" for blob in blobs.values()).encode()
    stream = io.BytesIO(await _output(top, names, "cat-file", "--batch=%(objectsize)"))
    contents = {}
    for path in blobs:
        if not (size := stream.readline().strip()).isdigit():
            raise top.invocation("cat-file").failure(f"{path} cannot be read: {size.decode()}")
        contents[path] = stream.read(int(size) + 1)[:-1]
    return contents


async def _output(top: Checkout, requests: bytes, *arguments: str) -> bytes:
    """The answers of a git that reads requests from its input. For none, it is not started."""
    return bytes((await top.invocation(*arguments, stdin=requests).read())[1]) if requests else b""


async def _hash(top: Checkout, path: str, content: bytes, *options: str) -> str:
    hashing = top.invocation("hash-object", *options, "--stdin", f"--path={path}", stdin=content)
    return (await hashing.read())[1].decode().strip()
