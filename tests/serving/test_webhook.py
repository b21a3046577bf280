"""`webhook`, called as an ASGI application, and over HTTP on Hypercorn."""

import asyncio
import json
import logging
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlencode

import httpx
import pytest
import trio
from starlette.applications import Starlette
from starlette.routing import Mount

from orca_trio import FileSystemError
from orca_trio.serving import Trigger, _queue, serve, webhook
from tests.serving.support import SECRET, Handler, listening, serving, signed, statuses

BODY = json.dumps({"action": "labeled", "text": "é + & ="}).encode()


def chunk(body, more=False):
    return {"type": "http.request", "body": body, "more_body": more}


async def call(hook, headers, *messages, method="POST"):
    """The status of the answer. After the last message, the client says nothing more."""
    sent, messages = [], iter(messages)

    async def receive():
        return next(messages, None) or await trio.sleep_forever()

    async def send(message):
        sent.append(message)

    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    await hook({"type": "http", "method": method, "headers": pairs}, receive, send)
    return sent[0]["status"]


async def deliver(hook, key, body=BODY, **options):
    return await call(hook, signed(body, key, **options), chunk(body))


@pytest.mark.parametrize("secret", ["", " \n", b"", None])
def test_there_is_no_webhook_without_a_secret(secret):
    with pytest.raises((TypeError, ValueError), match="secret"):
        webhook(secret=secret)


async def test_every_answer(autojump_clock, caplog):
    caplog.set_level(logging.DEBUG)
    hook, good = webhook(secret=SECRET, max_bytes=100_000), signed(BODY, "x")
    form = urlencode({"payload": BODY}).encode()
    async with serving(handler := Handler(), hook):
        assert await deliver(hook, "json") == await deliver(hook, "json") == 202
        assert await deliver(hook, "form", form, event="push") == 202
        assert await deliver(hook, "ping", event="ping") == 200
        assert await deliver(hook, "ping", event="ping", secret="other") == 401
        assert await call(hook, good, chunk(BODY + b" ")) == 401
        assert await call(hook, {"x-github-delivery": "x"}, chunk(BODY)) == 401
        for bad in ("", "sha256=", "é", good["x-hub-signature-256"][7:]):
            assert await call(hook, good | {"x-hub-signature-256": bad}, chunk(BODY)) == 401
        assert await deliver(hook, "") == 400
        for bad in (b"", b"{", b"[]", b"\xff", b'{"a":NaN}', b"payload=", b"[" * 50_000):
            assert await deliver(hook, "x", bad) == 400
        assert await call(hook, good, method="GET") == 405
        assert await call(hook, good | {"content-length": "9" * 5000}) == 413
        assert await call(hook, good, *[chunk(b" " * 60_000, more=True)] * 2) == 413
        assert await call(hook, good, chunk(BODY, more=True), {"type": "http.disconnect"}) == 400
        assert trio.current_time() == 0
        assert await call(hook, good, chunk(BODY, more=True)) == 408
        assert await call(hook, good | {"content-length": "100001"}) == 413
        assert await deliver(hook, "largest", b"{}".ljust(100_000)) == 202
        await trio.sleep(1)
    assert handler.triggers == [
        Trigger("json", json.loads(BODY), event="issues"),
        Trigger("form", json.loads(BODY), event="push"),
        Trigger("largest", {}, event="issues"),
    ]
    assert SECRET not in f"{hook!r} {vars(hook)} {caplog.text}"


async def test_the_most_deeply_nested_body_that_is_accepted_runs(autojump_clock):
    hook, accepted, refused = webhook(secret=SECRET), [0], 5000
    async with serving(handler := Handler(), hook):
        while (depth := (accepted[-1] + refused) // 2) > accepted[-1]:
            if await deliver(hook, str(depth), b'{"a":' * depth + b"1" + b"}" * depth) == 202:
                accepted.append(depth)
            else:
                refused = depth
        await trio.sleep(1)
    assert handler.keys == list(map(str, accepted[1:])) != []


async def test_slow_clients_hold_only_so_much_memory(autojump_clock):
    hook = webhook(secret=SECRET, max_bytes=100)
    async with serving(Handler(), hook), trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(call, hook, {}, chunk(b" " * 100, more=True))
        await trio.sleep(1)
        assert await deliver(hook, "a") == 503
        await trio.sleep(10)
        assert await deliver(hook, "a") == 202


async def test_a_full_queue_refuses_all_but_duplicates(autojump_clock):
    hook, handler = webhook(secret=SECRET), Handler("a")
    async with serving(handler, hook, backlog=1):
        assert await deliver(hook, "a") == 202
        await handler.called(1)
        assert [await deliver(hook, key) for key in "bcab"] == [202, 503, 202, 202]
        assert trio.current_time() == 0
        handler.held["a"].set()
        await trio.sleep(1)
        assert await deliver(hook, "d") == 202
        await trio.sleep(1)
    assert handler.keys == list("abd")


async def test_before_between_and_after_two_serves(autojump_clock):
    hook, handler = webhook(secret=SECRET), Handler()
    assert await deliver(hook, "too early") == 503

    async def just_in_time():
        assert await deliver(hook, "a") == 202

    async with trio.open_nursery() as nursery:
        nursery.start_soon(just_in_time)
        await trio.sleep(1)
        async with serving(handler, hook):
            await trio.sleep(1)
    assert await deliver(hook, "too late") == 503
    async with serving(handler, hook):
        assert await deliver(hook, "b") == 202
        with pytest.raises(RuntimeError, match="being read already"):
            await serve(handler, hook, name="another")
        await trio.sleep(1)
    assert handler.keys == ["a", "b"]
    with pytest.raises(RuntimeError, match="only serve"):
        aiter(hook)


async def test_a_delivery_that_cannot_be_saved_is_not_acknowledged(monkeypatch, nursery):
    def add(*_):
        raise OSError(28, "No space left on device")

    async def refused():
        assert await deliver(hook, "a") == 503
        answered.set()

    monkeypatch.setattr(_queue.JobQueue, "add", add)
    hook, answered = webhook(secret=SECRET), trio.Event()
    nursery.start_soon(refused)
    with pytest.raises(FileSystemError, match="No space"):
        await serve(Handler(), hook, name="svc")
    await answered.wait()


async def test_a_generator_may_filter_and_rename_deliveries(autojump_clock):
    hook = webhook(secret=SECRET)

    async def pushes():
        async for trigger in hook:
            if trigger.event == "stall":
                await trio.sleep_forever()
            if trigger.event == "push":
                yield Trigger(trigger.payload["action"])

    async with serving(Handler(), pushes()):
        for key, event in enumerate(["star", "push", "push"]):
            assert await deliver(hook, str(key), event=event) == 202
        assert await deliver(hook, "x", event="stall") == 503
    assert statuses() == {"svc/labeled": "finished"}


async def test_a_server_outside_the_run_is_refused(caplog):
    hook, sent = webhook(secret=SECRET), []

    async def receive():
        return {"type": "lifespan.startup"}

    async def send(message):
        sent.append(message["type"])

    async with serving(handler := Handler(), hook):
        assert await trio.to_thread.run_sync(asyncio.run, deliver(hook, "a")) == 503
        assert await trio.to_thread.run_sync(trio.run, deliver, hook, "a") == 503
        await trio.to_thread.run_sync(asyncio.run, hook({"type": "lifespan"}, receive, send))
    assert (handler.keys, sent) == ([], ["lifespan.startup.failed"])
    assert caplog.text.count("needs a Trio server") == 2


@pytest.mark.parametrize("prefix", ["", "/hooks/github/"])
async def test_over_http(prefix):
    hook = webhook(secret=SECRET, max_bytes=2000)
    app = Starlette(routes=[Mount("/hooks/github", hook)]) if prefix else hook

    def post(url):
        with httpx.Client(trust_env=False, verify=False) as client:
            assert client.post(url, content=BODY, headers=signed(BODY, "a")).status_code == 202
            assert client.get(url).headers["allow"] == "POST"
        with closing(HTTPConnection("127.0.0.1", port)) as plain:
            plain.request("POST", prefix or "/", b" " * 10_000_000)
            assert plain.getresponse().status == 413

    async def flood(method):
        """The answer to a body of small chunks, more of which are waiting when it is refused."""
        head = f"{method} {prefix or '/'} HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"
        async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
            await stream.send_all(head.encode() + (b"3e8\r\n" + b" " * 1000 + b"\r\n") * 60)
            return await stream.receive_some()

    async with serving(handler := Handler(), hook), listening(app) as url:
        port = int(url.rpartition(":")[2])
        await trio.to_thread.run_sync(post, url + prefix)
        for _ in range(3):
            assert (await flood("POST")).startswith(b"HTTP/1.1 413")
            assert (await flood("PUT")).startswith(b"HTTP/1.1 405")
        await handler.called(1)
    assert handler.keys == ["a"]
