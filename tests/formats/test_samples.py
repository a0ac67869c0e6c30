"""What any version has stored opens whole."""

import shutil
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pytest

from flume_agents import Keeper, numbered
from formats import flume_sample, hive_sample, spool_sample
from formats.sample import ROWS, Visit, build, write
from hive_client import Client
from pystorm.flume.channels import records
from pystorm.flume.sources import spooldir
from pystorm.sql.hive import catalogue
from pystorm.state import checkpoints, dead_letters
from pystorm.state.collection import Collection
from pystorm.storage.folder import Folder
from support import finish, wait_for

HERE = Path(__file__).parent


def samples(kind):
    """The stored ones, and None for what the present code writes."""
    found = [*sorted(HERE.glob(f"{kind}-*")), None]
    return pytest.mark.parametrize("sample", found, ids=lambda path: path and path.name)


def lay_out(maker, sample, folder):
    if sample:
        shutil.copytree(sample, folder)
        maker.relocate(folder, maker.STORED_ROOT, folder)
    else:
        maker.write(folder)


def visits(*times):
    return [Visit(datetime.fromtimestamp(at, UTC), Decimal("0.10")) for at in times]


@samples("version")
@pytest.mark.parametrize("tasks", [2, 3])
def test_state_timers_positions_held_tuples_and_dead_letters(cluster, home, sample, tasks):
    if sample:
        shutil.copytree(sample, home / "state")
    else:
        write(home / "state")
    letters = dead_letters.DeadLetters(Folder(home / "state"), "sample")
    assert Collection([letters]).request_replay() == 1
    topology, sink = build([*ROWS, ["b", 6]], tasks, final=True)

    finish(cluster, topology, name="sample")

    expected = {"a": visits(1, 5), "b": visits(2, 6), "bad": visits(4), "held": visits(3)}
    assert sorted(sink.output) == [(key, each, {"limit": 3}) for key, each in expected.items()]


@samples("hive")
def test_a_hive_catalogues_tables_partitions_and_journal(home, sample):
    lay_out(hive_sample, sample, folder := home / "hive")
    assert [each.read_text() for each in folder.glob("warehouse/interrupted/[!.]*")] == ["new\n"]

    with Client() as hive:
        assert hive("SELECT * FROM shop.orders ORDER BY name") == [
            ("ann", Decimal("1.25"), ["x", "y"], [("k", 1)], "a/b"),
            ("cy", Decimal("3.50"), [], [], "apart"),
        ]
        assert hive("DESCRIBE shop.orders")[0] == ("name", "string", "who")
        assert hive("SELECT * FROM events") == [({"name": "ann", "since": date(2024, 3, 1)},)]
        assert hive("SELECT * FROM logs") == [("GET", 200)]
        assert hive("SELECT * FROM interrupted") == [("old",)]
        hive("DROP TABLE logs; DROP TABLE interrupted")

    assert (folder / "logs/a").exists() and not (folder / "warehouse/interrupted").exists()


@samples("flume")
def test_a_file_channels_events_and_deliveries_and_a_sources_positions(tmp_path, sample):
    lay_out(flume_sample, sample, folder := tmp_path / "agent")
    flume_sample.log(folder, [b"later"])

    with flume_sample.agent(folder, sink := Keeper()):
        wait_for(lambda: b"later" in sink.bodies)

    *waiting, later = [({"from": "app"}, body) for body in [*numbered(4, 10), b"later"]]
    assert sink.events == [*waiting, *flume_sample.ODD, later]


@samples("spool")
def test_a_spooling_sources_place_in_its_file(tmp_path, sample):
    lay_out(spool_sample, sample, folder := tmp_path / "agent")

    with spool_sample.agent(folder, sink := Keeper()):
        wait_for((folder / "in/app.txt.COMPLETED").exists)

    assert sink.bodies == numbered(4, 10)


def test_the_present_versions_have_samples():
    assert (HERE / f"version-{max(checkpoints.FORMAT, dead_letters.FORMAT)}").is_dir()
    assert (HERE / f"hive-{catalogue.VERSION}").is_dir()
    assert (HERE / f"flume-{records._VERSION}").is_dir()
    assert (HERE / f"spool-{spooldir._Place('', 0, 0).format}").is_dir()
