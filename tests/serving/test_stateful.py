"""Any order of deliveries, duplicates, endings, cancellations and restarts, against a model."""

import os
import queue
import tempfile
import threading
from functools import partial
from unittest import mock

import trio
import trio.testing
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from orca_trio import Err
from orca_trio.serving import Trigger, serve
from tests.serving.support import statuses

BACKLOG = 2


class Served(RuleBasedStateMachine):
    """The rules steer a Trio run in another thread. Its mock clock moves only once all is still."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.environment = mock.patch.dict(os.environ, XDG_STATE_HOME=self.folder.name)
        self.environment.start()
        # The model: the unfinished keys in order, the ended ones, and the calls to expect.
        self.unfinished, self.ended, self.started, self.expected_calls = [], {}, set(), []
        self.calls, self.acknowledged, self.endings = [], [], {}
        self.scope, self.held_up = None, None
        ready, clock = queue.Queue(), trio.testing.MockClock(autojump_threshold=0)
        self.thread = threading.Thread(target=partial(trio.run, self.main, ready, clock=clock))
        self.thread.start()
        self.token, self.nursery = ready.get()

    async def main(self, ready):
        async with trio.open_nursery() as nursery:
            ready.put((trio.lowlevel.current_trio_token(), nursery))
            await trio.sleep_forever()

    def do(self, function, *arguments):
        async def and_settle():
            function(*arguments)
            await trio.sleep(1)

        trio.from_thread.run(and_settle, trio_token=self.token)

    def teardown(self):
        self.token.run_sync_soon(self.nursery.cancel_scope.cancel)
        self.thread.join()
        self.environment.stop()
        self.folder.cleanup()

    async def handle(self, trigger):
        self.calls.append(trigger.key)
        self.endings[trigger.key], ending = trio.open_memory_channel(1)
        try:
            return (await ending.receive())()
        finally:
            del self.endings[trigger.key]

    async def source(self, keys):
        async for key in keys:
            yield Trigger(key)
            self.acknowledged.append(key)

    async def service(self, keys, retry):
        with self.scope:
            options = {"limit": self.limit, "backlog": BACKLOG, "retry": retry}
            await serve(self.handle, self.source(keys), name="svc", **options)

    def start(self, limit, retried):
        self.scope, self.limit, self.running = trio.CancelScope(), limit, []
        self.sending, keys = trio.open_memory_channel(1)
        self.do(self.nursery.start_soon, self.service, keys, [f"svc/{key}" for key in retried])
        self.advance_model()

    def advance_model(self):
        if self.held_up is not None and len(self.unfinished) < self.limit + BACKLOG:
            self.unfinished.append(self.held_up)
            assert self.acknowledged.pop() == self.held_up
            self.held_up = None
        self.expected_calls += self.unfinished[len(self.running) : self.limit]
        self.running = self.unfinished[: self.limit]
        self.started.update(self.running)

    @initialize(limit=st.integers(1, 2))
    def begin(self, limit):
        self.start(limit, [])

    @precondition(lambda self: self.scope and self.held_up is None)
    @rule(count=st.integers(1, 3))
    def deliver(self, count):
        for _ in range(count):
            if self.held_up is None:
                self.held_up = str(len(self.unfinished) + len(self.ended))
                self.do(self.sending.send_nowait, self.held_up)
                self.advance_model()

    @precondition(lambda self: self.scope and self.held_up is None and self.started)
    @rule(data=st.data())
    def duplicate(self, data):
        key = data.draw(st.sampled_from([*self.unfinished, *self.ended]))
        self.do(self.sending.send_nowait, key)
        assert self.acknowledged.pop() == key

    @precondition(lambda self: self.scope and self.running)
    @rule(data=st.data(), way=st.sampled_from(["finish", "give Err", "raise"]))
    def end(self, data, way):
        key = data.draw(st.sampled_from(self.running))
        ending = {"finish": lambda: None, "give Err": lambda: Err("no"), "raise": lambda: 1 / 0}
        self.do(self.endings[key].send_nowait, ending[way])
        self.unfinished.remove(key)
        self.running.remove(key)
        self.ended[key] = "finished" if way == "finish" else "failed"
        self.advance_model()

    @precondition(lambda self: self.scope)
    @rule()
    def cancel(self):
        self.do(self.scope.cancel)
        self.scope, self.held_up, self.running = None, None, []

    @precondition(lambda self: not self.scope)
    @rule(limit=st.integers(1, 2), retries=st.booleans())
    def restart(self, limit, retries):
        retried = [key for key, status in self.ended.items() if retries and status == "failed"]
        for key in retried:
            del self.ended[key]
            self.unfinished.append(key)
        self.start(limit, retried)

    @invariant()
    def agrees_with_the_model(self):
        assert self.calls == self.expected_calls
        assert (list(self.endings), self.acknowledged) == (self.running, [])
        shown = {name.removeprefix("svc/"): status for name, status in statuses().items()}
        assert shown.keys() == self.started
        assert shown.items() >= (self.ended | dict.fromkeys(self.running, "running")).items()


TestServed = Served.TestCase
TestServed.settings = settings(max_examples=settings().max_examples // 16, stateful_step_count=20)
