"""Typed state that survives a crash.

`store` is the async face, `ledger` lays checkpoints, branches and notes out as records, and a
`StateStorage` (`snapshot`, `sqlite`, or a user's own) only keeps those records.
"""

from .openers import open_snapshot_store, open_sqlite_store
from .storage import StateStorage
from .store import StateStore

__all__ = ["StateStorage", "StateStore", "open_snapshot_store", "open_sqlite_store"]
