"""`StateStore`: typed values on one side, the ledger's JSON texts on the other."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar, final, overload

import trio

from .._tasks import in_thread
from .._values.errors import AnyError, Err, FileSystemError, Ok, Result, or_throw
from .._values.shapes import shape_of
from .fidelity import UNDECLARED, faithful_json
from .ledger import Ledger, Saved, digest_of
from .storage import StateStorage, blaming

S = TypeVar("S")
T = TypeVar("T")
D = TypeVar("D")


@final
class StateStore(trio.abc.AsyncResource, Generic[S]):
    """Durable checkpoints of a typed state, with branches and notes beside them.

    Get one from `open_sqlite_store`, `open_snapshot_store` or `StateStore.open`. Any number of
    tasks may share it, and their calls take turns. A call that raises `trio.Cancelled` has changed
    nothing: once its turn has begun, it finishes and returns.
    """

    def __init__(self, ledger: Ledger, state_type: type[S]) -> None:
        self._ledger = ledger
        self._state_type = state_type
        # Both the lock and the thread budget, so a save never queues behind unrelated threads.
        self._turn = trio.CapacityLimiter(1)
        self._closed = False
        self._released = False

    def __repr__(self) -> str:
        return f"<{'closed ' if self._closed else ''}StateStore at {self._ledger.path!r}>"

    @staticmethod
    async def open(
        connect: Callable[[], StateStorage], state_type: type[T]
    ) -> Result[StateStore[T], AnyError]:
        """Open a store on your own storage. `connect` is called once, in a worker thread."""
        _check_type(state_type)
        opened = await in_thread(_attempt, lambda: _open_ledger(connect))
        return opened.map(lambda ledger: StateStore(ledger, state_type))

    async def aclose(self) -> None:
        """Let the call in progress finish, then release the storage, even if cancelled."""
        self._closed = True
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(self._release, limiter=self._turn)
        await trio.lowlevel.checkpoint_if_cancelled()

    async def checkpoint(
        self, state: S, *, notes: Mapping[str, object] | None = None
    ) -> Result[str, AnyError]:
        """Make `state` the latest, and give its hash. `notes` are saved with it, all or nothing."""
        return await self._checkpoint(state, lambda _: notes or {})

    @overload
    async def load(self, hash: None = None) -> Result[S | None, AnyError]: ...
    @overload
    async def load(self, hash: str) -> Result[S, AnyError]: ...
    async def load(self, hash: str | None = None) -> Result[S | None, AnyError]:
        """The state of a checkpoint or a branch; by default the latest, or None in a new store."""

        def read() -> S | None:
            saved = self._ledger.latest() if hash is None else self._ledger.state(hash)
            return None if saved is None else self._decode_state(saved)

        return await self._run(read)

    async def history(self) -> Result[list[str], AnyError]:
        """The hash of every checkpoint, oldest first."""
        return await self._run(self._ledger.history)

    async def branch(self, hash: str) -> Result[str, AnyError]:
        """Copy the state of a checkpoint or a branch into a new branch, and give its name."""

        def copy() -> str:
            origin = self._ledger.state(hash)
            self._decode_state(origin)  # a branch that cannot be loaded is better refused now
            return self._ledger.branch(origin.text)

        return await self._run(copy)

    async def save_branch(self, branch: str, state: S) -> Result[str, AnyError]:
        """Replace a branch's state, and give its name back. The history does not change."""
        return await self._save(
            lambda: self._encode_state(state), lambda text: self._ledger.save_branch(branch, text)
        )

    async def merge(
        self, branches: Iterable[str], reducer: Callable[[list[S]], S]
    ) -> Result[S, AnyError]:
        """What `reducer` makes of the branches' states. Pass it to `checkpoint` to keep it."""
        if isinstance(branches, str):
            raise TypeError("merge() takes a list of branches, not a single one")
        names = list(branches)
        states = await self._run(
            lambda: [self._decode_state(self._ledger.state(name)) for name in names]
        )
        return states.map(reducer)

    async def save_note(
        self, key: str, value: object, note_type: Any = UNDECLARED
    ) -> Result[None, AnyError]:
        """Keep a value under a name. With `note_type`, refuse one that would not load as that."""
        return await self._save(
            lambda: self._encode_note(key, value, note_type),
            lambda text: self._ledger.save_note(key, text),
        )

    @overload
    async def load_note(self, key: str, note_type: type[T]) -> Result[T | None, AnyError]: ...
    @overload
    async def load_note(
        self, key: str, note_type: type[T], *, default: D
    ) -> Result[T | D, AnyError]: ...
    @overload
    async def load_note(
        self, key: str, note_type: Any, *, default: object = None
    ) -> Result[Any, AnyError]: ...
    async def load_note(
        self, key: str, note_type: Any, *, default: object = None
    ) -> Result[Any, AnyError]:
        """The value last saved under `key`, or `default` if there never was one."""
        _check_key(key)

        def read() -> object:
            saved = self._ledger.note(key)
            return default if saved is None else _decode(saved, note_type, f"the note {key!r}")

        return await self._run(read)

    async def _checkpoint(
        self, state: S, notes_for: Callable[[str], Mapping[str, object]]
    ) -> Result[str, AnyError]:
        """`checkpoint`, with notes that can name the hash which the state is about to get."""

        def encode() -> tuple[str, dict[str, str]]:
            text = self._encode_state(state)
            notes = notes_for(digest_of(text))
            return text, {key: self._encode_note(key, value) for key, value in notes.items()}

        return await self._save(encode, lambda texts: self._ledger.checkpoint(*texts))

    async def _save(self, encode: Callable[[], D], write: Callable[[D], T]) -> Result[T, AnyError]:
        # Encoding comes before the first await, after which other tasks could change the value.
        encoded = _attempt(encode)
        return await self._run(lambda: write(or_throw(encoded)))

    async def _run(self, work: Callable[[], T]) -> Result[T, AnyError]:
        def take_turn() -> Result[T, AnyError]:
            if self._closed:
                raise trio.ClosedResourceError("this store is closed")
            return _attempt(work)

        return await trio.to_thread.run_sync(take_turn, limiter=self._turn)

    def _release(self) -> None:
        if not self._released:
            self._released = True
            self._ledger.close()

    def _encode_state(self, state: S) -> str:
        return self._encode(state, self._state_type, "the state")

    def _encode_note(self, key: str, value: object, note_type: Any = UNDECLARED) -> str:
        _check_key(key)
        return self._encode(value, note_type, f"the note {key!r}")

    def _encode(self, value: object, annotation: Any, subject: str) -> str:
        text = faithful_json(value, annotation)
        if isinstance(text, Err):
            raise FileSystemError(
                self._ledger.path,
                f"{subject} would not load back ({text.err_value}), so nothing was saved;"
                " correct the value or its type",
            )
        return text.ok_value

    def _decode_state(self, saved: Saved) -> S:
        state: S = _decode(saved, self._state_type, "the saved state")
        return state


def check_store(store: object) -> None:
    """Raise unless this is an open store or None."""
    if store is not None and not isinstance(store, StateStore):
        raise TypeError(
            f"store must be a StateStore, not {type(store).__name__};"
            " use or_throw(await open_sqlite_store(...))"
        )


def _open_ledger(connect: Callable[[], StateStorage]) -> Ledger:
    with blaming(getattr(connect, "__name__", "the storage")):
        storage = connect()
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(storage.close)
        ledger = Ledger(storage)
        ledger.prepare()
        on_failure.pop_all()
    return ledger


def _attempt(work: Callable[[], T]) -> Result[T, AnyError]:
    try:
        return Ok(work())
    except FileSystemError as error:
        return Err(error)


def _decode(saved: Saved, annotation: Any, subject: str) -> Any:
    decoded = shape_of(annotation).decode(saved.text)
    if isinstance(decoded, Ok):
        return decoded.ok_value
    issues = "; ".join(decoded.err_value)
    if isinstance(shape_of(Any).decode(saved.text), Err):
        problem = f"is damaged ({issues}); repair it, or save a good one in its place"
    else:
        name = annotation.__name__ if isinstance(annotation, type) else annotation
        problem = (
            f"does not fit {name} ({issues}); correct the value, give a new field a default, or"
            " load it with the type that saved it and convert it"
        )
    raise FileSystemError(saved.path, f"{subject} {problem}")


def _check_type(state_type: Any) -> None:
    # msgspec would take an instance for a custom type, and fail only at the first save.
    is_annotation = type(state_type).__module__ in ("typing", "types", "typing_extensions")
    if not (is_annotation or isinstance(state_type, type)):
        raise TypeError(f"a store takes the type of its state, not {state_type!r}")
    shape_of(state_type)


def _check_key(key: object) -> None:
    if not isinstance(key, str):
        raise TypeError(f"a note's key is a str, not {key!r}")
