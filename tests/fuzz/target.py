"""What must hold for any bytes at all. The first picks a translator, and the second a read size."""

import attrs

from orca_trio._process.lines import LineFramer, LineTooLong
from orca_trio._values.shapes import encode_json
from orca_trio._wire.decoding import EventStream
from tests.replay import scenes
from tests.replay.wire import line, translate, turns

LIMIT = 3000


def seeds():
    for number, name in enumerate(scenes.BACKENDS):
        for messages in turns(name).values():
            short = [text for text in map(line, messages) if len(text) < LIMIT]
            yield bytes([number, 90]) + b"".join(short)
    yield b'\0\1: note\r\nevent: x\r\ndata: {"a":\r\ndata: "\\ud83d"}\r\n\r\ndata: {}\n\n'


def check(data):
    if len(data) < 3:
        return
    name, size, stream = scenes.BACKENDS[data[0] % len(scenes.BACKENDS)], data[1] + 1, data[2:]
    chunks = [stream[start : start + size] for start in range(0, len(stream), size)]
    assert framed(chunks) == framed([stream])
    assert repr(sse(chunks)) == repr(sse([stream]))
    events, result = translate(name, chunks)
    assert (events, result) == translate(name, [stream])
    for event in events:
        paths = [str(path) for path in getattr(event, "paths", ())]
        encode_json({**attrs.asdict(event), "paths": paths})  # so all its text is valid UTF-8


def framed(chunks):
    framer, lines = LineFramer(LIMIT), []
    try:
        for chunk in chunks:
            lines += framer.feed(chunk)
    except LineTooLong as error:
        return [*lines, *error.lines, "too long"]
    return lines + framer.finish()


def sse(chunks):
    stream = EventStream(LIMIT)
    return [message for chunk in chunks for message in stream.feed(chunk)], bool(stream.overflow)
