"""Sources, handlers and deliveries for the tests of served jobs."""

import hashlib
import hmac
from contextlib import asynccontextmanager
from functools import partial

import hypercorn.trio
import trio

from orca_trio._flows.history.folders import all_job_folders
from orca_trio._flows.history.tree import summary_of
from orca_trio.serving import Trigger, serve

SECRET = "placeholder-hook-secret"


async def given(*keys):
    for key in keys:
        yield key if isinstance(key, Trigger) else Trigger(key)


class Handler:
    """Notes each trigger, and holds those whose keys are in `held` until they are released."""

    def __init__(self, *held):
        self.triggers = []
        self.held = {key: trio.Event() for key in held}
        self._called = trio.Event()

    @property
    def keys(self):
        return [trigger.key for trigger in self.triggers]

    async def __call__(self, trigger):
        self.triggers.append(trigger)
        self._called.set()
        self._called = trio.Event()
        if trigger.key in self.held:
            await self.held[trigger.key].wait()

    async def called(self, times):
        while len(self.triggers) < times:
            await self._called.wait()


@asynccontextmanager
async def serving(handler, *sources, name="svc", **options):
    """`serve`, which is cancelled at the end of the block."""
    async with trio.open_nursery() as nursery:
        await nursery.start(partial(serve, handler, *sources, name=name, **options))
        yield
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def listening(app):
    """Hypercorn on a port of its own. It gives the address, and must be able to shut down."""
    config = hypercorn.Config.from_mapping(bind="127.0.0.1:0", errorlog=None, graceful_timeout=60)
    stop = trio.Event()
    async with trio.open_nursery() as nursery:
        server = partial(hypercorn.trio.serve, app, config, shutdown_trigger=stop.wait)
        [url] = await nursery.start(server)
        yield url
        stop.set()
        nursery.cancel_scope.relative_deadline = 20
    assert not nursery.cancel_scope.cancelled_caught, "a request never ended"


def summaries():
    return {folder.name: summary_of(folder) for folder in all_job_folders()}


def statuses():
    return {name: summary.status for name, summary in summaries().items()}


def signed(body, key, event="issues", secret=SECRET):
    """The headers of a delivery."""
    signature = hmac.new(secret.encode(), body, hashlib.sha256).hexdigest()
    headers = {"x-github-delivery": key, "x-github-event": event}
    return {"x-hub-signature-256": f"sha256={signature}"} | headers
