"""Messages to a turn that is under way, in each order in which OpenCode may announce things."""

import pytest
import trio.testing

from orca_trio import Cancelled, Ok, Started, UserMessage
from orca_trio._backends.opencode.posts import MARK
from tests.backends.opencode.test_server import stall
from tests.backends.opencode.test_translator import answer, flatten, of, shell, translate
from tests.backends.opencode.wire import Response, compaction, event, prompted, reply
from tests.support import first, is_alive, result_of

POSTING = {"type": "orca.posting", "id": "a"}
STORED = event("message.part.updated", part={"type": "text", "metadata": {MARK: "a"}})


def steered(*items):
    translator = translate()
    translator.untaken["a"] = "quince"
    translator.feed_all(flatten(items))
    return translator


def during(response, *events):
    return [*response.events[:2], *events, *response.events[2:]]


def test_an_answer_is_replaced_if_a_message_was_stored_before_its_end():
    last = answer("fresh")
    translator = steered(*during(answer("stale", "m1"), POSTING, STORED))
    assert (translator.result, of(translator, UserMessage)) == (None, [])
    translator.feed_all([*last.events, reply(last.info)])
    assert of(translator, UserMessage) == [UserMessage("quince")]
    assert translator.result.ok_value.output == "fresh"


def test_an_answer_ends_the_turn_if_a_message_is_still_on_its_way():
    translator = steered(*during(answer("stale"), POSTING), STORED)
    assert (translator.result.ok_value.output, translator.ended) == ("stale", False)
    assert translator.untaken == {"a": "quince"}


def test_a_message_stored_between_responses_is_left_for_the_request_after_next():
    opening = [*during(shell(), POSTING), STORED]
    assert of(steered(*opening, shell("m2")), UserMessage) == []
    assert len(of(steered(*opening, shell("m2"), Response("m3")), UserMessage)) == 1
    assert steered(*opening, answer("unsure")).result.ok_value.output == "unsure"


def test_a_request_that_is_read_together_with_the_turns_end_takes_nothing():
    translator = steered(*during(shell(), POSTING), STORED, answer("stale"), Response("next"))
    assert translator.result.ok_value.output == "stale"
    assert (translator.untaken, of(translator, UserMessage)) == ({"a": "quince"}, [])


def test_a_message_that_is_being_withdrawn_is_not_taken():
    withdrawn = {"type": "orca.withdrawn", "ids": ["a"]}
    translator = steered(*during(shell(), POSTING, STORED), withdrawn, Response("m2"))
    assert of(translator, UserMessage) == []


def test_a_compaction_takes_a_message_and_the_turn_goes_on_past_it():
    summary = Response("sum", summary=True).says("so far").ends()
    translator = steered(*during(answer("stale"), POSTING, STORED), compaction(), summary)
    assert (translator.result, len(of(translator, UserMessage))) == (None, 1)
    assert len(translator.compactions) == 1


async def test_a_message_waits_for_a_response_and_a_cancel_ends_the_wait(fake):
    async def never_begins(session):
        fake.publish(prompted(session))
        await fake.received("/abort")
        return {}

    fake.on_prompt = never_begins
    async with fake.backend().warm() as warm:
        async with warm.autonomous("x") as convo:
            await first(convo, Started)
            assert await convo.send("quince") == Ok(None)
            await trio.testing.wait_all_tasks_blocked()
        assert isinstance(convo.outcome, Cancelled)
        assert (len(fake.bodies("/message")), is_alive(*fake.pids)) == (1, True)


@pytest.mark.parametrize("deletes", [True, False])
async def test_a_server_is_kept_only_if_it_deletes_what_was_not_taken(fake, deletes):
    stall(fake)
    fake.refuses = set() if deletes else {"DELETE prt"}
    async with fake.backend().warm() as warm:
        async with warm.autonomous("x", system_prompt="Rhyme.") as convo:
            await first(convo, Started)
            await convo.send("quince")
            assert (await fake.received("/message", 2))["system"] == "Rhyme."
        assert [path.rpartition("/")[2] for path, *_ in fake.requests[-2:]] == ["prt", "abort"]
        assert is_alive(*fake.pids) == deletes


async def test_a_message_that_opencode_refuses_goes_in_a_follow_up(fake):
    async def answers_once_refused(session):
        fake.on_prompt, response = fake.answer, Response("msg", session)
        fake.publish(prompted(session), *response.events)
        fake.refuses = {"POST message"}
        await fake.received("/message", 2)
        fake.refuses = set()
        fake.publish(*response.says("stale").ends().events[2:])
        return response.info

    fake.on_prompt = answers_once_refused
    async with fake.backend().autonomous("x") as convo:
        await first(convo, Started)
        await convo.send("quince")
        assert result_of(await convo.await_result()).output == "done"
    assert fake.bodies("/message")[2]["parts"][0]["text"].endswith("quince")
