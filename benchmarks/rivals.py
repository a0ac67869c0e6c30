"""The commands that run the programs in peers/, whose packages are installed on first use."""

import os
import subprocess
import zlib

from racing import HERE, JAVA, cached, python_with

from daemons import free_port
from maven import jars

PEERS, CORES = HERE / "peers", os.cpu_count()
_ORJSON = "orjson==3.13.0"
_FLINK = "flink-streaming-java", "flink-clients", "flink-connector-files"


def java(program, *artifacts):
    source, libraries = PEERS / f"{program}.java", f"{jars(*artifacts)}/*"

    def build(folder):
        subprocess.run(["javac", "-proc:none", "-cp", libraries, "-d", folder, source], check=True)

    classes = cached(f"{program}-{zlib.crc32(source.read_bytes()):08x}", build)
    return [*JAVA, "-cp", f"{classes}:{libraries}", program]


def storm(*arguments):
    return [*java("StormWords", "org.apache.storm:storm-server:2.8.3"), *arguments]


def flink():
    return java("FlinkWords", *(f"org.apache.flink:{name}:2.2.0" for name in _FLINK))


def shell_bolts():
    return python_with("pystorm==3.1.4"), PEERS / "shell_bolts.py"


def bytewax(job, processes):
    """It has no wheels for a Python later than 3.12."""
    python = python_with(
        "bytewax==0.21.1", "confluent-kafka==2.16.2", "fastavro", "requests", _ORJSON
    )
    return [python, "-EB", PEERS / "bytewax_jobs.py", job, *(free_port() for _ in range(processes))]


def quix(job):
    return [python_with("quixstreams==3.28.1", _ORJSON), "-EB", PEERS / "quix_jobs.py", job, CORES]
