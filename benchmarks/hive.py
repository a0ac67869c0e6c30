"""Hive tables against Hive's own engine and hand-written DuckDB; other layouts, and memory.

In the races every side is warm, and start-up is left out. All read the same files.
"""

import gzip
import logging
import os
import tempfile
import time
from contextlib import ExitStack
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
    parser,
    race,
    row,
    run,
    wanted,
)

from hdfs_server import Hdfs  # isort: skip
from hive_client import JSON, regex, serde  # isort: skip
from oracles.hive_server import Hive  # isort: skip
from pystorm.sql.hive import HiveSession  # isort: skip
from pystorm.sql.resources import cores, memory_limit  # isort: skip

COLUMNS = "ip STRING, moment STRING, method STRING, path STRING, status INT, size INT, agent STRING"
PATTERN = r'(\S+) \S+ \S+ \[([^\]]+)\] "(\S+) (\S+) [^ "]+" (\d+) (\d+|-) "[^"]*" "([^"]*)"'
TABS = r"ROW FORMAT DELIMITED FIELDS TERMINATED BY '\t'"
FORMATS = {"regex": regex(PATTERN), "JSON": serde(JSON), "delimited": TABS}
QUERY = "SELECT status, count(*), sum(size) FROM {} GROUP BY status"
REQUESTS = """(SELECT '10.' || hash(i) % 200 || '.' || hash(i, 1) % 250 || '.' || i % 250 AS ip,
    strftime(make_timestamp(1625115773000000 + i * 9000), '%d/%b/%Y:%H:%M:%S +0000') AS moment,
    if(i % 9, 'GET', 'POST') AS method, '/page/' || hash(i, 2) % 5000 || '.html' AS path,
    [200, 200, 200, 302, 404, 500][1 + (hash(i, 3) % 6)::INT] AS status,
    if(status = 302, NULL, hash(i, 4) % 50000)::INT AS size,
    ['curl/8.5.0', 'Mozilla/5.0 (X11; Linux x86_64; rv:120.0) Gecko/20100101 Firefox/120.0',
        'Mozilla/5.0 (iPhone; CPU iPhone OS 17_1 like Mac OS X) Mobile/15E148'][1 + i % 3] AS agent
    FROM range({}) t(i))"""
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


def logs(kind, size):
    """A folder with one file."""

    def make(folder):
        folder.mkdir()
        selected, options = WRITTEN[kind]
        duckdb.sql(
            f"COPY (SELECT {selected} FROM {REQUESTS.format(size)}) TO '{folder}/log' ({options})"
        )

    return cached(f"hive-{kind}-{size}", make)


def split_up(size, count, name):
    """The regex log in `count` files. `name` is a format for a file's number."""

    def make(folder):
        lines = (logs("regex", size) / "log").read_bytes().splitlines(keepends=True)
        for number in range(count):
            path, data = folder / name.format(number), b"".join(lines[number::count])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(gzip.compress(data, 6) if name.endswith(".gz") else data)

    return cached(f"hive-{size}-{count}-{name.replace('/', '')}", make)


def create(name, kind, folder, partitioned=""):
    return f"""CREATE EXTERNAL TABLE {name} ({COLUMNS}) {partitioned} {FORMATS[kind]}
        LOCATION '{folder}'"""


def answer(size):
    return spelled(duckdb.sql(QUERY.format(REQUESTS.format(size))).fetchall())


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


def start_hive(folder):
    hive = Hive(folder, heap="3g", tuned=True)
    for setting in [
        f"mapreduce.local.map.tasks.maximum={cores()}",
        "mapreduce.input.fileinputformat.split.maxsize=134217728",
        "mapreduce.job.reduces=1",
        "mapreduce.task.io.sort.mb=16",
        "io.file.buffer.size=262144",
        "hive.vectorized.execution.enabled=true",
    ]:
        hive.run(f"SET {setting}")
    return hive


def races(size, options, scratch):
    right = answer(size)
    heading()
    with ExitStack() as stack:
        hive = None
        for kind in (kind for kind in FORMATS if wanted(f"race {kind}", options)):
            folder, sql = logs(kind, size), QUERY.format(kind.lower() + "_log")
            ours(definition := create(kind.lower() + "_log", kind, folder))
            own = timed("HiveSession", ours, sql, right)
            source = BY_HAND[kind].replace("FILE", f"{folder}/log")
            peers = [timed("DuckDB, by hand", by_hand, QUERY.format(source), right)]
            if kind != "delimited" and not options.no_peers:
                hive = hive or stack.enter_context(start_hive(scratch / "hive"))
                hive.run(definition)
                peers.append(timed("Hive 4.1, local", hive.run, sql, right))
            for side in [own] if options.no_peers else [own, *peers]:
                side.run()
            for peer in peers:
                race(f"Hive: group a {kind} log", size, [own], [peer], options)


def layouts(size, options, scratch):
    right, whole = answer(size), logs("regex", size)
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
    (folder := scratch / "tenfold").mkdir()
    for number in range(10):
        (folder / str(number)).symlink_to(logs("regex", size) / "log")
    counted = "SELECT sum(n) FROM (SELECT count(*) n FROM t GROUP BY {}) s"
    for job, keys, place, lines in [
        ("Group by status", "status", folder, 10 * size),
        ("Group by nearly distinct keys", "ip, moment, path, agent", logs("regex", size), size),
    ]:
        script = f"{create('t', 'regex', place)}; {counted.format(keys)}"
        done = run([*PYSTORM, "hive", "--format", "csv", "-e", script])
        check(str(lines) in done.output.splitlines(), done.output)
        row(job, lines, int(done.peak_mb), memory_limit({}) >> 20)


def main():
    options = parser(__doc__).parse_args()
    size = int(10_000_000 * options.scale)
    CACHE.mkdir(parents=True, exist_ok=True)
    logging.getLogger("pystorm.sql").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="hive-", dir=CACHE) as folder:
        scratch = Path(folder)
        os.environ["PYSTORM_HOME"] = str(scratch / "home")
        parts = {
            " ".join(f"race {kind}" for kind in FORMATS): lambda: races(size, options, scratch),
            "layouts": lambda: layouts(size // 5, options, scratch),
            "memory": lambda: memory(size, scratch),
        }
        for name, part in parts.items():
            if wanted(name, options):
                part()
                print()


if __name__ == "__main__":
    main()
