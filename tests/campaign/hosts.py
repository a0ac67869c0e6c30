"""The cluster under test: three hosts with supervisors, two with Nimbus, ZooKeeper and Kafka.

This process is the host of the last two, so it must have a network and mounts of its own.
"""

import errno
import json
import os
import struct
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from campaign.checker import promise
from daemons import ZooKeeper
from kafka_broker import Broker
from namespaces import Network
from pystorm import Client, PystormError
from support import PYSTORM, pystorm, wait_for

HERE = Path(__file__).parent
SESSION_SECS = 6
MODES = "exact", "acked"
_READY = {"nimbus": "is listening", "supervisor": "has joined"}


class Disk:
    def __init__(self, path, megabytes):
        self.path, self._size = path, megabytes << 20
        path.mkdir(exist_ok=True)
        self._mount("-t", "tmpfs", "-o", f"size={self._size}", "tmpfs")

    def fill(self):
        """Shrunk to what it holds, and then topped up, it has no room at all."""
        self._mount("-o", f"remount,size={self.used() + (4 << 20)}")
        try:
            with open(self.path / "ballast", "wb", buffering=0) as ballast:
                while True:
                    ballast.write(bytes(4096))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise

    def free(self):
        self._mount("-o", f"remount,size={self._size}")
        (self.path / "ballast").unlink()

    def used(self):
        return psutil.disk_usage(self.path).used

    def _mount(self, *options):
        subprocess.run(["mount", *options, self.path], check=True)


class Site:
    def __init__(self, folder):
        self.folder, self.network = folder, Network(folder)
        *self.hosts, first, second, self.stranger = self.network.add(
            "a", "b", "c", "first", "second", "stranger"
        )
        self.masters, self.address = [first, second], self.network.join()
        self.state, self.output = Disk(folder / "state", 1024), Disk(folder / "output", 4096)
        self.zookeeper = ZooKeeper(folder / "zookeeper", ["tickTime=500"], host="0.0.0.0").start()
        # A broker that misses its session while it starts can corrupt its own group coordinator.
        self.broker = Broker(
            folder / "kafka", {"broker.session.timeout.ms": 9000}, host=self.address
        ).start()
        self.config = {
            "storm.zookeeper.servers": [f"{self.address}:{self.zookeeper.port}"],
            "storm.zookeeper.session.timeout": SESSION_SECS * 1000,
            "nimbus.seeds": [each.address for each in self.masters],
            "storm.state.url": str(self.state.path),
            "topology.message.timeout.secs": 10,
            "supervisor.worker.timeout.secs": 20,
        }
        os.environ["PYSTORM_HOME"] = str(folder / "home")
        secret = pystorm("secret", "export", "--create").stdout
        (folder / "home/storm.yaml").write_text(json.dumps(self.config))
        self.disks, self.daemons = {}, {}
        for host in self.hosts + self.masters:
            self._install(host, secret)
        wait_for(self.zookeeper.serving, 100)
        self.start(*self.masters, *self.hosts)
        self.await_daemons()

    def _install(self, host, secret):
        self.disks[host] = Disk(host.home, 512)
        (host.folder / "clock").write_bytes(bytes(8))
        paths = filter(None, [str(HERE / "shifted_clock"), os.environ.get("PYTHONPATH")])
        variables = f"PYTHONPATH={':'.join(paths)}", f"CLOCK_SHIFT_FILE={host.folder}/clock"
        host.setup.append(["export", *variables])
        own = {"storm.local.hostname": host.address}
        (host.home / "storm.yaml").write_text(json.dumps(self.config | own))
        (host.home / "secret").write_text(secret)
        (host.home / "secret").chmod(0o600)

    def start(self, *hosts):
        for host in hosts:
            self.daemons[host] = host.start(*PYSTORM, self._role(host))

    def await_daemons(self):
        for host, daemon in self.daemons.items():
            ready = _READY[self._role(host)]
            wait_for(lambda: ready in daemon.output() or daemon.process.poll(), 120, 0.1)  # noqa: B023
            promise(daemon.process.poll() is None, f"A daemon has died:\n{daemon.output()[-3000:]}")

    def _role(self, host):
        return "nimbus" if host in self.masters else "supervisor"

    def shift_clock(self, host, secs):
        with open(host.folder / "clock", "r+b") as file:
            file.write(struct.pack("q", secs))

    def workers(self, *hosts):
        found = []
        for process in (each for host in hosts or self.hosts for each in host.processes()):
            with suppress(psutil.Error):
                found += [process] * ("pystorm.worker" in process.cmdline())
        return found

    def submit(self, mode, tasks, *options):
        arguments = mode, tasks, self.broker.servers, self.output.path
        command = "jar", "job.py", mode, "-ctopology.workers=2", *options, "--", *arguments
        return pystorm(*command, cwd=self.project, timeout=300)

    @property
    def project(self):
        if not (project := self.folder / "project").exists():
            project.mkdir()
            (project / "job.py").write_text((HERE / "job.py").read_text())
        return project

    def describe(self, mode):
        """None while no Nimbus leads."""
        with suppress(PystormError, ConnectionError, TimeoutError), Client() as client:
            return client.describe(mode)
        return None

    def close(self):
        self.zookeeper.stop()
        self.broker.stop()
        # Logs and state are on disks that end with this process.
        for disk in (self.state, *self.disks.values()):
            subprocess.run(["cp", "-a", disk.path, f"{disk.path}-kept"], stderr=subprocess.DEVNULL)
        self.network.close(quietly=True)
