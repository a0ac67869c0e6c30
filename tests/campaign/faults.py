"""Each fault starts, lasts for the `with` block, and is repaired as an operator would repair it."""

import signal
from contextlib import contextmanager, suppress

import psutil

from campaign.hosts import MODES
from pystorm import Client
from support import pystorm

FAULTS = {}


def fault(weight, overlaps=True):
    """One that `overlaps` may have another start while it lasts."""

    def register(function):
        made = FAULTS[function.__name__.replace("_", "-")] = contextmanager(function)
        made.weight, made.overlaps = weight, overlaps
        return made

    return register


def send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def some(rng, items):
    return rng.sample(items, min(1, len(items)))


@contextmanager
def frozen(processes):
    send(processes, signal.SIGSTOP)
    yield
    send(processes, signal.SIGCONT)


@contextmanager
def down(site, *hosts):
    for host in hosts:
        site.daemons[host].stop()
    yield
    site.start(*hosts)


@fault(6)
def kill_worker(run, rng):
    send(some(rng, run.site.workers()), signal.SIGKILL)
    yield


@fault(2)
def kill_supervisor(run, rng):
    with down(run.site, rng.choice(run.site.hosts)):
        yield


@fault(2)
def kill_nimbus(run, rng):
    with down(run.site, rng.choice(run.site.masters)):
        yield


@fault(2)
def kill_host(run, rng):
    host = rng.choice(run.site.hosts)
    with down(run.site, host):
        send(host.processes(), signal.SIGKILL)
        yield


@fault(1, overlaps=False)
def kill_every_daemon(run, rng):
    """A running topology needs neither Nimbus nor its supervisor."""
    with down(run.site, *run.site.masters, *run.site.hosts):
        yield
        run.await_flow(steady=False)


@fault(3)
def freeze_worker(run, rng):
    with frozen(some(rng, run.site.workers())):
        yield


@fault(2)
def freeze_host(run, rng):
    with frozen(rng.choice(run.site.hosts + run.site.masters).processes()):
        yield


@fault(3)
def cut_link(run, rng):
    run.site.network.cut(*rng.sample(run.site.hosts + run.site.masters, 2))
    yield
    run.site.network.heal()


@fault(3)
def cut_off_host(run, rng):
    """Its workers still reach the state and the output folder and, half of the time, Kafka."""
    site, host = run.site, rng.choice(run.site.hosts + run.site.masters)
    site.network.cut(host, *site.network.others(host))
    port = "" if rng.random() < 0.5 else f"tcp sport {site.zookeeper.port}"
    host.nft(
        "add table inet services; "
        "add chain inet services input { type filter hook input priority 0; }; "
        f"add rule inet services input ip saddr {site.address} {port} drop"
    )
    yield
    host.nft("delete table inet services")
    site.network.heal()


@fault(3)
def jump_clock(run, rng):
    host = rng.choice(run.site.hosts + run.site.masters)
    run.site.shift_clock(host, rng.choice([-1, 1]) * rng.choice([30, 3600, 30 * 86_400]))
    yield
    run.site.shift_clock(host, 0)


@fault(3)
def fill_disk(run, rng):
    disk = rng.choice([run.site.state, run.site.output, rng.choice([*run.site.disks.values()])])
    disk.fill()
    yield
    disk.free()


@fault(2)
def kill_zookeeper(run, rng):
    run.site.zookeeper.stop()
    yield
    run.site.zookeeper.start()


@fault(1)
def kill_kafka(run, rng):
    run.site.broker.stop()
    yield
    run.site.broker.start()


@fault(0.3, overlaps=False)
def flood(run, rng):
    """More than a worker may hold, for a bolt that is far slower than its source."""
    with Client() as client:
        for mode in MODES:
            client.deactivate(mode)
        for _ in range(12):
            run.feeder.write(1000, "slow", width=32_000)
        for mode in MODES:
            client.activate(mode)
    yield


@fault(2)
def rebalance(run, rng):
    options = "-n", rng.randint(1, 3), "-e", f"work={rng.randint(1, 3)}"
    run.command(pystorm, "rebalance", rng.choice(MODES), *options, timeout=300)
    yield


@fault(2)
def upgrade(run, rng):
    run.command(run.site.submit, rng.choice(MODES), rng.randint(3, 5), "--replace")
    yield
