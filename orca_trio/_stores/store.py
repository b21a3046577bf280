"""`StateStore`: typed values on one side, the ledger's JSON texts on the other."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar, cast, final, overload

import msgspec
import trio

from .._files import as_file_errors
from .._logs import logger
from .._tasks import errand, in_thread, require_trio, without_clock_jumps
from .._values.errors import AnyError, Err, FileSystemError, Ok, Result, or_throw
from .._values.shapes import shape_of
from .fidelity import UNDECLARED, faithful_json
from .ledger import Ledger, Saved, digest_of, note_key
from .storage import StateStorage
from .strays import stray_keys

S = TypeVar("S")
T = TypeVar("T")
D = TypeVar("D")


@final
class StateStore(trio.abc.AsyncResource, Generic[S]):
    """Durable checkpoints of a typed state, with branches and notes beside them.

    Get one from `open_sqlite_store`, `open_snapshot_store` or `StateStore.open`, and close it with
    `async with` or `aclose`. Use it directly, or pass it as `store=` to a flow or a loop.

    A failure is an `Err` of `FileSystemError`, and a call on a closed store raises
    `trio.ClosedResourceError`. Any number of tasks may share it, and their calls take turns. A call
    that raises `trio.Cancelled` has changed nothing: once its turn has begun, it finishes and
    returns.
    """

    def __init__(self, ledger: Ledger, state_type: type[S]) -> None:
        self._ledger = ledger
        self._state_type = state_type
        # It makes calls take turns, and keeps them from queueing behind unrelated threads.
        self._turn = cast("trio.CapacityLimiter", _OneAtATime())
        self._closed = False
        self._released = False
        self._possible_notes: set[str] = set()
        """The records of the notes that were listed, or whose saving has been asked for."""
        self._knows_all_notes: bool | None = None
        """None until the storage has been asked to list them."""

    def __repr__(self) -> str:
        return f"<{'closed ' if self._closed else ''}StateStore at {self._ledger.path!r}>"

    @staticmethod
    async def open(
        connect: Callable[[], StateStorage], state_type: type[T]
    ) -> Result[StateStore[T], AnyError]:
        """Open a store on a `StateStorage` of your own.

        Args:
            connect: Makes the storage. It is called once, in a worker thread.
            state_type: The type of the state, as for `open_sqlite_store`.

        Returns:
            The store, or an `Err` if the storage fails or holds what this version cannot read.

        Raises:
            TypeError: If `state_type` is not a type.

        Example:
            store = or_throw(await StateStore.open(lambda: TableStorage("jobs"), list[str]))
        """
        _check_type(state_type)
        opened = await in_thread(_result_of, lambda: _open_ledger(connect))
        return opened.map(lambda ledger: StateStore(ledger, state_type))

    async def aclose(self) -> None:
        """Let the call in progress finish, then release the storage, even if cancelled."""
        self._closed = True
        with without_clock_jumps(), trio.CancelScope(shield=True):
            async with errand("thread"):
                await trio.to_thread.run_sync(self._release, limiter=self._turn)
        await trio.lowlevel.checkpoint_if_cancelled()

    async def checkpoint(
        self, state: S, *, notes: Mapping[str, object] | None = None
    ) -> Result[str, AnyError]:
        """Save a state as the latest, and add it to the history.

        Args:
            state: One that would not load back as it is, such as a NaN, is refused with an `Err`.
            notes: Notes by key, which are saved together with the state or not at all.

        Returns:
            The state's hash, once it is durable. The same JSON has the same hash.
        """
        return await self._checkpoint(state, lambda _: notes or {})

    @overload
    async def load(self, hash: None = None) -> Result[S | None, AnyError]: ...
    @overload
    async def load(self, hash: str) -> Result[S, AnyError]: ...
    async def load(self, hash: str | None = None) -> Result[S | None, AnyError]:
        """Read a saved state.

        Args:
            hash: The hash of a checkpoint, or the name of a branch. By default, the latest
                checkpoint.

        Returns:
            The state, or None for the latest of a store that has no checkpoint. It is an `Err` if
            `hash` is unknown, or if what was saved does not fit the state's type or its own checks.
        """

        def read() -> S | None:
            saved = self._ledger.latest() if hash is None else self._ledger.state(hash)
            return None if saved is None else self._decode_state(saved)

        return await self._run(read)

    async def history(self) -> Result[list[str], AnyError]:
        """List the hash of every checkpoint, oldest first. Branches and notes are not in it."""
        return await self._run(self._ledger.history)

    async def branch(self, hash: str) -> Result[str, AnyError]:
        """Give a parallel task a copy of a state, to change with `save_branch`.

        Args:
            hash: The checkpoint or the branch to copy.

        Returns:
            The name of the new branch, which `load`, `save_branch` and `merge` take.
        """

        def copy() -> str:
            origin = self._ledger.state(hash)
            self._decode_state(origin)  # a branch that cannot be loaded is better refused now
            return self._ledger.branch(origin.text)

        async with errand("save", place=self._ledger.path):
            return await self._run(copy)

    async def save_branch(self, branch: str, state: S) -> Result[str, AnyError]:
        """Replace the state of a branch. The history and the latest state do not change.

        Args:
            branch: A name that `branch` gave.
            state: The new state, which is checked as in `checkpoint`.

        Returns:
            The same name.
        """
        return await self._save(
            lambda: self._encode_state(state), lambda text: self._ledger.save_branch(branch, text)
        )

    async def merge(
        self, branches: Iterable[str], reducer: Callable[[list[S]], S]
    ) -> Result[S, AnyError]:
        """Combine the states of several branches. Nothing is saved.

        Args:
            branches: Names of branches, or hashes of checkpoints.
            reducer: Makes one state from theirs, which it gets in the same order.

        Returns:
            What `reducer` gives. Pass that to `checkpoint` to keep it.

        Raises:
            TypeError: If `branches` is one name and not a list.
        """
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
        """Keep a value under a name, until it is overwritten.

        Args:
            key: Any string.
            value: Anything that JSON can hold. It need not have the state's type.
            note_type: If given, a value that would not load back as this type is refused.

        Returns:
            `Ok(None)` once the note is durable.
        """
        return await self._save(
            lambda: self._encode_note(key, value, note_type),
            lambda text: self._ledger.save_notes({key: text}),
            key,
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
        """Read the value that was last saved under a name.

        Args:
            key: As given to `save_note`, or in the `notes` of `checkpoint`.
            note_type: The type to load it as.
            default: What to give if there is no such note.

        Returns:
            The value or `default`. It is an `Err` if the note does not fit `note_type`.
        """
        _check_key(key)

        def read() -> object:
            saved = self._ledger.note(key)
            return default if saved is None else _decode(saved, note_type, f"the note {key!r}")

        return await self._run(read)

    async def _load_notes(self, types: Mapping[str, Any]) -> Result[list[Any], AnyError]:
        """Several notes in one turn, each as its type, or None.

        New work finds none of its notes. That takes no thread, and so is no checkpoint, once the
        storage has listed what it holds.
        """
        if self._knows_all_notes is None:
            if isinstance(listed := await self._run(self._ledger.list_notes), Err):
                return listed
            self._possible_notes.update(listed.ok_value or ())
            self._knows_all_notes = listed.ok_value is not None
        can_tell = self._knows_all_notes and not self._closed
        if can_tell and self._possible_notes.isdisjoint(map(note_key, types)):
            return Ok([None] * len(types))

        def read(key: str) -> object:
            saved = self._ledger.note(key)
            return None if saved is None else _decode(saved, types[key], f"the note {key!r}")

        return await self._run(lambda: list(map(read, types)))

    async def _save_notes(self, notes: Mapping[str, object]) -> Result[None, AnyError]:
        """Several notes in one write."""
        return await self._save(
            lambda: {key: self._encode_note(key, value) for key, value in notes.items()},
            self._ledger.save_notes,
            *notes,
        )

    def _to_json(self, key: str, value: object, kind: Any) -> Result[msgspec.Raw, AnyError]:
        """A user's value, to go inside the note `key`, if it would load back as this type."""
        return _result_of(lambda: msgspec.Raw(self._encode(value, kind, f"the note {key!r}")))

    def _from_json(self, key: str, text: msgspec.Raw, kind: Any) -> Result[Any, AnyError]:
        """Undo `_to_json`."""
        saved = Saved(bytes(text).decode(), self._ledger.locate_note(key))
        return _result_of(lambda: _decode(saved, kind, f"the note {key!r}"))

    def _path_to(self, place: Path) -> str:
        """A name for a real path that stays the same if it is moved together with the store."""
        return _way_between(self._ledger.path, place)

    async def _checkpoint(
        self, state: S, notes_for: Callable[[str], Mapping[str, object]]
    ) -> Result[str, AnyError]:
        """`checkpoint`, with notes that can name the hash which the state is about to get."""

        def encode() -> tuple[str, dict[str, str]]:
            text = self._encode_state(state)
            notes = notes_for(digest_of(text))
            return text, {key: self._encode_note(key, value) for key, value in notes.items()}

        return await self._save(encode, lambda texts: self._ledger.checkpoint(*texts))

    async def _save(
        self, encode: Callable[[], D], write: Callable[[D], T], *keys: str
    ) -> Result[T, AnyError]:
        # Encoding comes before the first await, after which other tasks could change the value.
        encoded = _result_of(encode)
        async with errand("save", keys, self._ledger.path):
            return await self._run(lambda: write(or_throw(encoded)))

    async def _run(self, work: Callable[[], T]) -> Result[T, AnyError]:
        def take_turn() -> Result[T, AnyError]:
            if self._closed:
                raise trio.ClosedResourceError("this store is closed")
            return _result_of(work)

        require_trio()
        with without_clock_jumps():
            return await trio.to_thread.run_sync(take_turn, limiter=self._turn)

    def _release(self) -> None:
        if not self._released:
            self._released = True
            self._ledger.close()

    def _encode_state(self, state: S) -> str:
        return self._encode(state, self._state_type, "the state")

    def _encode_note(self, key: str, value: object, note_type: Any = UNDECLARED) -> str:
        _check_key(key)
        self._possible_notes.add(note_key(key))  # every way of saving a note passes here first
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


class _OneAtATime:
    """A limiter for `trio.to_thread` that skips a trip through the scheduler when it is free.

    The call is a checkpoint without that: it looks for a cancellation, and waits for its thread.
    """

    def __init__(self) -> None:
        self._limiter = trio.CapacityLimiter(1)
        self.release_on_behalf_of = self._limiter.release_on_behalf_of

    @trio.lowlevel.enable_ki_protection
    async def acquire_on_behalf_of(self, call: object) -> None:
        if self._limiter.available_tokens:
            self._limiter.acquire_on_behalf_of_nowait(call)
        else:
            await self._limiter.acquire_on_behalf_of(call)


def check_store(store: object) -> None:
    """Raise unless this is an open store or None."""
    if store is not None and not isinstance(store, StateStore):
        raise TypeError(
            f"store must be a StateStore, not {type(store).__name__};"
            " use or_throw(await open_sqlite_store(...))"
        )


@functools.lru_cache(maxsize=256)
def _way_between(store: str, place: Path) -> str:
    return os.path.relpath(place, store) if os.path.isabs(store) else str(place)


def _open_ledger(connect: Callable[[], StateStorage]) -> Ledger:
    with as_file_errors(str(getattr(connect, "__name__", "the storage"))):
        storage = connect()
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(storage.close)
        ledger = Ledger(storage)
        ledger.prepare()
        on_failure.pop_all()
    return ledger


def _result_of(work: Callable[[], T]) -> Result[T, AnyError]:
    try:
        return Ok(work())
    except FileSystemError as error:
        return Err(error)


def _decode(saved: Saved, annotation: Any, subject: str) -> Any:
    decoded = shape_of(annotation).decode(saved.text)
    if isinstance(decoded, Ok):
        if strays := stray_keys(saved.text, decoded.ok_value, shape_of(annotation)):
            problem = "has keys that its type does not know, so their values were not loaded"
            logger.warning("%s: %s %s: %s", saved.path, subject, problem, ", ".join(strays))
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
