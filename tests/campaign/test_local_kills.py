"""`pystorm local` under kills of every kind, and the checker under planted faults."""

import json
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from campaign import checker
from campaign.feeder import Feeder
from daemons import Daemon
from kafka_broker import Broker
from support import PYSTORM, pystorm, wait_for

JOB = Path(__file__).with_name("job.py")
VICTIMS = "worker", "coordinator", "run", "broker", "coordinator", "run"
pytestmark = pytest.mark.timeout(300)


def find_worker(run, coordinator):
    """The coordinator is in the worker that has the first task."""
    assert run.process.poll() is None, run.output()[-3000:]
    for child in psutil.Process(run.process.pid).children():
        with suppress(psutil.Error, OSError, ValueError, IndexError):
            command = child.cmdline()
            launch = json.loads(Path(command[command.index("pystorm.worker") + 1]).read_text())
            if any(first == 1 for first, _ in launch["place"]["executors"]) == coordinator:
                return child
    return None


def strike_each(folder, broker):
    rng, feeder = random.Random(3), Feeder(broker, seed=3, rate=4000)

    def start():
        """Each run has its own number of tasks, so state is rescaled too."""
        arguments = "exact", rng.randint(1, 4), broker.servers, folder
        command = [*PYSTORM, "local", JOB, "exact", "--workers", 2, "--", *arguments]
        return Daemon(command, folder / "log").start()

    def await_flow():
        reached = feeder.target()
        wait_for(lambda: reached("exact"), 100, pause=0.1)

    feeder.write(1, "bad")
    feeder.start()
    run = start()
    try:
        for victim in VICTIMS:
            if rng.random() < 0.7:  # Otherwise the kill comes during the recovery from the last.
                await_flow()
            time.sleep(rng.uniform(0, 0.5))  # The seeded moment.
            if victim == "broker":
                broker.restart()
            elif victim == "run":
                run.stop()
                run = start()
            else:
                wait_for(lambda: find_worker(run, victim == "coordinator"), 100).kill()  # noqa: B023
        feeder.stop()
        feeder.write(1)
        await_flow()
        run.stop(signal.SIGINT)
        assert run.process.returncode == 0, run.output()[-3000:]
    finally:
        feeder.stop()
        run.stop()


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kills")
    broker = Broker(folder / "kafka").start()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYSTORM_HOME", str(folder / "home"))
            strike_each(folder, broker)
            letters = json.loads(pystorm("dead-letters", "list", "exact", "--json").stdout)
        outputs = checker.read_outputs("exact", broker, folder)
        return checker.read_topic(broker, "input"), outputs, letters
    finally:
        broker.stop()


def test_committed_output_is_exact_after_kills_of_every_kind(outcome):
    assert checker.check("exact", *outcome) == {"Kafka": 0, "files": 0, "the database": 0}


@pytest.mark.parametrize("place", ["Kafka", "files", "the database"])
@pytest.mark.parametrize(
    ("fault", "plant"),
    [
        ("lost", lambda rows: rows[1:]),
        ("repeated", lambda rows: [*rows, rows[0]]),
        ("invented", lambda rows: [*rows, ("k0", "1 ok")]),
    ],
)
def test_the_checker_catches_one_planted_row(outcome, place, fault, plant):
    records, outputs, letters = outcome

    with pytest.raises(checker.BrokenPromise, match=f"1 {fault} in {place}"):
        checker.check("exact", records, outputs | {place: plant(outputs[place])}, letters)


def test_the_checker_catches_a_lost_dead_letter(outcome):
    records, outputs, letters = outcome

    with pytest.raises(checker.BrokenPromise, match="1 lost in dead letters"):
        checker.check("exact", records, outputs, letters[1:])


def test_acked_mode_may_repeat_a_row_but_not_lose_one():
    assert checker.compare("acked", "files", ["a", "b"], ["a", "b", "b"]) == 1
    with pytest.raises(checker.BrokenPromise, match="1 lost"):
        checker.compare("acked", "files", ["a", "b"], ["b", "b"])
