"""The committed transcripts as bytes, and a translator that is fed as a process's reader would."""

import functools
import json

from orca_trio import BackendFailed, Err, Event, Limits, Ok, TextDelta, ThinkingDelta
from orca_trio._process.lines import LineFramer
from orca_trio._wire.decoding import MessageDecoder, Stray
from tests.backends.damage import DROPPED
from tests.replay import scenes

WRONG = (DROPPED, None, True, -1, 1.5, "odd", [], [None], [[]], {}, {"type": {}})


@functools.cache
def turns(name):
    runs = json.loads(scenes.transcript(name).read_bytes())["runs"]
    return {turn["prompt"]: turn["messages"] for run in runs for turn in run["turns"]}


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
