"""Properties of every decoder and translator, on real messages and on damaged ones."""

import copy
import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orca_trio import BackendFailed, Err, Event, Limits, Ok, TextDelta, ThinkingDelta
from orca_trio._process.lines import LineFramer
from orca_trio._wire.decoding import MessageDecoder, Stray
from orca_trio.testing import strategies
from tests.replay import scenes

pytestmark = pytest.mark.parametrize("name", scenes.BACKENDS)

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
JSON = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=5
)
DROPPED = object()
WRONG = (DROPPED, None, True, -1, 1.5, "odd", [], [None], [[]], {}, {"type": {}})


@functools.cache
def turns(name):
    runs = json.loads(scenes.transcript(name).read_bytes())["runs"]
    return {turn["prompt"]: turn["messages"] for run in runs for turn in run["turns"]}


def any_turn(name):
    return st.sampled_from(scenes.PROMPTS).map(turns(name).get)


def line(message):
    return json.dumps(message, ensure_ascii=False).encode() + b"\n"


def translate(name, chunks):
    """The events and the result, with the messages of each chunk fed as one batch."""
    translator = scenes.backend(name).translator(name, Limits().retries)
    framer, decoder = LineFramer(Limits().line_bytes), MessageDecoder(translator.message_type)
    for chunk in chunks:
        decoded = map(decoder.decode, framer.feed(chunk))
        translator.feed_all([m for m in decoded if m is not None and not isinstance(m, Stray)])
    for event in translator.events:
        assert isinstance(event, Event)
        assert not isinstance(event, TextDelta | ThinkingDelta) or type(event.text) is str
    match translator.result:
        case Ok(reply):
            assert type(reply.output) is str
        case Err(error):
            assert isinstance(error, BackendFailed)
    return translator.events, translator.result


def paths_in(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths_in(value[key], (*path, key))


def changed(message, path, value):
    holder = message = copy.deepcopy(message)
    for key in path[:-1]:
        holder = holder[key]
    if value is DROPPED:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value
    return message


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
@given(st.data(), st.lists(st.binary() | JSON.map(line), max_size=4))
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
    path = data.draw(st.sampled_from(list(paths_in(messages[index]))))
    for value in (*WRONG, data.draw(JSON)):
        lines[index] = line(changed(messages[index], path, value))
        translate(name, [b"".join(lines)])


@settings(max_examples=settings().max_examples // 2)
@given(st.data())
def test_no_order_loss_or_repeat_crashes_it(name, data):
    lines = [line(message) for message in data.draw(any_turn(name))]
    places = st.integers(0, len(lines) - 1)
    translate(name, lines[: data.draw(places)] + [lines[n] for n in data.draw(st.lists(places))])
    translate(name, data.draw(st.permutations(lines)))
