import pytest
import trio
from hypothesis import find, given
from hypothesis import strategies as st
from hypothesis.stateful import rule

from orca_trio.testing import TrioMachine, strategies


class Bare(TrioMachine):
    @rule()
    def wait(self):
        self.settle()


@pytest.fixture
def machine():
    yield (machine := Bare())
    machine.teardown()


def test_advance_stops_at_each_deadline(machine):
    times = []

    async def beat():
        while True:
            await trio.sleep(2)
            times.append(trio.current_time())

    machine.nursery.start_soon(beat)
    machine.advance(7)
    assert (times, machine.clock.current_time()) == ([2, 4, 6], 7)


def test_a_crash_is_raised_by_the_step_that_met_it(machine):
    machine.nursery.start_soon(trio.sleep, -1)
    with pytest.raises(ValueError, match="non-negative"):
        machine.settle()


@given(st.data(), st.binary(max_size=20))
def test_a_chunking_loses_nothing_and_has_no_empty_piece(data, whole):
    pieces = data.draw(strategies.chunkings(whole))
    assert b"".join(pieces) == whole
    assert all(pieces)


def test_chunkings_cut_inside_a_character():
    assert find(strategies.chunkings("é".encode()), lambda it: len(it) > 1) == [b"\xc3", b"\xa9"]
