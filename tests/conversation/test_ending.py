"""Readers, adapters that go wrong, a real Ctrl-C, and what is logged."""

import contextlib
import functools
import logging
import signal

import pytest
import trio

from orca_trio import BackendFailed, Cancelled, Err, Failed, Notice, Ok, TextDelta
from orca_trio.adapter import Reply
from orca_trio.testing import FakeBackend, Say
from tests.conversation.adapters import Connected, Driven, Echo
from tests.support import collect, failure_of, result_of

SECRET = "sk-not-a-real-key"


async def test_late_early_and_absent_readers_lose_nothing():
    async with FakeBackend(Say("x", repeat=5000)).autonomous("go") as convo:
        async for _ in convo.events():
            break
        result_of(await convo.await_result())
    [batch] = [batch async for batch in convo.event_batches()]
    assert batch.count(TextDelta("x")) == 5000
    assert [event async for event in convo.events()] == batch


async def test_the_blocks_own_exception_comes_out_bare():
    error = KeyError("mine")
    with pytest.raises(KeyError) as caught:
        async with Echo().warm() as warm, warm.session() as session, session.autonomous("go"):
            raise error
    assert (caught.value, caught.value.__context__) == (error, None)


@pytest.mark.parametrize("reply", ["text", Err("text")])
async def test_a_reply_of_the_wrong_type_is_a_failure(reply):
    async def drive(turn):
        return reply

    assert "drive must return" in failure_of(await Driven(drive).run("go"), "internal").message


async def test_an_error_value_keeps_its_kind_through_the_adapters_nursery():
    error = BackendFailed("driven", "no key", "auth")

    async def drive(turn):
        async with trio.open_nursery():
            raise error

    assert await Driven(drive).run("go") == Failed(error)


@pytest.mark.parametrize("lands_in", ["the driver", "the driver's nursery", "the main task"])
def test_a_real_sigint_cleans_up_and_comes_out_bare(lands_in):
    log = []

    async def drive(turn):
        async def cleanup():
            await trio.lowlevel.checkpoint()
            log.append(turn.signal.aborted)

        turn.on_cleanup(cleanup)
        if lands_in == "the main task":  # where Trio sends one that arrives in protected code
            trio.lowlevel.enable_ki_protection(lambda: signal.raise_signal(signal.SIGINT))()
            await trio.sleep_forever()
        async with contextlib.nullcontext() if lands_in == "the driver" else trio.open_nursery():
            signal.raise_signal(signal.SIGINT)

    async def main():
        async with Driven(drive).autonomous("go") as convo:
            log.append(convo)
            await convo.await_result()

    # A shell starts background jobs with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trio.run(main)
    finally:
        signal.signal(signal.SIGINT, before)
    convo, aborted_by_cleanup = log
    assert (type(convo.outcome), aborted_by_cleanup) == (Cancelled, True)


async def test_a_transport_that_is_closed_under_a_turn_fails_it_at_once(autojump_clock, nursery):
    async def drive(turn):
        turn.emit(TextDelta("working"))
        if turn.prompt == "bystander":
            await trio.sleep_forever()
        await trio.sleep(2)
        turn.transport.cancel_scope.cancel()

    async with Connected(drive).warm() as warm:
        bystander = warm.start_soon(nursery, "bystander")
        await warm.run("culprit")
        failure_of(await bystander.await_result(), "crashed")
    assert trio.current_time() == 2


async def test_a_transport_that_breaks_after_the_answer_does_not_undo_it(autojump_clock, caplog):
    async def breaks():
        await trio.sleep(1)
        raise OSError(f"lost the connection of {SECRET}")

    async def drive(turn):
        turn.transport.start_soon(breaks)
        turn.on_cleanup(functools.partial(trio.sleep, 2))

    result_of(await Connected(drive, env={"API_KEY": SECRET}).run("go"))
    assert "lost the connection of <API_KEY>" in caplog.text
    assert SECRET not in caplog.text


async def test_no_secret_reaches_an_event_an_outcome_a_repr_or_the_log(caplog):
    async def cleanup():
        raise OSError("cannot hang up") from ValueError(SECRET)

    async def drive(turn):
        turn.emit(Notice(f"using {SECRET} with {turn.options}"))
        if turn.prompt == "unclean":
            turn.on_cleanup(cleanup)
        return Err(BackendFailed("driven", f"bad key {SECRET}", "auth", stderr=SECRET))

    caplog.set_level(logging.DEBUG, "orca_trio")
    backend = Driven(drive, env={"API_KEY": SECRET})
    shown = repr([backend, await collect(backend, "go"), await collect(backend, "unclean")])
    assert "bad key <API_KEY>" in shown
    assert "cleanup failed: OSError('cannot hang up')" in caplog.text
    assert SECRET not in shown + caplog.text


async def test_an_adapter_that_cancels_its_own_nursery_still_has_an_outcome():
    async def drive(turn):
        turn.nursery.cancel_scope.cancel()
        await trio.sleep_forever()

    assert "turn.nursery" in failure_of(await Driven(drive).run("go"), "internal").message


@pytest.mark.parametrize("field", [{"usage": {"input": 1}}, {"session_id": 7}])
async def test_a_malformed_reply_is_the_adapters_fault(field):
    async def drive(turn):
        return Ok(Reply("done", **field))

    failure_of(await Driven(drive).run("go"), "internal")
