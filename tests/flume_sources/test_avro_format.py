"""Avro's frames and encoding, with no sockets. fastavro is the independent reader and writer."""

import io
import json
import random
import struct
import zlib

import fastavro
import pytest

from pystorm.flume.avro.binary import Reader, event_array
from pystorm.flume.avro.calls import HASH, PROTOCOL, Requester, Responder
from pystorm.flume.avro.frames import MAX_FRAME_BYTES, Framer, ProtocolError
from pystorm.flume.events import Events

SCHEMA = fastavro.parse_schema({"type": "array", "items": json.loads(PROTOCOL)["types"][1]})
SEEDS = pytest.mark.parametrize("seed", range(40))


def unlimited(size):
    pass


def some_events(rng):
    texts = ["", "k", "ü€𝄞", "x" * 63, "x" * 64, "y" * 9000]
    maps = [{rng.choice(texts): rng.choice(texts) for _ in range(n)} for n in (0, 1, 1, 4)]
    maps = rng.sample(maps, rng.choice([1, 4]))
    sizes = [0, 1, 63, 64, 65, 200, 8191, 8192, 20_000]
    count = rng.choice([0, 1, 2, 70])
    return [(rng.choice(maps), rng.randbytes(rng.choice(sizes))) for _ in range(count)]


def cut(rng, data):
    ends = sorted(rng.choices(range(len(data) + 1), k=rng.choice([0, 3, 50])))
    return [data[a:b] for a, b in zip([0, *ends], [*ends, len(data)], strict=True)]


@SEEDS
def test_events_are_encoded_as_another_library_does(seed):
    events = some_events(random.Random(seed))
    records = [{"headers": headers, "body": body} for headers, body in events]
    fastavro.schemaless_writer(theirs := io.BytesIO(), SCHEMA, records)

    assert event_array(Events.of(events)) == theirs.getvalue()
    assert list(Reader(theirs.getvalue(), unlimited).event_array()) == events


@SEEDS
def test_frames_come_whole_however_they_are_cut_and_deflated(seed):
    rng = random.Random(seed)
    frames = [
        (rng.randrange(-(2**31), 2**31), rng.randbytes(10) * rng.choice([0, 1, 100, 60_000]))
        for _ in range(5)
    ]
    stream = b""
    for serial, payload in frames:
        buffers = cut(rng, payload)
        stream += struct.pack(">ii", serial, len(buffers))
        stream += b"".join(struct.pack(">i", len(each)) + each for each in buffers)
    if level := rng.choice([None, 6]):
        deflater = zlib.compressobj()
        stream = deflater.compress(stream) + deflater.flush(zlib.Z_SYNC_FLUSH)

    framer, taken = Framer(level), []
    for data in cut(rng, stream):
        framer.feed(data)
        taken += iter(lambda: framer.take(unlimited), None)

    assert taken == frames
    assert framer.held == 0


@SEEDS
def test_a_damaged_request_is_refused_or_is_what_another_library_reads(seed):
    rng = random.Random(seed)
    whole = event_array(Events.of([({"k": str(n)}, b"x" * 40 * n) for n in range(4)]))
    for _ in range(100):
        data, taken = bytearray(whole[: rng.choice([None, None, rng.randrange(len(whole))])]), []
        for _ in range(2 * bool(data)):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 3, 127, 128, 255])
        responder = Responder(set(), taken.append, unlimited)
        try:
            responder.answer(HASH + b"\0" + HASH + b"\0\0\x16appendBatch" + data)
        except ProtocolError:
            assert not taken
            continue
        lenient = {"handle_unicode_errors": "ignore"}
        theirs = fastavro.schemaless_reader(io.BytesIO(data), SCHEMA, None, **lenient)
        assert taken[0].bodies == [event["body"] for event in theirs]


def test_blocks_may_give_their_sizes_and_headers_need_not_be_unicode():
    data = b"\x01\x10" + b"\x01\x08\x02k\x02\xff\0" + b"\0" + b"\x02\0\x02b" + b"\0"

    events = Reader(data, unlimited).event_array()

    assert list(events) == [({"k": "\udcff"}, b""), ({}, b"b")]
    assert b"\x02k\x02\xff" in event_array(events)


@pytest.mark.parametrize(
    "head", [(1, -1), (1, 2**31 - 1), (1, 1, -1), (1, 1, MAX_FRAME_BYTES + 1), (1, 2, 0, 2**31 - 1)]
)
def test_an_impossible_size_is_refused_before_its_bytes_come(head):
    framer = Framer()
    framer.feed(struct.pack(f">{len(head)}i", *head))

    with pytest.raises(ProtocolError):
        framer.take(unlimited)


def test_a_client_is_remembered_and_an_unknown_message_gets_an_error():
    known, other = set(), b"H" * 16
    first = Responder(known, pytest.fail, unlimited)
    assert first.answer(other + b"\2\4{}" + HASH + b"\0" + b"\0\0") == b"\0\0\0\0"

    reply = Responder(known, pytest.fail, unlimited).answer(other + b"\0" + HASH + b"\0\0\4hi")

    assert "no message 'hi'" in Requester().status(reply, unlimited)
