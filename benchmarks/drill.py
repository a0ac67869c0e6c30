"""`pystorm drill` against a bare aiokafka and msgspec loop, its memory, and its launch.

Every time is of a whole command, from launch to exit. The job `memory` reads ten times as much,
and runs only if it is named.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from broker import running_broker
from racing import (
    CACHE,
    HERE,
    PYSTORM,
    Side,
    check,
    heading,
    interleave,
    named,
    parser,
    race,
    row,
    run,
    wanted,
)

PARTITIONS, PAGES, DIFFERENT = 4, 11, 100_003
QUERIES = {
    "count": "SELECT count(*) FROM {}",
    "group-by": "SELECT pageName, count(*) FROM {} GROUP BY pageName",
}


def click(number):
    fields = {
        "userID": f"user-{number * 7919 % DIFFERENT}",
        "sessionID": f"{number * 2654435761 % 2**32:08x}",
        "pageName": f"page-{number % PAGES}",
        "refferalUrl": ["bing", "yahoo", "yelp", "google"][number % 4],
        "ipAddress": f"192.0.2.{number % 251}",
        "userAgent": "Mozilla/5.0 (X11; Linux x86_64)",
        "client_ts": 1509926023000 + number,
    }
    return json.dumps(fields, separators=(",", ":")).encode()


def load(broker, size):
    clicks = list(map(click, range(min(size, DIFFERENT))))
    records = ((n % PARTITIONS, None, clicks[n % DIFFERENT]) for n in range(size))
    return f"kafka.`{broker.load(records, PARTITIONS)}`"


def drill(sql, *more):
    return [*PYSTORM, "drill", "--format", "csv", "-e", sql, *more]


def timed(name, command, is_right):
    def once():
        began = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True)
        secs = time.perf_counter() - began
        check(not done.returncode, f"{name} failed:\n{done.stderr}")
        check(is_right(done.stdout.splitlines()), f"{name} is wrong:\n{done.stdout[:2000]}")
        return secs

    return Side(name, once)


def races(servers, table, size, options):
    pages = Counter(f"page-{n % DIFFERENT % PAGES}" for n in range(size))
    answers = {"count": [str(size)], "group-by": sorted(f"{k},{n}" for k, n in pages.items())}
    heading()
    for job, sql in QUERIES.items():
        right = answers[job]
        ours = timed(
            "pystorm drill", drill(sql.format(table)), lambda x, r=right: sorted(x[1:]) == r
        )
        loop = [sys.executable, HERE / "peers/drill_loop.py", servers, table[7:-1], job]
        peer = timed("aiokafka and msgspec loop", loop, lambda x, r=right: sorted(x) == r)
        race(f"Drill {job}", size, [ours], [peer], options)
    print()


def launches(large, small, size, options):
    sides = [
        timed(
            "drill: count 1,000 messages",
            drill(QUERIES["count"].format(small)),
            lambda x: x[1:] == ["1000"],
        ),
        timed(
            f"drill: LIMIT 10 of {size:,} messages",
            drill(f"SELECT * FROM {large} LIMIT 10"),
            lambda x: len(x) == 11,
        ),
    ]
    folder = Path(os.environ["PYSTORM_HOME"], "lines")
    folder.mkdir()
    (folder / "part").write_text("line\n" * 1000)
    hive = [*PYSTORM, "hive", "--format", "csv", "-e"]
    subprocess.run([*hive, f"CREATE EXTERNAL TABLE t (a STRING) LOCATION '{folder}'"], check=True)
    sides.append(
        timed(
            "hive: count 1,000 lines",
            [*hive, "SELECT count(*) FROM t"],
            lambda x: x[1:] == ["1000"],
        )
    )
    heading("From launch to exit", "Seconds")
    for name, secs in interleave(sides, 3 * options.repeat).items():
        row(name, f"{secs:.2f}")
    print()


def memory(table, size):
    """A group for each message: at full size, far more than the limit."""
    groups = "GROUP BY sessionID, userID, kafkaPartitionId, kafkaMsgOffset"
    sql = f"SELECT count(*), sum(n) FROM (SELECT count(*) AS n FROM {table} {groups})"
    heading(
        "Drill, a group for each message", "sql.memory.limit", "Seconds", "Peak MB, all processes"
    )
    done = run(
        drill(sql, "-c", "sql.memory.limit=1GB"), env={"PYSTORM_HOME": os.environ["PYSTORM_HOME"]}
    )
    check(done.output.split()[-1] == f"{size},{size}", done.output)
    row(size, "1GB", f"{done.ended - done.launched:.1f}", round(done.peak_mb))
    check(done.peak_mb < 1024 + 250 * psutil.cpu_count(), "That is above the cap in docs/drill.md.")


def main():
    options = parser(__doc__).parse_args()
    size = int(5_000_000 * options.scale)
    with running_broker() as broker, tempfile.TemporaryDirectory() as home:
        os.environ |= {"PYSTORM_HOME": home, "PYTHONPYCACHEPREFIX": str(CACHE / "bytecode")}
        plugin = {"type": "kafka", "kafkaConsumerProps": {"bootstrap.servers": broker.servers}}
        Path(home, "storage").mkdir()
        Path(home, "storage/kafka.json").write_text(json.dumps(plugin))
        if wanted("race", options) or wanted("launch", options):
            table = load(broker, size)
        if wanted("race", options):
            races(broker.servers, table, size, options)
        if wanted("launch", options):
            launches(table, load(broker, 1000), size, options)
        if named("memory", options):
            memory(load(broker, 10 * size), 10 * size)


if __name__ == "__main__":
    main()
