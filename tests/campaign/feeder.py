"""Writes seeded records to the job's input, and tells when a job has got through them."""

import itertools
import random
import threading
from contextlib import suppress

from aiokafka.errors import KafkaError

_TICK_SECS = 0.5
_PRODUCER = {"compression_type": "zstd", "max_batch_size": 1 << 19}


class Feeder:
    """A write may fail half-way, so the topic itself is the record of what went in."""

    def __init__(self, broker, seed, rate):
        self.broker, self.rate = broker, rate
        self._rng, self._numbers = random.Random(seed), itertools.count()
        self._stopping, self._thread = threading.Event(), threading.Thread(target=self._run)
        self._thread.daemon = True
        for topic, partitions in {"input": 4, "exact": 2, "acked": 2}.items():
            broker.topic(partitions, topic)

    def start(self):
        self._thread.start()

    def stop(self):
        self._stopping.set()
        self._thread.join()

    def write(self, count, kind=None, width=0):
        records = [
            {
                "key": f"k{self._rng.randrange(500)}",
                "value": f"{kind or self._kind()}-{next(self._numbers)}".ljust(width),
            }
            for _ in range(count)
        ]
        self.broker.write("input", records, client=_PRODUCER)

    def target(self):
        """A test of whether a mode's job has committed all that has been written by now."""
        ends = self.broker.ends("input")

        def reached(mode):
            done = self.broker.committed(mode)
            return all(done.get(partition, 0) >= end for partition, end in ends.items())

        return reached

    def _kind(self):
        return "bad" if self._rng.random() < 0.001 else "ok"

    def _run(self):
        while not self._stopping.wait(_TICK_SECS):
            with suppress(KafkaError):
                self.write(round(self.rate * _TICK_SECS))
