"""Properties of every decoder and translator, on real messages and on damaged ones."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orca_trio import Err, Ok
from orca_trio.testing import strategies
from tests.backends.damage import damaged, json_values, places
from tests.replay import scenes
from tests.replay.wire import WRONG, line, translate, turns

pytestmark = pytest.mark.parametrize("name", scenes.BACKENDS)


def any_turn(name):
    return st.sampled_from(scenes.PROMPTS).map(turns(name).get)


def test_the_translator_alone_tells_success_from_failure(name):
    for prompt, messages in turns(name).items():
        _, result = translate(name, map(line, messages))
        assert isinstance(result, Err if prompt == scenes.API_ERROR else Ok), prompt


@settings(max_examples=settings().max_examples // 4)
@given(st.data())
def test_any_chunking_gives_the_same_events(name, data):
    lines = [line(message) for message in data.draw(any_turn(name))]
    stream = b"".join(lines)
    whole = translate(name, [stream])
    assert translate(name, lines) == whole
    assert translate(name, data.draw(strategies.chunkings(stream))) == whole


@settings(max_examples=settings().max_examples // 2)
@given(st.data(), st.lists(st.binary() | json_values.map(line), max_size=4))
def test_no_line_among_the_good_ones_changes_the_answer(name, data, junk):
    lines = [line(message) for message in data.draw(any_turn(name))]
    _, expected = translate(name, lines)
    for each in junk:
        lines.insert(data.draw(st.integers(0, len(lines))), each + b"\n")
    assert translate(name, lines)[1] == expected


@given(st.data())
def test_no_wrong_field_crashes_it(name, data):
    messages = data.draw(any_turn(name))
    index = data.draw(st.integers(0, len(messages) - 1))
    lines = [line(message) for message in messages]
    path = data.draw(st.sampled_from(list(places(messages[index]))))
    for value in (*WRONG, data.draw(json_values)):
        lines[index] = line(damaged(messages[index], path, value))
        translate(name, [b"".join(lines)])


@settings(max_examples=settings().max_examples // 2)
@given(st.data())
def test_no_order_loss_or_repeat_crashes_it(name, data):
    lines = [line(message) for message in data.draw(any_turn(name))]
    indexes = st.integers(0, len(lines) - 1)
    translate(name, lines[: data.draw(indexes)] + [lines[n] for n in data.draw(st.lists(indexes))])
    translate(name, data.draw(st.permutations(lines)))
