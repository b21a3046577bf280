"""Server-sent events, however they are cut into reads."""

import itertools
import json

from hypothesis import given
from hypothesis import strategies as st

from orca_trio._wire.decoding import EventStream, Stray

AWKWARD = (
    b': comment\n\nevent: x\nid: 1\ndata: {"a":\r\ndata:"\xc3\xa9\xe2\x80\xa8"}\r\n\r\n\n\n'
    b'data: {broken\n\ndata:\n\ndata: {"b":"\\ud83d \xff"}\n\ndata: {"never":"ended"}\n'
)
CUTS = st.lists(st.integers(0, 300))


def read(data, cuts=(), limit=10_000):
    stream = EventStream(limit)
    edges = itertools.pairwise([0, *sorted(cuts), None])
    return [m for start, end in edges for m in stream.feed(data[start:end])], stream.overflow


@given(CUTS)
def test_any_chunking_of_an_awkward_stream_gives_the_same_messages(cuts):
    expected = [{"a": "é\u2028"}, Stray("{broken"), {"b": "\ufffd \ufffd"}]
    assert read(AWKWARD, cuts) == (expected, None)


@given(st.lists(st.text(max_size=20), max_size=6), st.sampled_from(["\n", "\r\n"]), CUTS)
def test_any_text_arrives_exactly(texts, newline, cuts):
    messages = [{"text": text} for text in texts]
    events = (f"data: {json.dumps(m, ensure_ascii=False)}{newline * 2}" for m in messages)
    assert read("".join(events).encode(), cuts) == (messages, None)


@given(st.sampled_from([b"data: " + b" " * 60 + b"\n", b"data:     \n" * 9]), CUTS)
def test_an_event_past_the_limit_ends_the_stream_after_those_before_it(long, cuts):
    messages, overflow = read(b'data: {"a":1}\n\n' + long + b"data: {}\n\n" * 2, cuts, limit=50)
    assert messages == [{"a": 1}]
    assert "line_bytes" in str(overflow)
