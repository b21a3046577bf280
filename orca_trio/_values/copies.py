"""Lets the runs that work out the same large value keep one copy of it between them."""

from __future__ import annotations

import functools
from typing import TypeVar, cast

_Texts = TypeVar("_Texts", tuple[str, ...], tuple[tuple[str, str], ...])


def one_copy(texts: _Texts) -> _Texts:
    """These texts, or an equal tuple that was given recently."""
    return cast("_Texts", _first_given(texts))


@functools.lru_cache(maxsize=8)
def _first_given(value: object) -> object:
    return value
