"""Pictures for a model: those sent with a prompt, and those that a Python tool returns."""

from __future__ import annotations

import base64
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping

import attrs

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


@attrs.frozen
class Image:
    """A PNG, JPEG, GIF or WebP picture, which are the formats that every model API takes.

    A Python tool may return one, alone or in a list beside text, and `images=` takes them. The
    bytes of such a file do as well in both places.

    Example:
        def screenshot() -> list[str | Image]:
            return ["The login page:", Image.of(Path("login.png").read_bytes())]
    """

    media_type: str
    """The format, such as `"image/png"`."""
    data: bytes = attrs.field(repr=False)
    """The content of the file."""

    @classmethod
    def of(cls, data: bytes) -> Image:
        """Make an image from the content of a file, which also tells the format.

        Raises:
            ValueError: If the content is in none of the four formats.
        """
        for media_type, signature in _SIGNATURES.items():
            if re.match(signature, data):
                return cls(media_type, data)
        raise ValueError("not a PNG, JPEG, GIF or WebP image")

    def check(self) -> None:
        """Make sure that the file is whole. The runtime does so before an agent gets an image.

        The CLIs leave out an image that they cannot read, and go on without it. This follows the
        file's structure to its end, and verifies a PNG's checksums, but it decodes no pixels.

        Raises:
            ValueError: If the file is cut short or damaged, or is not in the format `media_type`.
        """
        if (actual := Image.of(self.data).media_type) != self.media_type:
            raise ValueError(f"the image is {actual}, not {self.media_type}")
        try:
            whole = _IS_WHOLE[actual](self.data)
        except (IndexError, struct.error, zlib.error):  # it ends in the middle of something
            whole = False
        if not whole:
            raise ValueError(f"the {actual} image is cut short or damaged")

    @property
    def base64(self) -> str:
        """The data, as text."""
        return base64.b64encode(self.data).decode()

    @property
    def data_url(self) -> str:
        """The data, as a `data:` URL."""
        return f"data:{self.media_type};base64,{self.base64}"


def _png_is_whole(data: bytes) -> bool:
    if data[12:16] != b"IHDR" or 0 in struct.unpack_from(">II", data, 16):  # width and height
        return False
    pixels = zlib.decompressobj()
    for kind, content, is_intact in _png_chunks(data):
        if not is_intact and kind[:1].isupper():  # decoders pass over a damaged optional chunk
            return False
        if kind == b"IDAT":
            for start in range(0, len(content), 4096):  # in steps, as it may grow a thousandfold
                pixels.decompress(content[start : start + 4096])
    return pixels.eof


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, bytes, bool]]:
    at, kind = 8, b""
    while kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, at)
        content = data[at + 8 : at + 8 + length]
        [checksum] = struct.unpack_from(">I", data, at + 8 + length)
        yield kind, content, checksum == zlib.crc32(content, zlib.crc32(kind))
        at += length + 12


_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])")  # but for those that have no length
_JPEG_SCAN, _JPEG_END = 0xDA, 0xD9


def _jpeg_is_whole(data: bytes) -> bool:
    # Segments are stepped over by their length, because one may hold a whole thumbnail.
    at, seen = 2, set[int]()
    while found := _JPEG_MARKER.search(data, at):
        if found[1][0] == _JPEG_END:
            return _JPEG_SCAN in seen and not seen.isdisjoint(_JPEG_FRAMES)
        seen.add(found[1][0])
        at = found.end() + struct.unpack_from(">H", data, found.end())[0]
    return False


def _gif_is_whole(data: bytes) -> bool:
    def palette_size(flags: int) -> int:
        return 3 << (flags & 7) + 1 if flags & 0x80 else 0

    at, has_frame = 13 + palette_size(data[10]), False
    while (introducer := data[at]) in b",!":  # a frame, or an extension
        is_frame = introducer == ord(",")
        has_frame |= is_frame
        at += 11 + palette_size(data[at + 9]) if is_frame else 2
        while data[at]:
            at += data[at] + 1
        at += 1
    return has_frame and introducer == ord(";")


def _webp_is_whole(data: bytes) -> bool:
    end = 8 + struct.unpack_from("<I", data, 4)[0]
    at, kinds = 12, set[bytes]()
    while at < end:
        kind, length = struct.unpack_from("<4sI", data, at)
        kinds.add(kind)
        at += 8 + length + length % 2
    return at - 1 <= end <= len(data) and not kinds.isdisjoint([b"VP8 ", b"VP8L", b"ANMF"])


_IS_WHOLE: Mapping[str, Callable[[bytes], bool]] = {
    "image/png": _png_is_whole,
    "image/jpeg": _jpeg_is_whole,
    "image/gif": _gif_is_whole,
    "image/webp": _webp_is_whole,
}
