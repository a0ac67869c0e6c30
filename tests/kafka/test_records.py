"""Unpacking fetches, against a model of a log with gaps and transactions."""

import random
import struct

import pytest
from aiokafka.record.default_records import DefaultRecordBatchBuilder, _DefaultRecordBatchBuilderPy
from aiokafka.record.util import calc_crc32c

from pystorm.connectors.kafka.records import Fetched

PARTITION = "topic", 0


def batch(offsets, last=None, producer=0, control=False, codec=0, key=None, headers=()):
    """Compaction keeps a batch's `last` offset, even if that record is gone."""
    builder = DefaultRecordBatchBuilder(2, codec, bool(producer), producer or -1, 0, 0, 1 << 20)
    for offset in offsets:
        builder.append(offset - offsets[0], 1000, key, b"%d" % offset * 20, list(headers))
    data = builder.build()
    struct.pack_into(">q", data, 0, offsets[0])
    struct.pack_into(">i", data, 23, (last or offsets[-1]) - offsets[0])
    data[22] |= 0x20 * control
    struct.pack_into(">I", data, 17, calc_crc32c(bytes(data[21:])))
    return bytes(data)


def random_log(rng):
    """Its batches, each with the offset after it; the aborted transactions; what is visible."""
    batches, aborted, visible, running, at = [], [], [], {}, 0
    while len(batches) < 15 or running:
        producer = rng.choice([None, 1, 2])
        if producer in running and (len(batches) >= 15 or rng.random() < 0.4):
            first, aborts = running.pop(producer)
            aborted += [(producer, first, at)] * aborts
            batches.append((batch([at], producer=producer, control=True), at := at + 1))
        elif len(batches) < 15:
            if producer:
                running.setdefault(producer, (at, rng.random() < 0.5))
            offsets = sorted(rng.sample(range(at, at := at + 6), rng.randint(1, 6)))
            batches.append((batch(offsets, at - 1, producer, codec=rng.randrange(5)), at))
            visible += [] if producer and running[producer][1] else offsets
    return batches, aborted, visible


@pytest.mark.parametrize("seed", range(5))
def test_a_reader_may_stop_and_go_on_anywhere(seed):
    rng = random.Random(seed)
    for _ in range(100):
        batches, aborted, visible = random_log(rng)
        start = position = rng.randrange(batches[-1][1])
        stop, seen = rng.randint(start, batches[-1][1]), []
        while position < stop:
            ahead = [data for data, end in batches if end > position][: rng.randint(2, 6)]
            cut = rng.randrange(len(ahead[-1])) if len(ahead) > 1 else 0
            data = b"".join(ahead)[: -cut or None]
            told = [(producer, first) for producer, first, end in aborted if end >= position]
            fetched = Fetched(PARTITION, position, data, rng.sample(told, len(told)), stop)
            while True:
                records = fetched.take(most := rng.randint(1, 8), bare=rng.random() < 0.5)
                assert len(records.offsets) <= most
                assert records.values == [b"%d" % offset * 20 for offset in records.offsets]
                seen += records.offsets
                position = records.next_offset
                if fetched.exhausted or rng.random() < 0.3:
                    break
        assert (seen, position) == ([at for at in visible if start <= at < stop], stop)


@pytest.mark.parametrize("codec", range(5))
@pytest.mark.parametrize("most", [1, 2, 3, 100])
def test_a_header_name_that_is_not_utf_8_does_not_stop_the_reader(codec, most):
    # Only aiokafka's Python builder can be made to write one.
    class Latin(str):
        def encode(self, *_):
            return b"caf\xe9"

    builder = _DefaultRecordBatchBuilderPy(2, codec, False, -1, 0, 0, 1 << 20)
    for offset in range(6):
        names = ["é", Latin()] if offset in (3, 4) else ["é"]
        builder.append(offset, 1000, None, b"%d" % offset * 99, [(name, None) for name in names])
    fetched, seen = Fetched(PARTITION, 1, bytes(builder.build()) + batch([6])), []
    while not fetched.exhausted:
        records = fetched.take(most)
        names = ([name for name, _ in each] for each in records.headers)
        seen += zip(records.offsets, (each[:1] for each in records.values), names, strict=True)
    wanted = [["é"], ["é"], ["é", "caf?"], ["é", "caf?"], ["é"], []]
    assert seen == [(at, b"%d" % at, names) for at, names in enumerate(wanted, 1)]


def test_damaged_data_is_never_delivered():
    with pytest.raises(ConnectionError, match="damaged data"):
        Fetched(PARTITION, 0, batch([0, 1]).replace(b"11", b"12"))


@pytest.mark.parametrize("large", [{"key": bytes(90_000)}, {"headers": [("h", bytes(90_000))]}])
def test_compressed_keys_and_headers_are_unpacked_a_few_megabytes_at_a_time(large):
    data = b"".join(batch(range(at, at + 10), codec=1, **large) for at in range(0, 200, 10))
    records = Fetched(PARTITION, 0, data).take(1000)
    assert 0 < len(records.values) == records.next_offset <= 60
