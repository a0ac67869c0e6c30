"""Hive tables against Hive's own engine and hand-written DuckDB; other layouts, and memory.

In the races every side is warm, and start-up is left out. All read the same files.
The jobs `layouts` and `memory` (ten times the lines) run only if they are named.
"""

import gzip
import logging
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import duckdb
from racing import (
    CACHE,
    PYSTORM,
    Side,
    cached,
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

from hdfs_server import Hdfs  # isort: skip
from hive_client import regex, serde  # isort: skip
from oracles.hive_server import Hive  # isort: skip
from pystorm.sql.hive import HiveSession  # isort: skip
from pystorm.sql.resources import cores, memory_limit  # isort: skip

COLUMNS = "ip STRING, moment STRING, method STRING, path STRING, status INT, size INT, agent STRING"
PATTERN = r'(\S+) \S+ \S+ \[([^\]]+)\] "(\S+) (\S+) [^ "]+" (\d+) (\d+|-) "[^"]*" "([^"]*)"'
TABS = r"ROW FORMAT DELIMITED FIELDS TERMINATED BY '\t'"
JSON = "org.apache.hadoop.hive.serde2.JsonSerDe"
FORMATS = {"regex": regex(PATTERN), "JSON": serde(JSON), "delimited": TABS}
QUERY = "SELECT status, count(*), sum(size) FROM {} GROUP BY status"
REQUESTS = """(SELECT '10.' || hash(i) % 200 || '.' || hash(i, 1) % 250 || '.' || i % 250 AS ip,
    strftime(make_timestamp(1625115773000000 + i * 9000), '%d/%b/%Y:%H:%M:%S +0000') AS moment,
    if(i % 9, 'GET', 'POST') AS method, '/page/' || hash(i, 2) % 5000 || '.html' AS path,
    [200, 200, 200, 302, 404, 500][1 + (hash(i, 3) % 6)::INT] AS status,
    if(status = 302, NULL, hash(i, 4) % 50000)::INT AS size,
    ['curl/8.5.0', 'Mozilla/5.0 (X11; Linux x86_64; rv:120.0) Gecko/20100101 Firefox/120.0',
        'Mozilla/5.0 (iPhone; CPU iPhone OS 17_1 like Mac OS X) Mobile/15E148'][1 + i % 3] AS agent
    FROM range({}, {}) t(i))"""
LINE = """format('{} - - [{}] "{} {} HTTP/1.1" {} {} "http://example.com/" "{}"',
    ip, moment, method, path, status, coalesce(size::VARCHAR, '-'), agent)"""
PLAIN = r"HEADER false, QUOTE '', ESCAPE '', DELIMITER '\t', NULLSTR '\N'"
WRITTEN = {"regex": (LINE, PLAIN), "JSON": ("*", "FORMAT json"), "delimited": ("*", PLAIN)}
_READ = r"header = false, quote = '', escape = '', delim = '\t', auto_detect = false"
# The same pattern, capturing only what the query needs.
_TWO_GROUPS = r'^\S+ \S+ \S+ \[[^\]]+\] "\S+ \S+ [^ "]+" (\d+) (\d+|-) "[^"]*" "[^"]*"$'
BY_HAND = {
    "regex": f"""(SELECT TRY_CAST(g.a AS INT) AS status, TRY_CAST(g.b AS INT) AS size FROM (
        SELECT regexp_extract(line, '{_TWO_GROUPS}', ['a', 'b']) AS g
        FROM read_csv('FILE', columns = {{line: 'TEXT'}}, {_READ})))""",
    "JSON": "read_ndjson('FILE', columns = {status: 'INT', size: 'INT'})",
    "delimited": rf"""read_csv('FILE', nullstr = '\N', {_READ}, columns = {{a: 'TEXT', b: 'TEXT',
        c: 'TEXT', d: 'TEXT', status: 'INT', size: 'INT', e: 'TEXT'}})""",
}


def logs(kind, size, parts=1):
    """A folder with a numbered folder for each part, in which there is one file."""

    def make(folder):
        selected, options = WRITTEN[kind]
        for part in range(parts):
            (folder / str(part)).mkdir(parents=True)
            rows = REQUESTS.format(size * part // parts, size * (part + 1) // parts)
            duckdb.sql(f"COPY (SELECT {selected} FROM {rows}) TO '{folder}/{part}/log' ({options})")

    return cached(f"hive-{kind}-{size}-{parts}", make)


def split_up(size, count, name):
    """The regex log in `count` files. `name` is a format for a file's number."""

    def make(folder):
        lines = (logs("regex", size) / "0/log").read_bytes().splitlines(keepends=True)
        for number in range(count):
            path, data = folder / name.format(number), b"".join(lines[number::count])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(gzip.compress(data, 6) if name.endswith(".gz") else data)

    return cached(f"hive-{size}-{count}-{name.replace('/', '')}", make)


def create(name, kind, folder, partitioned=""):
    return f"""CREATE EXTERNAL TABLE {name} ({COLUMNS}) {partitioned} {FORMATS[kind]}
        LOCATION '{folder}'"""


def answer(size):
    return spelled(duckdb.sql(QUERY.format(REQUESTS.format(0, size))).fetchall())


def spelled(rows):
    return sorted(tuple(map(str, each)) for each in rows)


def timed(name, query, sql, right):
    def once():
        began = time.perf_counter()
        rows = query(sql)
        secs = time.perf_counter() - began
        check(spelled(rows) == right, f"{name} is wrong: {rows}")
        return secs

    return Side(name, once)


def ours(sql):
    with HiveSession() as session:
        return [tuple(each.values()) for each in session.query(sql).to_pylist()]


def by_hand(sql):
    return duckdb.sql(sql).fetchall()


class Hives(ExitStack):
    """A Hive for each core, each with a part of the lines. In local mode one Hive can also run map
    tasks side by side, but then its answers are wrong."""

    def __init__(self, folder):
        super().__init__()
        self.each = [
            self.enter_context(Hive(folder / f"hive{part}", heap="2g", tuned=True))
            for part in range(cores())
        ]
        for setting in [
            "mapreduce.input.fileinputformat.split.maxsize=100000000000",
            "mapreduce.job.reduces=1",
            "mapreduce.task.io.sort.mb=16",
            "io.file.buffer.size=262144",
            "hive.vectorized.execution.enabled=true",
        ]:
            self.run(f"SET {setting}")

    def run(self, sql):
        """PART stands for each one's number. The rows are QUERY's, added up."""
        texts = [sql.replace("PART", str(part)) for part in range(len(self.each))]
        totals = {}
        with ThreadPoolExecutor(len(self.each)) as pool:
            for status, count, size in chain(*pool.map(Hive.run, self.each, texts)):
                counted, summed = totals.get(status, (0, None))
                totals[status] = counted + int(count), int(size) + (summed or 0) if size else summed
        return [(status, *each) for status, each in totals.items()]


def races(size, options, scratch):
    right = answer(size)
    heading()
    with ExitStack() as stack:
        hives = None
        for kind in (kind for kind in FORMATS if wanted(f"race {kind}", options)):
            name, folder = f"{kind.lower()}_log", logs(kind, size, cores())
            ours(create(name, kind, folder))
            own = timed("HiveSession", ours, QUERY.format(name), right)
            source = BY_HAND[kind].replace("FILE", f"{folder}/*/log")
            peers = [timed("DuckDB, by hand", by_hand, QUERY.format(source), right)]
            for side in [own] if options.no_peers else [own, *peers]:
                side.run()
            if kind != "delimited" and not options.no_peers:
                hives = hives or stack.enter_context(Hives(scratch))
                hives.run(create(name, kind, folder / "PART"))
                # A tenth of the lines is enough to have its code compiled.
                hives.run(create(f"warm_{name}", kind, logs(kind, size // 10, cores()) / "PART"))
                hives.run(QUERY.format(f"warm_{name}"))
                peers.append(timed("Hive 4.1, one a core", hives.run, QUERY.format(name), right))
            for peer in peers:
                race(f"Hive: group a {kind} log", size, [own], [peer], options)


def layouts(size, options, scratch):
    right, whole = answer(size), logs("regex", size) / "0"
    files, days = max(2, size // 200), max(2, size // 2000)
    ours(
        f"""{create("one", "regex", whole)};
        {create("small", "regex", split_up(size, files, "{}"))};
        {create("days", "regex", split_up(size, days, "day={}/log"), "PARTITIONED BY (day INT)")};
        MSCK REPAIR TABLE days;
        {create("gz1", "regex", split_up(size, 1, "{}.gz"))};
        {create("gz8", "regex", split_up(size, 8, "{}.gz"))};
        CREATE TABLE plain ({COLUMNS});
        CREATE TABLE parts (status INT, size INT) PARTITIONED BY (part INT)"""
    )
    script = """(SELECT TRANSFORM(status, size, ip) USING 'cat'
        AS status INT, size INT, ip STRING FROM one) s"""
    jobs = {
        "One file": QUERY.format("one"),
        f"{files:,} files": QUERY.format("small"),
        f"{days:,} partitions": QUERY.format("days"),
        "One .gz file": QUERY.format("gz1"),
        "Eight .gz files": QUERY.format("gz8"),
        "Through a script": QUERY.format(script),
        "Copied to a table first": f"""INSERT OVERWRITE TABLE plain SELECT * FROM one;
            {QUERY.format("plain")}""",
        "Copied to 1,000 partitions first": f"""INSERT OVERWRITE TABLE parts
            SELECT status, size, coalesce(size, 0) % 1000 FROM one; {QUERY.format("parts")}""",
    }
    with ExitStack() as stack:
        if not options.no_peers:
            stack.callback((hdfs := Hdfs(scratch)).stop)
            ours(create("remote", "regex", f"{hdfs.start().url}/logs"))
            ours(f"LOAD DATA LOCAL INPATH '{whole}' INTO TABLE remote")
            jobs["On HDFS"] = QUERY.format("remote")
        secs = interleave(
            [timed(job, ours, sql, right) for job, sql in jobs.items()], options.repeat
        )
    heading("Hive: group a regex log", "Lines", "A second")
    for job, each in secs.items():
        row(job, size, int(round(size / each, -3)))


def memory(size, scratch):
    heading("Hive: memory", "Lines", "Peak MB", "`sql.memory.limit`, MB")
    whole = logs("regex", size, cores())
    (folder := scratch / "tenfold").mkdir()
    for number in range(10):
        (folder / str(number)).symlink_to(whole)
    counted = "SELECT sum(n) FROM (SELECT count(*) n FROM t GROUP BY {}) s"
    for job, keys, place, lines in [
        ("Group by status", "status", folder, 10 * size),
        ("Group by nearly distinct keys", "ip, moment, path, agent", whole, size),
    ]:
        script = f"{create('t', 'regex', place)}; {counted.format(keys)}"
        done = run([*PYSTORM, "hive", "--format", "csv", "-e", script])
        check(str(lines) in done.output.splitlines(), done.output)
        row(job, lines, int(done.peak_mb), limit := memory_limit({}) >> 20)
        check(done.peak_mb < limit + 250 * cores(), "That is above the cap in docs/hive.md.")


def main():
    options = parser(__doc__).parse_args()
    size = int(10_000_000 * options.scale)
    CACHE.mkdir(parents=True, exist_ok=True)
    logging.getLogger("pystorm.sql").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="hive-", dir=CACHE) as folder:
        scratch = Path(folder)
        os.environ["PYSTORM_HOME"] = str(scratch / "home")
        if any(wanted(f"race {kind}", options) for kind in FORMATS):
            races(size, options, scratch)
        if named("layouts", options):
            layouts(size // 5, options, scratch)
        if named("memory", options):
            memory(size, scratch)


if __name__ == "__main__":
    main()
