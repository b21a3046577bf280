"""The seam between a store and the place where its records are kept."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator, Mapping

from .._files import file_error


class StateStorage(abc.ABC):
    """JSON texts by key: all that a `StateStore` needs from the place where it lives.

    The methods may block. They are called in worker threads, one call at a time, though not
    always in the same thread. They report failure by raising `OSError` or `FileSystemError`.
    A key is made of lower-case letters, digits, `-` and at most one `/`.
    """

    @abc.abstractmethod
    def read(self, key: str) -> str | None:
        """The text last written under `key`, or None if there is none."""

    @abc.abstractmethod
    def write(self, records: Mapping[str, str]) -> None:
        """Add or replace records, and return once they are durable.

        A failure or a crash may leave out the last few, but never part of one, and never one
        that comes before another that was kept.
        """

    def close(self) -> None:  # noqa: B027 (optional, so not abstract)
        """Release whatever is held. Called once, and last."""

    def locate(self, key: str) -> str:
        """Where a person would look for this record; the `path` of errors about it."""
        return f"{type(self).__name__}:{key}"


@contextlib.contextmanager
def blaming(path: object) -> Iterator[None]:
    """Raise an `OSError` from the block as a `FileSystemError` about `path`."""
    try:
        yield
    except OSError as error:
        raise file_error(str(path), error) from error
