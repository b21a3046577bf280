"""Which file one of Pi's tools means by its `path`.

Pi expands `~` and `file://`, drops `..` without looking at links, and tries other spellings of a
name that is missing. The gate works the same path out, judges it, and then gives it to the tool in
place of what the model wrote. So the tool uses what was judged, even if Pi's rules change.
"""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

_UNUSUAL_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]")
_SPACE_IN_A_TIME = re.compile(r" (?=[AP]M\.)", re.IGNORECASE)
_FILE_URL = re.compile(r"file://(?:localhost)?(/[^?#]*)")


def literal_path(written: str, home: Path) -> str:
    """The path in the form that the system takes. It is relative if it was written so."""
    if written == "~" or written.startswith("~/"):
        written = f"{home}{written[1:]}"
    elif url := _FILE_URL.match(written):
        written = unquote(url[1])
    return os.path.normpath(written)


def absolute_path(literal: str, real_cwd: str) -> str:
    """Where a path leads by its letters, from a directory whose own links are resolved."""
    return os.path.normpath(os.path.join(real_cwd, literal))


def existing_spelling(path: str) -> str:
    """The first of an absolute path's spellings that names something, else the path. It blocks."""
    return next(filter(os.path.lexists, _spellings(path)), path)


def _spellings(path: str) -> Iterator[str]:
    # These are for macOS, whose file names hold characters that a model types otherwise.
    for spaced in (path, _UNUSUAL_SPACE.sub(" ", path)):
        decomposed = unicodedata.normalize("NFD", spaced)
        yield from (spaced, _SPACE_IN_A_TIME.sub("\u202f", spaced), decomposed)
        yield from (each.replace("'", "\u2019") for each in (spaced, decomposed))
