"""The benchmarks still run, on small inputs. Their figures are not looked at here."""

import json
import os
import subprocess
import sys

import pytest

from support import ROOT, lines_of, pystorm

BENCHMARKS = ROOT / "benchmarks"


def table_of(script, *arguments, **env):
    """The rows below the heading."""
    command = [sys.executable, script, *arguments]
    output = subprocess.check_output(command, cwd=BENCHMARKS, env=os.environ | env, text=True)
    heading, _, *rows = (line.strip("| ").split(" | ") for line in output.splitlines())
    assert {len(row) for row in rows} == {len(heading)}
    return rows


def test_every_shape_delivers_what_it_should():
    command = [sys.executable, BENCHMARKS / "shapes.py", "--repeat", "1", "--scale", "0.002"]

    assert "row hooks" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize(
    "script", ["words.py", "words.py -- stateful", "words_arrow.py", "words_stream.py"]
)
def test_words(tmp_path, script):
    (tmp_path / "text").write_text(" a b  a\n\n")
    env = os.environ | {
        "BENCH_PARTS": str(tmp_path / "text"),
        "BENCH_OUTPUT": str(tmp_path / "out"),
    }

    assert pystorm("local", *script.split(), cwd=BENCHMARKS, env=env).returncode == 0
    assert sorted(line for path in tmp_path.glob("out/part-*") for line in lines_of(path)) == [
        "a\t2",
        "b\t1",
    ]


def test_latency():
    settings = {"INPUT": str(ROOT / "LICENSE"), "RATE": "500", "WARMUP": "0", "SECONDS": "1"}
    env = os.environ | {f"BENCH_{name}": value for name, value in settings.items()}

    figures = json.loads(
        pystorm("local", BENCHMARKS / "latency.py", env=env).stdout.removeprefix("BENCH")
    )

    assert figures["completed"] > 0
    assert figures["failed"] == 0


def test_drpc():
    assert len(table_of("drpc.py", "--requests", "5", "--gap", "0")) == 5


@pytest.mark.parametrize(("script", "lines"), [("state.py 1000", 1), ("async_calls.py 0.3", 6)])
def test_scripts_print_their_figures(script, lines):
    assert len(table_of(*script.split(), BENCH_CHECKPOINTS="1")) == lines


def test_hive(tmp_path):
    command = [sys.executable, BENCHMARKS / "hive.py", "race", "layouts", "memory", "--no-peers"]
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}

    output = subprocess.check_output([*command, "--repeat=1", "--scale=0.0001"], env=env, text=True)

    assert output.count("HiveSession") == 3
    assert "Through a script" in output and "nearly distinct keys" in output
