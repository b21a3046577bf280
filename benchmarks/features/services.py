"""`serve`, `webhook` and `cron`."""

import contextlib
import functools
import hmac
import itertools
import json

import trio

from benchmarks.features.cases import case
from orca_trio.serving import Trigger, cron, serve, webhook

SECRET = b"placeholder"


@contextlib.asynccontextmanager
async def serving(source, jobs, **options):
    """A service, whose block ends once so many jobs have begun."""
    begun = trio.Semaphore(0)

    async def handle(trigger):
        begun.release()

    async with trio.open_nursery() as nursery:
        await nursery.start(functools.partial(serve, handle, source, name="bench", **options))
        yield
        for _ in range(jobs):
            await begun.acquire()
        nursery.cancel_scope.cancel()


async def triggers(count):
    for number in range(count):
        yield Trigger(str(number), {"number": number})


@case("serve, {} empty jobs, 4 at a time", 20, 300, repeats=1)
async def jobs(count, watch):
    async with watch, serving(triggers(count), count, limit=4):
        pass


async def deliver(hook, key, body):
    signature = b"sha256=" + hmac.digest(SECRET, body, "sha256").hex().encode()
    headers = [(b"x-hub-signature-256", signature), (b"x-github-delivery", str(key).encode())]
    answers = []

    async def receive():
        return {"type": "http.request", "body": body}

    async def send(message):
        answers.append(message)

    await hook({"type": "http", "method": "POST", "headers": headers}, receive, send)
    assert answers[0]["status"] == 202, answers


def push_of(kilobytes):
    commit = {"id": "0" * 40, "author": {"name": "Somebody", "id": 7}, "added": ["a.py"]}
    return json.dumps({"commits": [commit] * (kilobytes * 9)}).encode()


@case("webhook, {} deliveries of 20 kB, and their jobs", 10, 100, repeats=1)
async def deliveries(count, watch):
    hook, body = webhook(secret=SECRET), push_of(20)
    async with watch, serving(hook, count, limit=4):
        for number in range(count):
            await deliver(hook, number, body)


@case("webhook, a delivery of {} MB, and its job", 1, 10, repeats=1)
async def large_delivery(megabytes, watch):
    hook, body = webhook(secret=SECRET), push_of(megabytes * 1000)
    async with watch, serving(hook, 1):
        await deliver(hook, 1, body)


@case("cron, the tick after {} days asleep", 1, 3650)
async def late_tick(days, watch):
    times = itertools.chain([1.8e9], itertools.repeat(1.8e9 + days * 86400))
    async with watch:
        await anext(aiter(cron("*/5 * * * *", tz="Europe/Berlin", now=lambda: next(times))))
