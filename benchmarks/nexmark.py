"""Nexmark as Storm SQL and as Flink SQL: the same queries, from JSON files to JSON files.

python benchmarks/nexmark.py [QUERY ...] [--scale 1] [--repeat 3] [--no-peers]

Both have two tasks to a step, are exactly-once and take a checkpoint each second. The clock runs
from when the job is running to its last commit, and Flink's JVM is warm. The time of our whole
command, with its processes' start and end, is shown too.
Each result is compared with that of plain DuckDB.
"""

import re
import subprocess
import tempfile
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean, median

import duckdb
import racing
from nexmark_data import COLUMNS, QUERIES, generate

from maven import jars

SIZE = 2_000_000
FLINK = "clients connector-files table-api-java-bridge table-planner-loader table-runtime json"
WATERMARK = "WATERMARK FOR TS AS TS - INTERVAL '4' SECOND"
_WINDOWS = re.compile(r"TABLE\((\w+)\(TABLE (\w+), DESCRIPTOR\(TS\), INTERVAL '(\d+)'[^)]*\)\)")


def script(query, data, out, table):
    tables = [table(name, f"{COLUMNS[name]}, {WATERMARK}", data / name) for name in query.tables]
    return ";\n".join(
        [*tables, table("OUTCOME", query.result, out), f"INSERT INTO OUTCOME {query.sql}"]
    )


def our_table(name, columns, folder):
    return f"CREATE EXTERNAL TABLE {name} ({columns}) LOCATION 'file://{folder}' PARALLELISM 2"


def flink_table(name, columns, folder):
    columns = columns.replace("TIMESTAMP", "TIMESTAMP(3)")
    options = f"'connector' = 'filesystem', 'path' = 'file://{folder}', 'format' = 'json'"
    return f"CREATE TABLE {name} ({columns}) WITH ({options})"


def digest(sql, **folders):
    """The number of a query's rows and a hash of them, over `name=(columns, folder)` of JSON."""
    with duckdb.connect() as database:
        for name, (columns, folder) in folders.items():
            types = dict(re.findall(r"(\w+) (\w+(?:\(.*?\))?)", columns))
            files = [str(path) for path in folder.iterdir() if path.name[0] not in "._"]
            database.read_json(files, columns=types, format="newline_delimited").create_view(name)
        counted = f"SELECT count(*), sum(hash(*COLUMNS(*))) FROM ({sql})"
        return database.execute(counted).fetchone()


@cache
def expected(query, data):
    def windows(match):
        _, table, slide = match.groups()
        start = f"time_bucket(INTERVAL {slide} SECOND, TS) - to_seconds(back)"
        return (
            f"(SELECT *, {start} AS window_start, window_start + INTERVAL 10 SECOND AS window_end, "
            f"window_end - INTERVAL 1 MILLISECOND AS window_time "
            f"FROM {table}, range(0, 10, {slide}) steps(back))"
        )

    tables = {name: (COLUMNS[name], data / name) for name in query.tables}
    return digest(_WINDOWS.sub(windows, query.sql), **tables)


def attempt(query, data, table, execute):
    with tempfile.TemporaryDirectory(prefix="pystorm-bench-") as scratch:
        path, out = Path(scratch, "query.sql"), Path(scratch, "out")
        path.write_text(script(query, data, out, table))
        secs = execute(path)
        found, wanted = digest("FROM outcome", outcome=(query.result, out)), expected(query, data)
        racing.check(found == wanted, f"{table.__name__} has {found}, and should have {wanted}.")
    return secs


def on_pystorm(runs, path):
    command = [*racing.PYSTORM, "local", racing.HERE / "nexmark_job.py"]
    runs.append(racing.run(command, env={"BENCH_SCRIPT": path}))
    return runs[-1].secs


def on_flink(jvm, path):
    print(path, file=jvm.stdin, flush=True)
    line = next((line for line in jvm.stdout if line.startswith("BENCH ")), None)
    racing.check(line, "Flink has failed.")
    return float(line.split()[1])


def start_flink(stack, queries, size):
    path = jars(*(f"org.apache.flink:flink-{name}:2.2.0" for name in FLINK.split()))
    command = [*racing.JAVA, "-cp", f"{path}/*", racing.HERE / "peers/FlinkSql.java"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    execute = partial(on_flink, stack.enter_context(subprocess.Popen(command, **pipes)))
    for query in queries:
        attempt(query, generate(size // 10), flink_table, execute)
    return execute


def main():
    options = racing.parser(__doc__).parse_args()
    size, ratios = int(SIZE * options.scale), []
    queries = {name: query for name, query in QUERIES.items() if racing.wanted(name, options)}
    data = generate(size)
    with ExitStack() as stack:
        flink = None if options.no_peers else start_flink(stack, queries.values(), size)
        racing.heading(
            "Query", "Rows", "pystorm, s", "Whole, s", "Peak MB", "Flink 2.2, s", "Ratio"
        )
        for name, query in queries.items():
            runs = []
            ways = {
                "pystorm": (our_table, partial(on_pystorm, runs)),
                "Flink": (flink_table, flink),
            }
            sides = [
                racing.Side(n, partial(attempt, query, data, *w)) for n, w in ways.items() if w[1]
            ]
            ours, *theirs = racing.interleave(sides, options.repeat).values()
            ratios += [secs / ours for secs in theirs]
            beside = (f"{theirs[0]:.2f}", f"{ratios[-1]:.2f}") if theirs else ("", "")
            whole = median(run.ended - run.launched for run in runs)
            peak = round(max(run.peak_mb for run in runs))
            racing.row(name, size, f"{ours:.2f}", f"{whole:.2f}", peak, *beside)
    if ratios:
        print(f"\nGeometric mean: {geometric_mean(ratios):.2f}; lowest: {min(ratios):.2f}")


if __name__ == "__main__":
    main()
