"""Strikes a cluster of several hosts with seeded faults, and then checks the project's promises."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from campaign import checker, job
from campaign.checker import promise
from campaign.faults import FAULTS
from campaign.feeder import Feeder
from campaign.hosts import MODES, SESSION_SECS
from campaign.usage import Usage
from pystorm import testing
from pystorm.connectors.kafka import KafkaSpout
from support import PYSTORM, pystorm

_RECOVERY_SECS = 180
# Most faults end before anything is moved for them, and some outlast ZooKeeper's session.
_DURATIONS = 0, 0.3, 1, 1, 3, SESSION_SECS * 2


def plan(seed, count, names=()):
    """Rounds of one fault, or of two at once. Those named come first, each alone."""
    rng, rounds = random.Random(seed), [[name] for name in names]
    weights = [each.weight for each in FAULTS.values()]
    while sum(map(len, rounds)) < count:
        first, second = rng.choices([*FAULTS], weights, k=2)
        both = FAULTS[first].overlaps and FAULTS[second].overlaps and _compatible(first, second)
        rounds.append([first, second] if both and rng.random() < 0.4 else [first])
    return rounds


def _compatible(*names):
    """A daemon cannot be started twice, and both repairs must find what they have broken."""
    stopping = {"kill-supervisor", "kill-host"}
    return names[0] != names[1] and not stopping.issuperset(names)


class Campaign:
    def __init__(self, site, seed, rate):
        self.site, self.rng = site, random.Random(seed)
        self.feeder, self.usage = Feeder(site.broker, seed, rate), Usage(site)
        self.struck, self.slowest = Counter(), (0, [])
        self._pool, self._commands = ThreadPoolExecutor(), []
        self.feeder.start()
        for mode in MODES:
            done = site.submit(mode, 3)
            promise(done.returncode == 0, done.stderr)
        self.await_flow()

    def command(self, function, *arguments, **options):
        """Run it in the background, so that another fault can strike while it is under way."""
        self._commands.append(self._pool.submit(function, *arguments, **options))

    def strike(self, names, longest):
        lasts = min(self.rng.choice(_DURATIONS), longest)
        print(f"{time.strftime('%T')} {' and '.join(names)} for {lasts} s", end="", flush=True)
        with ExitStack() as repairs:
            for name in names:
                time.sleep(self.rng.uniform(0, 0.7))  # The seeded moment.
                repairs.enter_context(FAULTS[name](self, random.Random(self.rng.random())))
            time.sleep(lasts)
        self.struck.update(names)
        started = time.monotonic()
        self.site.await_daemons()
        while self._commands:
            done = self._commands.pop().result()
            # A command that a fault interrupts may fail, but it says why in words.
            excused = len(names) > 1 and done.stderr.splitlines()[-1:] != []
            promise(
                not done.returncode or (excused and "Traceback" not in done.stderr), done.stderr
            )
        self.await_flow()
        self.slowest = max(self.slowest, (round(time.monotonic() - started, 1), names))
        print(f": flowing after {time.monotonic() - started:.1f} s", flush=True)

    def await_flow(self, steady=True):
        """Until both jobs have committed what has been written by now."""
        self.feeder.write(20)
        reached, deadline = self.feeder.target(), time.monotonic() + _RECOVERY_SECS
        for mode in MODES:
            while not (reached(mode) and (not steady or self._is_steady(mode))):
                if time.monotonic() > deadline:
                    promise(False, f"{mode} does not flow:\n{pystorm('describe', mode).stdout}")
                time.sleep(0.25)

    def _is_steady(self, mode):
        seen = self.site.describe(mode)
        promise(not (seen and seen["failure"]), f"{mode} has halted: {seen and seen['cause']}")
        return seen and seen["status"] == "ACTIVE" and all(w["ready"] for w in seen["workers"])

    def soak(self, minutes):
        """With no faults, as a restart would hide a leak."""
        self.usage.restart()
        time.sleep(minutes * 60)
        self.await_flow()
        return self.usage.check_flat()

    def check_secrecy(self):
        site, stranger = self.site, self.site.stranger
        stranger.pystorm("secret", "export", "--create")
        (stranger.home / "storm.yaml").write_text(json.dumps(site.config))
        upload = "jar", site.project / "job.py", "other", "--", "acked", 1, site.broker.servers, "/"
        for command in [("logs", "exact"), ("signal", "exact", "work", "x"), upload]:
            done = stranger.run(*PYSTORM, *command)
            promise(done.returncode and "secret" in done.stderr, f"{command}: {done}")
        for mode in MODES:
            if len({each["host"] for each in site.describe(mode)["workers"]}) == 1:
                promise(pystorm("rebalance", mode, "-n", 3).returncode == 0, "No rebalance.")
        self.await_flow()
        capture = site.network.capture()
        self.await_flow()
        site.network.daemons.pop().stop()
        wire = capture.read_bytes()
        promise(b"\x07MESSAGE" in wire, "The capture has missed the tuples.")
        promise(job.PRIVATE.encode() not in wire, "Tuples cross the network in the clear.")

    def finish(self):
        """Stop the jobs, and check all that they have written. Returns what was found."""
        self.feeder.stop()
        self.await_flow()
        self.usage.stop()
        broker, repeats = self.site.broker, {}
        records = checker.read_topic(broker, "input")
        for mode in MODES:
            done = pystorm("kill", mode)
            promise(done.returncode == 0, done.stderr)
            letters = json.loads(pystorm("dead-letters", "list", mode, "--json").stdout)
            outputs = checker.read_outputs(mode, broker, self.site.output.path)
            repeats[mode] = checker.check(mode, records, outputs, letters)
            self._compare_with_test(mode, records, outputs["Kafka"])
        return {
            "records": len(records),
            "faults": dict(self.struck),
            "slowest recovery": self.slowest,
            "largest process, MB": self.usage.peak_mb,
            "repeats": repeats,
        }

    def _compare_with_test(self, mode, records, from_cluster):
        topology = job.build(mode, 2, KafkaSpout("input", self.site.broker.servers), spouts=1)
        rows = [["input", 0, 0, 0, key, value, []] for key, value in records]
        result = testing.run(topology, inputs={"source": rows})
        checker.compare(
            mode, "the cluster, beside a test", map(tuple, result["work"]), from_cluster
        )
