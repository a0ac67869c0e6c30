"""For the Python peers, which run in environments of their own."""

import functools
import gc
import json
import os
import time
from pathlib import Path

SETTINGS = {name[6:].lower(): value for name, value in os.environ.items() if name[:6] == "BENCH_"}
# Without the first, librdkafka rests for a second whenever its queue is full.
READING = {"fetch.queue.backoff.ms": "10", "enable.metrics.push": "false"}
WRITING = {
    "acks": "all",
    "linger.ms": "20",
    "queue.buffering.max.messages": "1000000",
    "enable.metrics.push": "false",
}


@functools.cache
def mark(moment):
    print(f"\nBENCH {json.dumps({moment: time.time()})}\n", end="", flush=True)


def save_counts(counts):
    draft = Path(f"counts-{os.getpid()}")
    draft.write_text("".join(f"{word} {count}\n" for word, count in counts))
    draft.rename(SETTINGS["output"] / draft)


def in_processes(count, work):
    """Call `work(index)` in each."""
    gc.disable()
    for index in range(1, count):
        if not os.fork():
            work(index)
            os._exit(0)
    work(0)
    if any(os.wait()[1] for _ in range(1, count)):
        raise SystemExit("A process has failed.")
