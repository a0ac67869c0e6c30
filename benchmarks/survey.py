"""Many kinds of job, exactly once, each beside a bare loop that does the same work in one process.

The loop keeps nothing safe and uses one core. The cost is the CPU time of all workers, less that
of a run with two records, so its last column shows where the engine adds most.
"""

import json
import logging
import re
import resource
import sqlite3
import tempfile
import time
from collections import Counter, defaultdict
from datetime import datetime
from functools import partial
from pathlib import Path
from statistics import median

import msgspec
import racing
import samples
from samples import lines_in, rows_in

from pystorm import EventTime, LocalCluster
from pystorm.connectors.database import DatabaseSink
from pystorm.connectors.files import FileSink, FileSpout
from pystorm.streams import StreamBuilder
from pystorm.windows import Session, Sliding, Tumbling

JOBS = {}
LOG = re.compile(r'(\S+) \S+ \S+ \[([^]]+)\] "(\S+) (\S+) [^"]*" (\d+) (\d+)')
WORD = re.compile(r"\w+")
loads, dumps = msgspec.json.decode, msgspec.json.encode


def job(name, lines, size, loop, **settings):
    """`loop(folder)` gives the rows that `build(streams, folder)` must give too."""

    def register(build):
        JOBS[name] = size, (lines, loop, build), settings
        return build

    return register


def count_words(folder):
    return Counter(word for line in lines_in(folder) for word in WORD.findall(line.lower())).items()


@job("Words of prose, 8 workers", samples.prose, 1_000_000, count_words, workers=8, tasks=8)
@job("Words of prose, 32 tasks", samples.prose, 1_000_000, count_words, tasks=32)
@job("Words of prose, 1 worker", samples.prose, 1_000_000, count_words, workers=1, tasks=1)
@job("Words of prose", samples.prose, 1_000_000, count_words)
def words(streams, folder):
    found = streams.new_stream(FileSpout(folder)).map(str.lower).flat_map(WORD.findall)
    return found.key_by(str).count().final()


def count_lines(folder):
    return Counter(line[:-1] for line in lines_in(folder)).items()


@job("Count of unique keys", samples.unique, 2_000_000, count_lines)
@job("Count with one hot key", samples.hot, 5_000_000, count_lines)
def lines(streams, folder):
    return streams.new_stream(FileSpout(folder)).key_by(str).count().final()


def sum_bytes(folder):
    totals = defaultdict(int)
    for line in lines_in(folder):
        found = LOG.match(line)
        totals[found[1]] += int(found[6])
    return totals.items()


@job("Bytes by client, from an access log", samples.access_log, 1_000_000, sum_bytes)
def log(streams, folder):
    found = streams.new_stream(FileSpout(folder)).map(LOG.match)
    return found.key_by(lambda each: each[1]).sum(lambda each: int(each[6])).final()


def keep_half(folder):
    return [list(row.values()) for row in map(loads, lines_in(folder)) if row["f0"] < 0.5]


@job("Filter of JSON with 60 fields", samples.wide, 200_000, keep_half)
def wide(streams, folder):
    return streams.new_stream(FileSpout(folder, format="jsonl")).filter(lambda row: row.f0 < 0.5)


def order_lines(id, buyer, items):
    return [[id, buyer["address"]["city"], each] for each in items]


def flatten(folder):
    return [[line] for order in map(loads, lines_in(folder)) for line in order_lines(**order)]


@job("Flattening nested JSON", samples.nested, 400_000, flatten)
def nested(streams, folder):
    return streams.new_stream(FileSpout(folder, format="jsonl")).flat_map(
        lambda order: order_lines(*order)
    )


def clicks(streams, folder):
    return streams.new_stream(FileSpout(folder, format="csv"), EventTime("at", idle=None))


def timed(folder):
    return (
        (user, page, datetime.fromisoformat(at).timestamp()) for user, page, at in rows_in(folder)
    )


def count_windows(size, slide, folder):
    cells, windows = Counter((page, at // slide) for _, page, at in timed(folder)), Counter()
    for (page, cell), count in cells.items():
        for back in range(size // slide):
            windows[page, (cell - back) * slide] += count
    return [(page, start, start + size, count) for (page, start), count in windows.items()]


@job("Tumbling windows of CSV", samples.clicks, 1_000_000, partial(count_windows, 60, 60))
def tumbling(streams, folder):
    return clicks(streams, folder).key_by(lambda click: click.page).window(Tumbling(60)).count()


@job("Sliding windows of CSV", samples.clicks, 500_000, partial(count_windows, 600, 60))
def sliding(streams, folder):
    return clicks(streams, folder).key_by(lambda click: click.page).window(Sliding(600, 60)).count()


def count_sessions(folder):
    sessions = defaultdict(list)
    for user, _, at in sorted(timed(folder), key=lambda click: click[2]):
        if (own := sessions[user]) and at < own[-1][2]:
            own[-1][2:] = at + 30, own[-1][3] + 1
        else:
            own.append([user, at, at + 30, 1])
    return [session for own in sessions.values() for session in own]


@job("Sessions of CSV", samples.clicks, 500_000, count_sessions)
def sessions(streams, folder):
    return clicks(streams, folder).key_by(lambda click: click.user).window(Session(30)).count()


def insert(folder):
    with tempfile.TemporaryDirectory() as own, sqlite3.connect(f"{own}/db") as database:
        database.execute("CREATE TABLE t (user, page, at)")
        database.executemany("INSERT INTO t VALUES (?, ?, ?)", rows := list(rows_in(folder)))
    return rows


@job("CSV into SQLite", samples.clicks, 1_000_000, insert, database=True)
def table(streams, folder):
    return streams.new_stream(FileSpout(folder, format="csv"))


def children_secs():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def run(build, folder, workers, tasks, database):
    """Its rows, its seconds, and its workers' seconds of CPU."""
    with tempfile.TemporaryDirectory() as own:
        streams, before = StreamBuilder(tasks), children_secs()
        build(streams, folder).to(
            DatabaseSink(f"{own}/db", "t") if database else FileSink(f"{own}/out")
        )
        config = {"topology.workers": workers, "storm.state.url": f"{own}/state"}
        with LocalCluster(processes=True) as cluster:
            began = time.monotonic()
            cluster.submit("survey", streams.build(), config)
            cluster.wait("survey")
            secs = time.monotonic() - began
        if database:
            rows = sqlite3.connect(f"{own}/db").execute("SELECT * FROM t").fetchall()
        else:
            files = Path(own).glob("out/part-*")
            rows = [
                loads(line).values() for each in files for line in each.read_bytes().splitlines()
            ]
        return rows, secs, children_secs() - before


def as_compared(rows):
    return Counter(json.dumps([float(v) if type(v) is int else v for v in row]) for row in rows)


def measure(lines, loop, build, size, workers=2, tasks=2, database=False):
    folder = samples.sample(lines, size)
    began = time.process_time()
    expected = loop(folder)
    if not database:
        with tempfile.TemporaryFile() as file:
            file.writelines(dumps(row) + b"\n" for row in expected)
    bare = time.process_time() - began
    _, least_secs, least = run(build, samples.sample(lines, 2), workers, tasks, database)
    rows, secs, cost = run(build, folder, workers, tasks, database)
    racing.check(as_compared(rows) == as_compared(expected))
    return least_secs, secs, max(cost - least, 0), bare


if __name__ == "__main__":
    options = racing.parser(__doc__).parse_args()
    logging.disable()
    racing.heading(
        "Job", "Records", "Two records, s", "All, s", "CPU a record, µs", "Bare loop, µs", "Times"
    )
    for name, (size, parts, settings) in JOBS.items():
        if racing.wanted(name, options):
            size = round(size * options.scale)
            runs = [measure(*parts, size, **settings) for _ in range(options.repeat)]
            *secs, cost, bare = map(median, zip(*runs, strict=True))
            figures = *secs, cost / size * 1e6, bare / size * 1e6, cost / bare
            racing.row(name, size, *(f"{each:.2f}" for each in figures))
