"""The latency of DRPC on an idle topology, one request at a time, by each way in.

python benchmarks/drpc.py [--requests N] [--gap SECS] [--workers N]
"""

import argparse
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress

from racing import heading, row

from pystorm import (
    Bolt,
    Client,
    DRPCSpout,
    LocalCluster,
    PystormError,
    ReturnResults,
    TopologyBuilder,
)

WARM_UP = 50


class Exclaim(Bolt):
    outputs = ["result", "return-info"]

    def process(self, tup):
        self.emit([tup.values.args + "!", tup.values[1]])


def topology(workers, guarantee=None):
    builder = TopologyBuilder()
    builder.set_spout("requests", DRPCSpout("exclaim"))
    builder.set_bolt("exclaim", Exclaim()).shuffle_grouping("requests")
    builder.set_bolt("return", ReturnResults()).shuffle_grouping("exclaim")
    return builder.create_topology({"topology.workers": workers, "topology.guarantee": guarantee})


def measure(way, ask, options):
    secs = []
    for number in range(WARM_UP + options.requests):
        time.sleep(options.gap)
        began = time.perf_counter()
        assert ask(str(number)) == f"{number}!"
        secs.append(time.perf_counter() - began)
    secs = sorted(secs[WARM_UP:])
    row(way, *(f"{secs[int(len(secs) * share)] * 1000:.2f}" for share in (0.5, 0.99)))


def local(way, options, processes, guarantee=None):
    with LocalCluster(processes) as cluster:
        cluster.submit(f"drpc-{processes}", topology(options.workers, guarantee))
        measure(way, lambda argument: cluster.drpc("exclaim", argument), options)


def free_ports(count):
    with ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in taken]


@contextmanager
def dev_cluster(config):
    command = [sys.executable, "-m", "pystorm", "dev-cluster", "-cpystorm.log.level=warning"]
    command += [f"-c{key}={json.dumps(value)}" for key, value in config.items()]
    with subprocess.Popen(command) as daemon:
        try:
            while daemon.poll() is None:
                with suppress(PystormError, ConnectionError):
                    socket.create_connection(("127.0.0.1", config["drpc.http.port"])).close()
                    break
                time.sleep(0.05)
            with Client(config) as client:
                yield client
        finally:
            daemon.terminate()


def on_a_cluster(options, project):
    nimbus, port, *slots = free_ports(2 + options.workers)
    config = {"nimbus.thrift.port": nimbus, "drpc.http.port": port, "supervisor.slots.ports": slots}
    with dev_cluster(config) as client:
        client.submit("drpc", topology(options.workers), project=project)
        token = subprocess.check_output([sys.executable, "-m", "pystorm", "token"], text=True)
        headers = {"Authorization": f"Bearer {token.strip()}"}
        connection = http.client.HTTPConnection("127.0.0.1", port)

        def get(argument):
            connection.request("GET", f"/drpc/exclaim/{argument}", headers=headers)
            return connection.getresponse().read().decode()

        measure("HTTP, one connection", get, options)
        measure("Client, through Nimbus", lambda text: client.drpc("exclaim", text), options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--gap", type=float, default=0.002, help="seconds between requests")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as project:
        os.environ["PYSTORM_HOME"] = os.environ["HOME"] = home
        heading("Way in", "p50, ms", "p99, ms")
        local("LocalCluster, threads", options, processes=False)
        local("LocalCluster, processes", options, processes=True)
        local("LocalCluster, processes, checkpointed", options, True, "exactly-once")
        on_a_cluster(options, project)
