"""Puts a meter in force, and keeps its total in a store, so that a crash renews no budget."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from typing import Any

import trio

from .._conversation.records import observing
from .._logs import logger
from .._stores.store import StateStore
from .._tasks import open_plain_nursery
from .._values.errors import AnyError, Err, Ok, Result
from .meter import Budget, Meter, Spent, current_meters

_in_use: set[tuple[StateStore[Any], str]] = set()


class SavedMeter(Meter):
    """A meter that starts from a note, and writes back to it."""

    def __init__(
        self, owner: str, budget: Budget, earlier: Spent, store: StateStore[Any], key: str
    ) -> None:
        super().__init__(owner, budget, earlier)
        self._store = store
        self._key = key
        self._saved = earlier
        self._saving = trio.Lock()
        self._changed = trio.Event()
        self.on_change = lambda: self._changed.set()

    async def save(self) -> Result[None, AnyError]:
        """Write the total if it has changed, even in a cancelled scope."""
        with trio.CancelScope(shield=True):
            async with self._saving:
                if (spent := self.spent) != self._saved:
                    if isinstance(saved := await self._store.save_note(self._key, spent), Err):
                        return saved
                    self._saved = spent
        return Ok(None)

    async def save_or_log(self) -> None:
        """For when nobody can be told. The next save tries again."""
        if isinstance(saved := await self.save(), Err):
            logger.error("could not save the usage of %s: %s", self._owner, saved.err_value)

    async def keep_saving(self) -> None:
        """Follow the total as it changes. What arrives during one write shares the next."""
        while True:
            await self._changed.wait()
            self._changed = trio.Event()
            await self.save_or_log()


async def open_meter(
    owner: str, budget: Budget, store: StateStore[Any] | None, key: str
) -> Result[Meter, AnyError]:
    """A meter that carries on from what `store` holds under `key`."""
    if store is None:
        await trio.lowlevel.checkpoint()
        return Ok(Meter(owner, budget))
    earlier = await store.load_note(key, Spent, default=Spent())
    return earlier.map(lambda spent: SavedMeter(owner, budget, spent, store, key))


@asynccontextmanager
async def metering(meter: Meter) -> AsyncIterator[None]:
    """Meter the runs in the block. A save that fails here is logged; `save_meter` tells of one."""
    with observing(meter):
        if not (meter.is_bounded or isinstance(meter, SavedMeter)):
            yield
            return
        async with open_plain_nursery() as nursery:
            if meter.is_bounded:
                nursery.start_soon(meter.stop_stragglers, name="orca_trio budget")
            async with _saving(meter, nursery) if isinstance(meter, SavedMeter) else nullcontext():
                yield
            nursery.cancel_scope.cancel()


@asynccontextmanager
async def _saving(meter: SavedMeter, nursery: trio.Nursery) -> AsyncIterator[None]:
    with _alone(meter):
        nursery.start_soon(meter.keep_saving, name="orca_trio usage saver")
        try:
            yield
        except BaseException:
            # No deadline: a write in a worker thread cannot be given up halfway.
            with trio.CancelScope(shield=True):
                await meter.save_or_log()
            raise


async def save_meter(meter: Meter) -> Result[None, AnyError]:
    """Make sure that its store, if it has one, is up to date."""
    return await meter.save() if isinstance(meter, SavedMeter) else Ok(None)


async def save_meters() -> Result[None, AnyError]:
    """Call this before saving finished work, so that a rerun never skips it as if it were free."""
    for meter in current_meters():
        if isinstance(saved := await save_meter(meter), Err):
            return saved
    return Ok(None)


@contextmanager
def _alone(meter: SavedMeter) -> Iterator[None]:
    claim = (meter._store, meter._key)
    if claim in _in_use:
        raise RuntimeError(f"{meter._owner} is already running with this store")
    _in_use.add(claim)
    try:
        yield
    finally:
        _in_use.remove(claim)
