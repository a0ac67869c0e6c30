"""How a benchmark tells its runner when the clock starts and ends."""

import json
import time


def report(**figures):
    print("BENCH", json.dumps(figures), flush=True)


def mark(moment):
    report(**{moment: time.time()})
