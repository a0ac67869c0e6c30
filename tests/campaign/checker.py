"""Compares what the job wrote with what its input should give, using none of the sinks' code."""

import json
import sqlite3
from collections import Counter
from contextlib import closing


class BrokenPromise(AssertionError):
    pass


def promise(kept, otherwise):
    if not kept:
        raise BrokenPromise(otherwise)


def expect(mode, records):
    """The rows and the dead letters that these `(key, value)` pairs make."""
    counts, rows, bad = Counter(), [], []
    for key, value in records:
        if value.startswith("bad"):
            bad.append(value)
        else:
            counts[key] += mode == "exact"
            rows.append((key, f"{counts[key]} {value}"))
    return rows, bad


def read_topic(broker, topic):
    return [(each.key.decode(), each.value.decode().rstrip()) for each in broker.read(topic)]


def read_outputs(mode, broker, folder):
    files = [path for path in (folder / mode).iterdir() if path.name[0] not in "._"]
    lines = [line for path in files for line in path.read_text().splitlines()]
    with closing(sqlite3.connect(folder / f"{mode}.db")) as database:
        rows = database.execute("SELECT key, value FROM rows").fetchall()
    return {
        "Kafka": read_topic(broker, mode),
        "files": [tuple(json.loads(line).values()) for line in lines],
        "the database": rows,
    }


def values_of(letters):
    """A rejected tuple's value is the one that starts with `bad`, whichever component had it."""
    found = ([each for each in letter["values"] if str(each)[:3] == "bad"] for letter in letters)
    return [each[0] if each else str(letter) for each, letter in zip(found, letters, strict=True)]


def compare(mode, place, expected, found):
    """Returns the number of repeats, which only acked mode may have."""
    expected, found = Counter(expected), Counter(found)
    repeated = found - expected
    for fault, rows in {
        "lost": expected - found,
        "invented": found.keys() - expected.keys(),
        "repeated": repeated if mode == "exact" else (),
    }.items():
        promise(not rows, f"{mode}: {len(rows)} {fault} in {place}, such as {sorted(rows)[:3]}")
    return repeated.total()


def check(mode, records, outputs, letters):
    rows, bad = expect(mode, records)
    compare(mode, "dead letters", bad, values_of(letters))
    return {place: compare(mode, place, rows, found) for place, found in outputs.items()}
