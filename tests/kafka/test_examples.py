"""The examples that enrich events and find sessions, against real servers."""

import json
import random
import runpy
import sys
import threading
from collections import Counter
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg
import pytest

from daemons import free_port
from postgres_server import PostgresServer
from support import ROOT, stats, wait_for


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setattr(sys, "argv", [""])
    return lambda name: runpy.run_path(str(ROOT / "examples" / name))["build"]


@pytest.fixture
def database(monkeypatch):
    with closing(PostgresServer()) as server:
        monkeypatch.setenv("DATABASE_URL", server.start().url())
        with psycopg.connect(server.url(), autocommit=True) as connection:
            yield connection


def test_events_are_enriched_by_a_service_that_comes_late_and_falters(
    example, kafka, database, cluster
):
    asked = Counter()

    class Users(BaseHTTPRequestHandler):
        def do_GET(self):
            user = int(self.path.rpartition("/")[2])
            asked[user] += 1
            self.send_response(404 if user == 3 else 500 if asked[user] == user == 1 else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"name": f"user {user}"}).encode())

    database.execute("CREATE TABLE purchases (id bigint PRIMARY KEY, name text, cents bigint)")
    topic, port = kafka.topic(2), free_port()
    kafka.write(topic, ["{}", *(json.dumps({"id": n, "user": n, "cents": 5}) for n in range(5))])
    cluster.submit("test", example("enrich.py")(kafka.servers, topic, f"http://127.0.0.1:{port}"))
    wait_for(lambda: stats(cluster, "lookup")["errors"])

    with ThreadingHTTPServer(("127.0.0.1", port), Users) as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        wait_for(lambda: stats(cluster, "events")["acked"] == 6)
        service.shutdown()

    rows = database.execute("SELECT * FROM purchases ORDER BY id").fetchall()
    assert rows == [(n, f"user {n}", 5) for n in (0, 1, 2, 4)]
    wait_for(lambda: stats(cluster, "lookup")["dead_letters"] == 2)


def test_sessions_stay_whole_through_an_upgrade_and_a_rescale(example, kafka, cluster, tmp_path):
    rng, topic, sessions, latest = random.Random(0), kafka.topic(), [], {}
    clicks = [
        {"user": f"u{rng.randrange(20)}", "page": f"/{n}", "at": n * 61} for n in range(1, 601)
    ]
    for click in clicks:
        user, at = click["user"], click["at"]
        if user not in latest or at - latest[user][0] >= 1800:
            session = {"user": user, "start": at, "clicks": 0, "entry": click["page"]}
            sessions.append(session)
        else:
            session = latest[user][1]
        session["clicks"] += 1
        latest[user] = at, session

    def submit(**options):
        topology = example("sessions.py")(kafka.servers, topic, tmp_path / "out")
        cluster.submit("test", topology, {"topology.state.checkpoint.interval.ms": 50}, **options)

    def feed(some):
        kafka.write(topic, map(json.dumps, some))
        mark = some[-1]["at"] - 10
        wait_for(lambda: cluster.describe("test")["watermarks"].get("save") == mark)

    submit()
    feed(clicks[:200])
    submit(replace=True)
    feed(clicks[200:400])
    cluster.rebalance("test", workers=2, executors={"sessions": 5})
    feed([*clicks[400:], {"user": "last", "page": "/", "at": 100_000}])
    assert stats(cluster, "sessions")["tasks"] == 5
    cluster.kill("test")

    lines = [line for part in tmp_path.glob("out/part-*") for line in part.read_text().splitlines()]
    assert sorted(map(json.loads, lines), key=lambda each: each["start"]) == sessions
