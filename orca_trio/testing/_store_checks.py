"""The rules that every `StateStore` keeps, as checks that need no test framework."""

from __future__ import annotations

import contextlib
import functools
import math
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import trio

from .._stores import StateStore
from .._stores.ledger import PAGE_LENGTH
from .._values.errors import AnyError, Err, FileSystemError, Ok, Result, or_throw
from ._checks.scenario import Violation, broken

_StoreOpener: TypeAlias = Callable[[Path, Any], Awaitable[Result[StateStore[Any], AnyError]]]


async def check_state_store(open_store: _StoreOpener, *, exclusive: bool = True) -> None:
    """Check that a kind of store keeps the rules of a `StateStore`.

    Args:
        open_store: An async function of a path and a state's type, like `open_sqlite_store`. Each
            rule gets a path at which nothing exists yet, and the same path must lead to the same
            data again. A storage that is no file can use it as a name.
        exclusive: Whether a second writer must be refused.

    Raises:
        AssertionError: Naming the first rule that is broken, and how.

    Example:
        await check_state_store(open_sqlite_store)
    """
    for rule in (*_RULES, a_second_writer_is_refused) if exclusive else _RULES:
        with tempfile.TemporaryDirectory() as folder:
            try:
                await rule(_StoreLocation(open_store, Path(folder, "store")))
            except Exception as error:
                raise broken(rule, error) from error


@attrs.frozen
class _SampleState:
    count: int
    text: str = ""
    ratio: float | None = None


@attrs.frozen
class _LaterState:
    count: int
    owner: str


@attrs.frozen
class _StoreLocation:
    open_store: _StoreOpener
    path: Path

    @contextlib.asynccontextmanager
    async def opened(self, state_type: type = _SampleState) -> AsyncIterator[StateStore[Any]]:
        async with or_throw(await self.open_store(self.path, state_type)) as store:
            yield store


def _expect(result: object, value: object) -> None:
    if result != Ok(value):
        raise Violation(f"expected {Ok(value)!r:.300}, got {result!r:.300}")


def _expect_error(result: object, naming: str = "") -> None:
    error = result.err_value if isinstance(result, Err) else None
    if not isinstance(error, FileSystemError) or naming not in error.message:
        raise Violation(f"expected a FileSystemError naming {naming!r}, got {result!r:.300}")


async def a_new_store_is_empty(location: _StoreLocation) -> None:
    async with location.opened() as store:
        _expect(await store.load(), None)
        _expect(await store.history(), [])
        _expect(await store.load_note("absent", int, default="nothing"), "nothing")


async def the_latest_checkpoint_is_loaded(location: _StoreLocation) -> None:
    async with location.opened() as store:
        for state in (_SampleState(1), _SampleState(2), _SampleState(1)):
            or_throw(await store.checkpoint(state))
            _expect(await store.load(), state)


async def any_text_comes_back_exactly(location: _StoreLocation) -> None:
    state = _SampleState(2**62, "'\"\\\0\r\n\u2028\ufeffé🐋" * 20_000, 0.1)
    async with location.opened() as store:
        or_throw(await store.checkpoint(state))
        _expect(await store.load(), state)


async def history_survives_reopening(location: _StoreLocation) -> None:
    states = [_SampleState(count) for count in range(PAGE_LENGTH + 2)]
    async with location.opened() as store:
        hashes = [or_throw(await store.checkpoint(state)) for state in states]
    async with location.opened() as store:
        _expect(await store.history(), hashes)
        _expect(await store.load(), states[-1])
        _expect(await store.load(hashes[0]), states[0])


async def unknown_names_are_errors(location: _StoreLocation) -> None:
    async with location.opened() as store:
        for name in ("0" * 32, "branch-" + "0" * 16, "../head", ""):
            _expect_error(await store.load(name), name)
            _expect_error(await store.branch(name), name)
            _expect_error(await store.save_branch(name, _SampleState(1)), name)
            _expect_error(await store.merge([name], max), name)


async def branches_are_isolated_and_durable(location: _StoreLocation) -> None:
    async with location.opened() as store:
        root = or_throw(await store.checkpoint(_SampleState(1)))
        changed, unchanged = or_throw(await store.branch(root)), or_throw(await store.branch(root))
        or_throw(await store.save_branch(changed, _SampleState(2)))
    async with location.opened() as store:
        _expect(await store.merge([changed, unchanged], tuple), (_SampleState(2), _SampleState(1)))
        _expect(await store.load(), _SampleState(1))
        _expect(await store.history(), [root])


async def notes_are_durable_and_outside_history(location: _StoreLocation) -> None:
    async with location.opened() as store:
        first = or_throw(await store.checkpoint(_SampleState(1), notes={"kept": 1, "Kept": 2}))
        or_throw(await store.save_note("Kept", 3))
        or_throw(await store.save_note("../none", None))
        second = or_throw(await store.checkpoint(_SampleState(2)))
    async with location.opened() as store:
        _expect(await store.load_note("kept", int), 1)
        _expect(await store.load_note("Kept", int), 3)
        _expect(await store.load_note("../none", int | None, default="absent"), None)
        _expect(await store.history(), [first, second])


async def a_state_that_would_not_load_is_refused(location: _StoreLocation) -> None:
    async with location.opened() as store:
        _expect_error(
            await store.checkpoint(_SampleState(1, ratio=math.nan), notes={"n": 1}), "ratio"
        )
        _expect_error(await store.checkpoint("no state"))
        _expect(await store.history(), [])
        _expect(await store.load_note("n", int), None)


async def a_changed_type_names_the_field_and_harms_nothing(location: _StoreLocation) -> None:
    async with location.opened() as store:
        or_throw(await store.checkpoint(_SampleState(1)))
    async with location.opened(_LaterState) as store:
        _expect_error(await store.load(), "owner")
    async with location.opened() as store:
        _expect(await store.load(), _SampleState(1))


async def concurrent_checkpoints_are_all_kept(location: _StoreLocation) -> None:
    async with location.opened() as store:
        async with trio.open_nursery() as nursery:
            for count in range(10):
                nursery.start_soon(store.checkpoint, _SampleState(count))
        hashes = or_throw(await store.history())
        counts = await store.merge(hashes, lambda states: sorted(each.count for each in states))
        _expect(counts, list(range(10)))


async def a_cancelled_checkpoint_changes_nothing(location: _StoreLocation) -> None:
    async with location.opened() as store:
        with trio.CancelScope() as scope:
            scope.cancel()
            await store.checkpoint(_SampleState(1))
        _expect(await store.history(), [])


async def a_closed_store_refuses_use(location: _StoreLocation) -> None:
    async with location.opened() as store:
        await store.aclose()
    for call in (store.load, store.history, functools.partial(store.checkpoint, _SampleState(1))):
        with contextlib.suppress(trio.ClosedResourceError):
            raise Violation(f"expected trio.ClosedResourceError, got {await call()!r}")


async def a_second_writer_is_refused(location: _StoreLocation) -> None:
    async with location.opened() as store:
        second = await location.open_store(location.path, _SampleState)
        if isinstance(second, Ok):
            await second.ok_value.aclose()
        _expect_error(second)
        or_throw(await store.checkpoint(_SampleState(1)))
    async with location.opened() as store:
        _expect(await store.load(), _SampleState(1))


_RULES = (
    a_new_store_is_empty,
    the_latest_checkpoint_is_loaded,
    any_text_comes_back_exactly,
    history_survives_reopening,
    unknown_names_are_errors,
    branches_are_isolated_and_durable,
    notes_are_durable_and_outside_history,
    a_state_that_would_not_load_is_refused,
    a_changed_type_names_the_field_and_harms_nothing,
    concurrent_checkpoints_are_all_kept,
    a_cancelled_checkpoint_changes_nothing,
    a_closed_store_refuses_use,
)
