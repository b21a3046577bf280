"""`images=`: pictures sent with a prompt."""

from __future__ import annotations

import base64
import re

import attrs

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


@attrs.frozen
class Image:
    """A picture in a format that every model API takes."""

    media_type: str
    data: bytes = attrs.field(repr=False)

    @classmethod
    def of(cls, data: bytes) -> Image:
        """Name the format from the content. Raises ValueError for any other content."""
        for media_type, signature in _SIGNATURES.items():
            if re.match(signature, data):
                return cls(media_type, data)
        raise ValueError("not a PNG, JPEG, GIF or WebP image")

    @property
    def base64(self) -> str:
        """The data, as text."""
        return base64.b64encode(self.data).decode()

    @property
    def data_url(self) -> str:
        """The data, as a `data:` URL."""
        return f"data:{self.media_type};base64,{self.base64}"
