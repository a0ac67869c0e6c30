"""Times pages and API calls over HTTP, with 100 topologies and 5,000 executors.

Nimbus and `pystorm ui` are real, each in its own process. The 25 supervisors are simulated: they
report twice a second, as real ones do. Exits with 1 if any answer takes 200 ms.
"""

import http.client
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import msgspec
from racing import heading, row

from pystorm import Bolt, Spout, TopologyBuilder
from pystorm.cluster.client import Client
from pystorm.cluster.control import draft_record
from pystorm.cluster.keys import Keys, store_secret
from pystorm.cluster.log_folder import LogFolder
from pystorm.cluster.messages import Observation, TaskStats, WorkerStatus
from pystorm.cluster.records import SupervisorRecord
from pystorm.cluster.rpc import Server
from pystorm.cluster.store import EmbeddedStore
from pystorm.cluster.tables import Tables
from pystorm.topology.metrics import Histogram
from pystorm_nimbus.daemon import Nimbus

HOST = "127.0.0.1"
LIMIT_MS = 200
SECS = 30
REPORT_SECS = 0.5
PATHS = [
    "/",
    "/topology/t0",
    "/topology/t0/component?id=c1",
    "/supervisors",
    "/api/v1/cluster/summary",
    "/api/v1/topology/summary",
    "/api/v1/topology/t0?window=600",
    "/api/v1/topology/t0/component/c1",
    "/api/v1/topology/t0/metrics",
    "/metrics",
    "/logs/file?host=s0&file=supervisor.log",
    "/logs/file?host=s0&file=supervisor.log.1",
]
LINE = b"INFO A line of a log".ljust(127, b".") + b"\n"
LOGS = {"supervisor.log": 1, "supervisor.log.1": 1024}
"""In MiB."""


class Start(Spout):
    outputs = ["value"]

    def next_tuple(self):
        pass


class Step(Bolt):
    outputs = ["value"]

    def process(self, tup):
        pass


def run_nimbus(home, port, placed):
    store, keys = EmbeddedStore(), Keys()
    logs = Server(keys, HOST, [0])
    threading.Thread(target=logs.serve, args=[LogFolder(home)], daemon=True).start()
    tables = Tables(store)
    for n in range(25):
        slots = tuple(range(20_000 + 4 * n, 20_004 + 4 * n))
        record = SupervisorRecord(f"s{n}", HOST, slots, f"{HOST}:{logs.port}")
        store.commit(tables.supervisors.put(record.id, record))
    nimbus = Nimbus({"nimbus.thrift.port": port, "storm.local.hostname": HOST}, store, keys)
    builder = TopologyBuilder()
    builder.set_spout("c0", Start(), 10)
    for n in range(4):
        builder.set_bolt(f"c{n + 1}", Step(), 10).shuffle_grouping(f"c{n}")
    with Client({"nimbus.seeds": [nimbus.address]}, None) as client:
        for n in range(100):
            draft = draft_record(f"t{n}", builder.create_topology(), False, None, ())
            client.call("ship", draft=draft, bundle=b"", replicas=1, note="", replace=None)
    placed.put(list(tables.assigned().values()))
    threading.Event().wait()


def report(address, assigned):
    latency, began = Histogram({n / 1000: 1 for n in range(60)}), time.monotonic()
    with Client({"nimbus.seeds": [address]}, None) as client:
        while True:
            secs, reports = time.monotonic() - began, {}
            for record, assignment in assigned:
                [place], done = assignment.workers, int(secs * 1000)
                stats = TaskStats(0, done, done, done, done, secs=secs, latency=latency)
                tasks = [
                    msgspec.structs.replace(stats, task=id, origin=(each.id, id - each.first_task))
                    for id, each in record.plan.owners.items()
                ]
                status = WorkerStatus(1, 0, 0, True, False, False, None, tasks)
                seen = Observation({place.id: status}, {place.id: 1})
                reports.setdefault(place.slot.supervisor, {})[record.id] = seen
            for supervisor, seen in reports.items():
                client.call("report", supervisor=supervisor, seen=seen, urgent=False)
            time.sleep(-(time.monotonic() - began) % REPORT_SECS)


def measure(port):
    def get(path):
        with closing(http.client.HTTPConnection(HOST, port)) as connection:
            began = time.perf_counter()
            connection.request("GET", path, headers=headers)
            answer = connection.getresponse()
            text = answer.read().decode()
            assert answer.status == 200, (path, text)
            return text, (time.perf_counter() - began) * 1000

    headers, times = {"Authorization": f"Bearer {Keys().token()}"}, {path: [] for path in PATHS}
    while True:
        with suppress(ConnectionError):
            if "All is well" in get("/")[0]:
                break
        time.sleep(0.2)
    assert '"executorsTotal": 5000' in get("/api/v1/cluster/summary")[0]
    for path in PATHS:
        get(path)  # Templates are compiled on first use.
    until = time.monotonic() + SECS
    while time.monotonic() < until:
        for path in PATHS:
            times[path].append(get(path)[1])
            time.sleep(0.01)
    return times


def free_port():
    with socket.create_server((HOST, 0)) as taken:
        return taken.getsockname()[1]


def main():
    with tempfile.TemporaryDirectory() as home:
        os.environ["PYSTORM_HOME"] = home
        store_secret()
        for name, size in LOGS.items():
            with open(Path(home, name), "wb") as log:
                log.writelines([LINE * 8192] * size)
                os.fsync(log.fileno())
        nimbus_port, port, placed = free_port(), free_port(), multiprocessing.Queue()
        address = f"{HOST}:{nimbus_port}"
        running = [
            multiprocessing.Process(target=run_nimbus, args=[Path(home), nimbus_port, placed])
        ]
        try:
            running[0].start()
            running.append(
                multiprocessing.Process(target=report, args=[address, placed.get(timeout=120)])
            )
            running[1].start()
            options = [f"-cui.port={port}", f'-cnimbus.seeds=["{address}"]']
            command = [sys.executable, "-m", "pystorm", "ui", *options]
            running.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            times = measure(port)
        finally:
            for each in reversed(running):
                each.kill()
    heading("Path", "Median, ms", "p95", "Longest")
    for path, each in times.items():
        p95 = statistics.quantiles(each, n=20, method="inclusive")[-1]
        row(f"`{path}`", *map(round, (statistics.median(each), p95, max(each))))
    print(f"\nEach was asked for {len(times['/'])} times. The logs have 1 MiB and 1 GiB.")
    sys.exit(max(map(max, times.values())) >= LIMIT_MS)


if __name__ == "__main__":
    main()
