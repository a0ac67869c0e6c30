"""Several hosts on one machine: network namespaces, on a bridge in a namespace of its own.

Nothing joins them to the machine's network and they have no default route, so no packet can leave.
A command's mounts and host name are its own too, and end with it.
"""

import json
import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from daemons import Daemon, ZooKeeper, require
from support import PYSTORM, wait_for

# Reserved for documentation, and so the manual's addresses work as they stand.
_SUBNET = "192.0.2"
_RULES = """
table inet test {
    set cut { type ipv4_addr; }
    chain input { type filter hook input priority 0; ip saddr @cut drop; }
}
"""
_CAPTURE = """
import socket, sys
every_protocol = socket.htons(3)
wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, every_protocol)
with open(sys.argv[1], "wb", buffering=0) as file:
    while True:
        file.write(wire.recv(1 << 17))
"""
_ASK_ZOOKEEPER = "exec 3<>/dev/tcp/127.0.0.1/2181 && printf srvr >&3 && timeout 2 cat <&3"


def _call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert done.returncode == 0, f"{shlex.join(command)}: {done.stderr}"
    return done.stdout


def require_namespaces():
    tools = all(map(shutil.which, ["ip", "nft", "ss", "unshare"]))
    require(tools and os.geteuid() == 0, "Root, with iproute2 and nftables,")
    tried = subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True)
    require(tried.returncode == 0, "A network namespace")


def _addressing(address):
    return f"address add {address}/24 dev eth0\nlink set eth0 up\nlink set lo up\n"


class Network:
    def __init__(self, folder):
        require_namespaces()
        self.folder = folder
        self.hosts = {}
        self.daemons = []
        self._prefix = f"pystorm-{secrets.token_hex(4)}"
        self._switch = f"{self._prefix}-switch"
        _call("ip", "netns", "add", self._switch)
        self._namespaces = [self._switch]

    def add(self, *names):
        if not self.hosts:
            _call("ip", "-n", self._switch, "link", "add", "wires", "up", "type", "bridge")
        for name in names:
            number, namespace = len(self.hosts) + 1, f"{self._prefix}-{name}"
            _call("ip", "netns", "add", namespace)
            self._namespaces.append(namespace)
            host = self.hosts[name] = Host(self, name, namespace, f"{_SUBNET}.{number}")
            wire = f"link add wire{number} up master wires type veth peer eth0 netns {namespace}"
            _call("ip", "-n", self._switch, *wire.split())
            _call("ip", "-n", namespace, "-batch", "-", input=_addressing(host.address))
            host.nft(_RULES)
        for host in self.hosts.values():
            # As on Debian, where a host's own name leads to loopback.
            lines = ["127.0.0.1 localhost", f"127.0.1.1 {host.name}"]
            lines += [f"{each.address} {each.name}" for each in self.others(host)]
            (host.folder / "hosts").write_text("\n".join([*lines, ""]))
        return [self.hosts[name] for name in names]

    def join(self):
        """Put this process, which has a network of its own, on the bridge. Gives its address."""
        address = f"{_SUBNET}.254"
        wire = f"link add wire0 up master wires type veth peer eth0 netns {os.getpid()}"
        _call("ip", "-n", self._switch, *wire.split())
        _call("ip", "-batch", "-", input=_addressing(address))
        return address

    def others(self, host):
        return [each for each in self.hosts.values() if each is not host]

    def cut(self, host, *others):
        """Packets vanish both ways, and no sender is told."""
        for other in others:
            host.nft(f"add element inet test cut {{ {other.address} }}")
            other.nft(f"add element inet test cut {{ {host.address} }}")

    def heal(self):
        for host in self.hosts.values():
            host.nft("flush set inet test cut")

    def capture(self):
        """A file that gains every frame on the bridge."""
        path = self.folder / "capture"
        command = ["ip", "netns", "exec", self._switch, sys.executable, "-c", _CAPTURE, path]
        self.daemons.append(Daemon(command, self.folder / "capture.log").start())
        wait_for(path.exists)
        return path

    def close(self, quietly=False):
        for daemon in self.daemons:
            daemon.stop()
            if not quietly:  # Shown only if the test has failed.
                print(f"--- {daemon.log}\n{daemon.output()[-3000:]}")
        for namespace in self._namespaces:
            wait_for(lambda namespace=namespace: not _end_processes(namespace))
            _call("ip", "netns", "delete", namespace)
        for launch in self.folder.glob("**/supervisor/workers/*/launch.json"):
            sockets = Path(json.loads(launch.read_text())["sockets"])
            if sockets.parent == Path("/tmp"):
                shutil.rmtree(sockets, ignore_errors=True)


class Host:
    def __init__(self, network, name, namespace, address):
        self.name, self.address = name, address
        self._network = network
        self._enter = ["ip", "netns", "exec", namespace]
        self.folder = network.folder / name
        self.home = self.folder / ".pystorm"
        self.home.mkdir(parents=True)
        (self.folder / "nsswitch.conf").write_text("hosts: files\n")
        programs = Path(sys.executable).parent
        self.setup = [
            ["hostname", name],
            ["mount", "--bind", self.folder / "hosts", "/etc/hosts"],
            ["mount", "--bind", self.folder / "nsswitch.conf", "/etc/nsswitch.conf"],
            ["unset", "PYSTORM_HOME"],
            ["export", f"HOME={self.folder}", f"PATH={programs}:{os.environ['PATH']}"],
        ]
        """The shell commands that come before each of this host's commands."""

    def command(self, *words):
        """Each step replaces the last, so a signal to the process reaches the command itself."""
        script = " && ".join([*(shlex.join(map(str, step)) for step in self.setup), 'exec "$@"'])
        return [*self._enter, "unshare", "--uts", "sh", "-c", script, "sh", *map(str, words)]

    def run(self, *words, **options):
        return subprocess.run(
            self.command(*words), capture_output=True, text=True, timeout=60, **options
        )

    def pystorm(self, *arguments, **options):
        return _call(*self.command(*PYSTORM, *arguments), **options)

    def start(self, *words):
        log = self.folder / f"output{len(self._network.daemons)}"
        self._network.daemons.append(Daemon(self.command(*words), log).start())
        return self._network.daemons[-1]

    def start_zookeeper(self, config, myid=1):
        """`config` is a zoo.cfg, whose data folder is replaced."""
        server = ZooKeeper(self.folder / "zookeeper", prefix=self.command())
        folder = server.log.parent
        (folder / "zoo.cfg").write_text(f"{config}\ndataDir={folder}\n")
        (folder / "myid").write_text(str(myid))
        self._network.daemons.append(server.start())

    def zookeeper_mode(self):
        """Leader, follower or standalone. None while it does not serve."""
        found = re.search(r"Mode: (\w+)", self.run("bash", "-c", _ASK_ZOOKEEPER).stdout)
        return found and found[1]

    def describe(self, name):
        return json.loads(self.pystorm("describe", name, "--json"))

    def processes(self):
        found = []
        for pid in _call("ip", "netns", "pids", self._enter[-1]).split():
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(int(pid)))
        return found

    def is_connected_to(self, other):
        return bool(_call(*self._enter, "ss", "-Htn", "state", "established", "dst", other.address))

    def nft(self, rules):
        _call(*self._enter, "nft", "-f", "-", input=rules)


def _end_processes(namespace):
    """Workers outlive their supervisors. Whatever is in the namespace, the test has started."""
    pids = _call("ip", "netns", "pids", namespace).split()
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    return pids
