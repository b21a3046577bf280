"""Framing, decoding and translating on each backend: a real transcript, with one delta repeated."""

import json
import time

import orca_trio
from benchmarks.harness import ROOT, table
from orca_trio._process.lines import LineFramer
from orca_trio._wire.decoding import MessageDecoder

READ_BYTES = 65536


def translate(backend, stream):
    translator = backend.translator(backend.tag, 5)
    framer, decoder = LineFramer(len(stream)), MessageDecoder(translator.message_type)
    for start in range(0, len(stream), READ_BYTES):
        translator.feed_all(decoder.decode_clean(framer.feed(stream[start : start + READ_BYTES])))
    return sum(isinstance(event, orca_trio.TextDelta) for event in translator.events)


def cost(backend, count):
    recording = json.loads((ROOT / f"tests/replay/transcripts/{backend.tag}.json").read_bytes())
    lines = [json.dumps(m).encode() + b"\n" for m in recording["runs"][0]["turns"][0]["messages"]]
    end = next(n for n in range(1, len(lines)) if translate(backend, b"".join(lines[:n])) == 2)
    stream = b"".join(lines[:end]) + lines[end - 1] * count
    began = time.process_time()
    assert translate(backend, stream) == count + 2
    return (time.process_time() - began) / count * 1e6


async def report():
    backends = [make() for make in (orca_trio.claude, orca_trio.codex, orca_trio.opencode)]
    backends += [orca_trio.pi(), orca_trio.acp(command="unused")]
    rows = {b.tag: {f"at {n}": cost(b, n) for n in (20_000, 200_000)} for b in backends}
    table("Translators, CPU µs a delta", rows)
