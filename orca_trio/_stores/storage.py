"""The seam between a store and the place where its records are kept."""

from __future__ import annotations

import abc
from collections.abc import Mapping


class StateStorage(abc.ABC):
    """The place where a `StateStore` keeps its records, which are JSON texts by key.

    To keep a store in a place of your own, subclass this with `read` and `write`, and open it with
    `StateStore.open`. `orca_trio.testing.check_state_store` tests the result.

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
        """Release a connection or a lock. It is called once, and last. By default, nothing."""

    def locate(self, key: str) -> str:
        """Say where a person would look for this record. Errors about it have that as `path`."""
        return f"{type(self).__name__}:{key}"

    def _keys_in(self, folder: str) -> list[str] | None:
        """The keys in a folder, or None unless `write` is the only way for it to get more."""
        return None
