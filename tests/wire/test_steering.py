"""The shared half of delivering messages, on an agent in memory, and its recordings."""

import pytest
import trio

from orca_trio import BackendFailed, Ok, TextDelta, UserMessage
from orca_trio._wire.steering import Courier
from orca_trio.adapter import Feed, TranslatingBackend, Translator
from orca_trio.testing import record, replay
from tests.support import first, result_of


class Listens(Translator):
    def feed(self, message):
        match message:
            case {"start": id}:
                self.start(id)
            case {"took": id}:
                self.take_message(id)
            case {"text": text}:
                self.events.append(TextDelta(text))
            case {"end": answer}:
                self.succeed(answer)


class Listener(TranslatingBackend):
    """Starts at 2 s, takes what it holds at 10 s, and ends at 20 s. A text names its fate."""

    tag, translator, steers, supports = "listener", Listens, True, frozenset({"resume"})

    def __init__(self):
        super().__init__()
        self.held, self.log = {}, []

    async def drive(self, turn):
        feed = Feed(turn, Listens.for_turn(turn))
        self.log.append(f"prompt {turn.prompt.split()[-1]}")
        turn.nursery.start_soon(self.work, feed)
        retire = lambda _: self.log.append("retire")  # noqa: E731
        return await Courier(feed, self.deliver, self.withdraw, retire).result()

    async def work(self, feed):
        await trio.sleep(2)
        self.log.append("start")
        feed.push_all([{"start": "s1"}, {"text": "before"}])
        await trio.sleep(8)
        feed.push_all([{"text": "a"}, *({"took": id} for id in self.held), {"text": "b"}])
        self.held.clear()
        await trio.sleep(10)
        feed.push({"end": "done"})

    async def deliver(self, id, text):
        await trio.sleep({"slow": 3, "frozen": 1000}.get(text, 0))
        self.log.append(f"deliver {text}")
        if text != "refused":
            self.held[id] = text
        return text != "refused"

    async def withdraw(self, ids):
        await trio.lowlevel.checkpoint()
        texts = [self.held.pop(id) for id in ids]
        if "stuck" in texts:
            raise BackendFailed(self.tag, "it cannot be taken back", "protocol")
        self.log.append(f"withdraw {' '.join(texts)}")


async def steered(agent, *sends):
    began = trio.current_time()
    async with agent.autonomous("task") as convo:
        for second, text in sends:
            await trio.sleep_until(began + second)
            assert await convo.send(text) == Ok(None)
        result_of(await convo.await_result())
    return [event async for event in convo.events()]


@pytest.mark.parametrize(
    ("sends", "log"),
    [
        ([(1, "a"), (5, "b")], "deliver a, deliver b"),
        ([(15, "a"), (16, "b")], "deliver a, deliver b, withdraw a b, prompt b, start"),
        ([(19, "slow"), (19, "b")], "deliver slow, withdraw slow, prompt b, start"),
        ([(5, "refused"), (6, "b")], "deliver refused, prompt b, start"),
        ([(15, "stuck")], "deliver stuck, retire, prompt stuck, start"),
        ([(15, "frozen")], "retire, prompt frozen, start"),
    ],
)
async def test_what_is_not_taken_is_withdrawn_and_sent_again(sends, log, autojump_clock):
    events = await steered(agent := Listener(), *sends)
    assert ", ".join(agent.log) == f"prompt task, start, {log}"
    assert [e.text for e in events if isinstance(e, UserMessage)] == [text for _, text in sends]


@pytest.mark.parametrize(("text", "last"), [("a", "withdraw a"), ("frozen", "retire")])
async def test_a_cancel_withdraws_or_retires_within_a_second(text, last, autojump_clock):
    async with (agent := Listener()).autonomous("task") as convo:
        await first(convo, TextDelta)
        await convo.send(text)
        await trio.sleep(1)
    assert (agent.log[-1], agent.held) == (last, {})
    assert trio.current_time() <= 4


@pytest.mark.parametrize("second", [0, 100])
async def test_a_replay_has_the_recorded_messages_whenever_they_are_sent(
    second, tmp_path, autojump_clock
):
    sends = [(0, "early"), (5, "during"), (15, "late"), (35, "later")]
    async with record(tmp_path / "run.json"):
        events = await steered(Listener(), *sends)
    agent = await replay(tmp_path / "run.json", Listener())
    assert await steered(agent, *((second, text) for _, text in sends)) == events


async def test_a_replay_refuses_a_message_that_was_not_recorded(tmp_path, autojump_clock):
    async with record(tmp_path / "run.json"):
        await steered(Listener(), (5, "a"))
    async with (await replay(tmp_path / "run.json", Listener())).autonomous("task") as convo:
        await first(convo, TextDelta)
        assert "record it again" in (await convo.send("b")).err_value.message
        result_of(await convo.await_result())
    async with trio.open_nursery() as nursery:
        convo = (await replay(tmp_path / "run.json", Listener())).start_soon(nursery, "task")
        await convo.send("b")
    assert "did not accept the message 'b'" in convo.outcome.error.message


async def test_a_turn_has_no_task_for_delivery_until_it_is_sent_something(autojump_clock):
    async with Listener().autonomous("go") as convo:
        await trio.sleep(5)
        assert "courier" not in task_names(trio.lowlevel.current_task())
        await convo.send("more")
        await trio.sleep(1)
        assert "courier" in task_names(trio.lowlevel.current_task())


def task_names(task):
    children = (child for nursery in task.child_nurseries for child in nursery.child_tasks)
    return " ".join([task.name.rpartition(".")[2], *map(task_names, children)])
