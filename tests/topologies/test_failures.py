"""Retries, outages and dead letters."""

import asyncio
import io
import json
import os
import socket
import subprocess
import threading
from base64 import b64encode
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.parse import quote, quote_plus
from urllib.request import ProxyHandler, build_opener

import aiohttp
import numpy
import psycopg
import pytest
from yarl import URL

from pystorm import Bolt, PystormError, Reject, Retry, Secret, TopologyBuilder, TopologyFailed
from pystorm.engine.values import unpack
from pystorm.local import journal
from pystorm.state.collection import Collection
from pystorm.state.dead_letters import DeadLetters
from pystorm.storage.folder import Folder
from pystorm.testing import run
from pystorm.worker.errors import describe
from support import (
    PYSTORM,
    Collect,
    Counting,
    Feeder,
    Pass,
    Rows,
    Shared,
    chain,
    finish,
    numbers,
    stats,
    wait_for,
)


class Picky(Collect):
    """Raises for the values in `bad`, which the test may change."""

    retry = Retry(attempts=3, backoff=0.001)

    def __init__(self, *bad, error=ValueError):
        super().__init__()
        self.bad, self.error, self.tries = Shared(bad), error, Shared()

    def process(self, tup):
        if tup.values[0] in self.bad:
            self.tries.append(tup.values[0])
            raise self.error(f"no {tup.values[0]}")
        super().process(tup)


@pytest.fixture
def store(home):
    return DeadLetters(Folder(home / "state"), "test")


def letters(store):
    return [letter for letter, _ in Collection([store]).read_all()]


@pytest.mark.parametrize("tracked", [True, False])
def test_a_bad_tuple_is_retried_and_then_kept(cluster, store, tracked):
    spout, bolt = numbers(100, tracked=tracked), Picky(7)

    outcome = finish(cluster, chain(spout, Pass(), bolt))

    assert bolt.tries == [7, 7, 7]
    assert sorted(bolt.values) == [n for n in range(100) if n != 7]
    assert sorted(spout.acked) == (list(range(100)) if tracked else [])
    (letter,) = letters(store)
    assert (letter.component, letter.shown, letter.attempts) == ("bolt2", "(7,)", 3)
    assert letter.error == "ValueError: no 7"
    assert "raise self.error" in letter.traceback
    assert outcome["dead_letters"] == {"count": 1, "path": store.url}


class Spoiling(Pass):
    """Changes each input, and then raises for the order 1500, so many times."""

    retry = Retry(attempts=4, backoff=0.001)

    def __init__(self, error, times):
        self.errors = Shared([error] * times)

    def process(self, tup):
        order = tup.values.value
        order["cents"] *= 100
        if order["id"] == 1500 and self.errors:
            raise self.errors.pop()("no")
        self.emit([order])


class SpoilingLater(Spoiling):
    async def process(self, tup):
        super().process(tup)


class Orders(Rows):
    """More in one frame than a bolt is given in one run."""

    def next_tuple(self):
        self.emit_rows([[{"id": id, "cents": 3}] for id in range(2000)])
        self.finish()


spoilers = pytest.mark.parametrize("bolt", [Spoiling, SpoilingLater])
guarantees = pytest.mark.parametrize("guarantee", ["at-least-once", "exactly-once"])


@spoilers
@guarantees
@pytest.mark.parametrize("error", [ConnectionError, ValueError])
def test_a_retry_has_the_values_as_they_arrived(bolt, guarantee, error):
    topology = chain(Orders(), bolt(error, 3), config={"topology.guarantee": guarantee})

    made = run(topology, raise_errors=False)["bolt1"]

    assert sorted((each["id"], each["cents"]) for (each,) in made) == [
        (id, 300) for id in range(2000)
    ]


@spoilers
@guarantees
@pytest.mark.parametrize("error", [Reject, ValueError])
def test_a_dead_letter_has_the_values_as_they_arrived(bolt, guarantee, error):
    topology = chain(Orders(), bolt(error, 99), config={"topology.guarantee": guarantee})

    [letter] = run(topology, raise_errors=False).dead_letters

    assert unpack(letter.values) == [{"id": 1500, "cents": 3}]


def test_every_run_logs_what_it_left(cluster, store, caplog):
    finish(cluster, chain(numbers(3), Picky(1)))

    assert f"1 dead letter in {store.url}" in caplog.text
    assert caplog.text.count("ValueError: no 1") == 1


def test_reject_is_not_retried(cluster, store):
    spout, bolt = Feeder(1, 2), Picky(1, error=Reject)
    cluster.submit("test", chain(spout, bolt))

    wait_for(lambda: 1 in spout.acked)
    assert [letter.error for letter in letters(store)] == ["no 1"]
    assert (bolt.tries, spout.failed) == ([1], [])


def test_a_spout_with_its_own_fail_does_its_own_replays(cluster, store):
    class Replaying(Rows):
        def fail(self, tup_id):
            bolt.bad.clear()
            self.todo.append(tup_id)

    bolt = Picky(1)
    finish(cluster, chain(Replaying([[0], [1]]), bolt))

    assert (bolt.values, letters(store)) == ([0, 1], [])


@pytest.mark.parametrize("tracked", [True, False])
def test_halt_stops_the_topology(cluster, store, tracked):
    bolt = Picky(1)
    bolt.retry = Retry(2, 0.001, exhausted="halt")

    with pytest.raises(TopologyFailed, match=r"Bolt 'bolt1' halted on \(1,\): ValueError"):
        finish(cluster, chain(numbers(3, tracked=tracked), bolt))
    assert letters(store) == []
    assert cluster.list()[0]["health"] == "halted"


@pytest.mark.parametrize("error", [ConnectionResetError, TimeoutError, KeyError])
def test_some_errors_are_retried_for_ever(cluster, store, error):
    class Recovering(Picky):
        retry = Retry(2, 0.001, forever_on=(KeyError,))

        def process(self, tup):
            if len(self.tries) == 6:
                self.bad.clear()
            try:
                super().process(tup)
            except Exception as cause:
                raise RuntimeError("as a client library would wrap it") from cause

    bolt = Recovering(0, error=error)
    finish(cluster, chain(numbers(1), bolt))

    assert (bolt.values, letters(store)) == ([0], [])


def test_a_connection_error_among_several_is_an_outage():
    async def connect(port):
        async def two_addresses(*arguments, **named):
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", address) for address in addresses]

        addresses = [("127.0.0.1", port), ("127.0.0.1", other.getsockname()[1])]
        asyncio.get_running_loop().getaddrinfo = two_addresses
        await asyncio.open_connection("localhost", port)

    with socket.socket() as deaf, socket.socket() as other:
        deaf.bind(("127.0.0.1", 0))
        other.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match="Multiple exceptions") as refused:
            asyncio.run(connect(deaf.getsockname()[1]))

    assert Retry().is_outage(refused.value)
    assert Retry().is_outage(ExceptionGroup("", [KeyError(), ExceptionGroup("", [TimeoutError()])]))
    assert not Retry().is_outage(ExceptionGroup("", [KeyError(), OSError("No such user")]))


async def get_with_aiohttp(resolver=None):
    connector = aiohttp.TCPConnector(resolver=resolver or aiohttp.ThreadedResolver())
    async with aiohttp.ClientSession(connector=connector) as session:
        await session.get("http://localhost:1/")


class LikeAiodns:
    async def resolve(self, *arguments, **named):
        raise OSError(None, "Timeout while contacting DNS servers")


@pytest.mark.parametrize(
    "connect",
    [
        lambda: socket.create_connection(("localhost", 1)),
        lambda: build_opener(ProxyHandler({})).open("http://localhost:1/"),
        lambda: asyncio.run(get_with_aiohttp()),
        lambda: asyncio.run(get_with_aiohttp(LikeAiodns())),
        lambda: psycopg.connect(host="localhost", port=1),
    ],
)
def test_a_failure_to_resolve_a_name_spends_no_attempt(connect, monkeypatch):
    def unresolved(*arguments, **named):
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    tries = iter(range(3))

    class Calls(Pass):
        retry = Retry(attempts=1, backoff=0)

        def process(self, tup):
            if next(tries) < 2:
                connect()
            self.emit(tup.values)

    monkeypatch.setattr(socket, "getaddrinfo", unresolved)
    result = run(chain(numbers(1), Calls()), raise_errors=False)

    assert (result["bolt1"], len(result.errors), result.dead_letters) == ([(0,)], 2, [])


def test_a_database_that_is_down_is_an_outage_and_a_wrong_password_is_not():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(psycopg.OperationalError) as refused:
            psycopg.connect(host="127.0.0.1", port=deaf.getsockname()[1])

    assert Retry().is_outage(refused.value)
    assert not Retry().is_outage(psycopg.OperationalError("password authentication failed"))


def test_a_row_that_is_rejected_for_a_connection_error_takes_no_others_with_it():
    class Crawls(Bolt):
        outputs = ["value"]
        batch_size, batch_wait = 4, 5

        def process_rows(self, rows):
            if (2,) in rows:
                raise Reject("no such site") from ConnectionRefusedError()
            self.emit_rows(rows)

    result = run(chain(numbers(4), Crawls()), raise_errors=False)

    assert sorted(result["bolt1"]) == [(0,), (1,), (3,)]


@pytest.mark.parametrize("status", [404, 429, 500, 502, 503, 504])
def test_an_http_status_that_says_to_come_back_is_an_outage(status):
    as_httpx_has_it = RuntimeError()
    as_httpx_has_it.response = SimpleNamespace(status_code=status)
    errors = [
        aiohttp.ClientResponseError(None, (), status=status),
        HTTPError("/", status, "", {}, io.BytesIO()),
        as_httpx_has_it,
    ]

    assert [Retry().is_outage(error) for error in errors] == [status not in (404, 500)] * 3


def test_an_endless_run_logs_its_troubles_as_they_come(cluster, caplog, monkeypatch):
    class Stalls(Bolt):
        def process(self, tup):
            self.report_stall(tup.values.value)
            raise Reject("no good")

    monkeypatch.setattr(journal, "_HOLD_BACK_SECS", 0.05)
    caplog.set_level("INFO", "pystorm")
    spout = Feeder("the database is down")
    cluster.submit("test", chain(spout, Stalls()))
    wait_for(lambda: "'test' is stalled: 'bolt1': the database is down" in caplog.text)
    spout.queue.append("")
    wait_for(lambda: "'test' is no longer held up" in caplog.text)

    assert caplog.text.count("is stalled") == caplog.text.count("is making dead letters") == 1


@pytest.mark.parametrize("tracked", [True, False])
def test_an_outage_spends_no_retries_and_renews_the_task(cluster, store, tracked):
    database_up, connections = threading.Event(), []

    class Writer(Collect):
        retry = Retry(attempts=20, backoff=0.001)

        def initialize(self, conf, context):
            super().initialize(conf, context)
            self.connected = database_up.is_set()
            connections.append(self.connected)

        def process(self, tup):
            if not self.connected:
                raise RuntimeError("the connection is closed")
            super().process(tup)

    bolt = Writer()
    cluster.submit("test", chain(Counting(tracked), bolt))

    wait_for(lambda: len(connections) > 1)
    described = cluster.describe("test")
    assert described["health"] == "failing"
    assert "connection is closed" in described["components"]["bolt1"]["errors"][0]["error"]
    assert described["components"]["source"]["emitted"] < 20_000
    database_up.set()
    wait_for(lambda: set(range(1000)) <= set(bolt.values))
    assert letters(store) == []


def test_many_bad_tuples_among_good_ones_are_not_an_outage(cluster, store):
    finish(cluster, chain(numbers(3000), Picky(*range(5, 3000, 10))))

    assert len(letters(store)) == 300


@pytest.mark.parametrize("count", [2, 100_000])
def test_a_finite_run_whose_bolt_always_raises_fails(cluster, store, count):
    class Typo(Bolt):
        retry = Retry(backoff=0.01)

        def process(self, tup):
            return tup.values.vaule

    with pytest.raises(TopologyFailed, match=r"(?s)tup.values.vaule.*'bolt1'.*AttributeError"):
        finish(cluster, chain(numbers(count), Typo()))
    assert len(letters(store)) <= 2


def test_a_finite_spout_that_raises_fails_the_run(cluster):
    class Broken(Rows):
        def next_tuple(self):
            raise KeyError("page")

    with pytest.raises(TopologyFailed, match="Spout 'source' raised in next_tuple: KeyError"):
        finish(cluster, chain(Broken()))


def test_an_endless_spout_survives_its_errors(cluster):
    class Flaky(Counting):
        errors = 3

        def next_tuple(self):
            if self.errors:
                self.errors -= 1
                raise KeyError("page")
            super().next_tuple()

    cluster.submit("test", chain(Flaky()))

    wait_for(lambda: stats(cluster, "source")["acked"])
    assert stats(cluster, "source")["errors"][0]["count"] == 3


def test_initialize_is_retried_only_for_an_outage(cluster):
    errors = [ValueError("bad setting"), ConnectionRefusedError(), ConnectionRefusedError()]

    class Connect(Pass):
        def initialize(self, conf, context):
            raise errors.pop()

    with pytest.raises(
        TopologyFailed, match="'bolt1' failed to initialize: ValueError: bad setting"
    ):
        finish(cluster, chain(numbers(1), Connect()))


class Doubled(Bolt):
    outputs = ["value"]
    retry = Picky.retry

    def process_rows(self, rows):
        for row in rows:
            self.emit_rows([[row.value * 2]])
            if row.value == 13:
                raise ValueError("unlucky")


def test_process_rows_is_bisected_to_the_bad_row(cluster, store):
    sink = Collect()
    finish(cluster, chain(numbers(500), Doubled(), sink))

    assert set(sink.values) | {26} == {n * 2 for n in range(500)}
    assert [letter.shown for letter in letters(store)] == ["(13,)"]


def test_a_failure_after_process_rows_is_narrowed_to_its_root(cluster, store):
    sink = Picky(400)
    finish(cluster, chain(Rows([[n] for n in range(100, 600)]), Doubled(), sink))

    assert set(sink.values) == {n * 2 for n in range(100, 600)} - {400}
    assert [(letter.shown, letter.failed_on) for letter in letters(store)] == [("(200,)", "(400,)")]


@pytest.mark.parametrize("error", [ValueError, Reject])
def test_replay_into_a_running_topology(cluster, store, error):
    class Idle(Rows):
        finite = False

        def finish(self):
            pass

    spout, bolt = Idle([[(1, "a")], [(2, "b")]]), Picky((1, "a"), (2, "b"), error=error)
    cluster.submit("test", chain(spout, bolt))
    wait_for(lambda: store.count() == 2)

    bolt.bad.remove((1, "a"))
    assert Collection([store]).request_replay() == 2

    wait_for(lambda: bolt.values == [(1, "a")] and not store.awaiting_replay())
    assert [letter.shown for letter in letters(store)] == ["((2, 'b'),)"]
    assert sorted(spout.acked) == [0, 1]


def test_replayed_tuples_follow_their_key_to_another_number_of_tasks(cluster, store):
    def build(rows, bolt, tasks):
        builder = TopologyBuilder()
        builder.set_spout("source", Rows(rows))
        builder.set_bolt("bolt", bolt, tasks).fields_grouping("source", "value")
        return builder.create_topology()

    keys = [f"key{n}" for n in range(12)]
    finish(cluster, build([[key] for key in keys], Picky(*keys, error=Reject), 1))
    Collection([store]).request_replay()
    bolt = Picky()
    finish(cluster, build([[key] for key in keys], bolt, 3))

    assert set(Counter(bolt.seen).values()) == {2}
    assert store.count() == 0


def test_letters_that_no_longer_fit_are_kept(cluster, store, caplog):
    finish(cluster, chain(numbers(2), Picky(1)))
    Collection([store]).request_replay()

    finish(cluster, chain(Rows([], ["value", "more"]), Picky()))

    assert "cannot be replayed" in caplog.text
    assert [queued for _, queued in Collection([store]).read_all()] == [False]


def test_a_source_can_keep_a_record_that_it_cannot_decode():
    class Decode(Rows):
        def next_tuple(self):
            self.dead_letter([b"\xff", 12], "not JSON")
            self.finish()

    (letter,) = run(chain(Decode())).dead_letters

    assert (letter.shown, letter.error, letter.stream) == (r"(b'\xff', 12)", "not JSON", None)


def test_a_source_hears_when_a_record_that_it_kept_is_safe(cluster, tmp_path):
    class Decode(Rows):
        def next_tuple(self):
            self.dead_letter([b"\xff"], "not JSON", tup_id=7)
            self.finish()

        def ack(self, tup_id):
            self.acked.append((tup_id, DeadLetters(Folder(tmp_path), "test").count()))

    spout = Decode()
    finish(cluster, chain(spout, config={"storm.state.url": tmp_path}))

    assert spout.acked == [(7, 1)]


def test_a_run_fails_if_dead_letters_cannot_be_written(cluster, tmp_path):
    (tmp_path / "file").touch()
    spout = numbers(2)

    with pytest.raises(TopologyFailed, match="Dead letters cannot be kept in"):
        finish(cluster, chain(spout, Picky(1), config={"storm.state.url": tmp_path / "file"}))
    assert 1 not in spout.acked


def test_an_endless_run_waits_until_dead_letters_can_be_written(cluster, tmp_path):
    class Refuse(Bolt):
        def process(self, tup):
            raise Reject("no")

    spout = Feeder()
    cluster.submit("test", chain(spout, Refuse(), config={"storm.state.url": tmp_path / "state"}))
    (tmp_path / "state").touch()

    spout.queue.append(1)

    wait_for(lambda: "Dead letters cannot be kept" in cluster.describe("test")["cause"])
    assert (cluster.describe("test")["health"], spout.acked) == ("stalled", [])
    (tmp_path / "state").unlink()
    wait_for(lambda: spout.acked == [1] and cluster.describe("test")["health"] == "ok")
    assert DeadLetters(Folder(tmp_path / "state"), "test").count() == 1


def test_a_revealed_secret_stays_out_of_errors(cluster, store, monkeypatch):
    class Leak(Picky):
        def initialize(self, conf, context):
            super().initialize(conf, context)
            self.error = lambda _: ValueError(f"login with {conf['password'].reveal()} refused")

    monkeypatch.setenv("DB_PASSWORD", "tr0ub4dor")
    outcome = finish(
        cluster, chain(numbers(2), Leak(1), config={"password": Secret.env("DB_PASSWORD")})
    )

    assert letters(store)[0].error == "ValueError: login with [secret] refused"
    assert "tr0ub4dor" not in repr(outcome)


@pytest.mark.parametrize(
    "form",
    [
        repr,
        str.strip,
        str.encode,
        quote,
        quote_plus,
        json.dumps,
        lambda text: repr(json.dumps(text)),
        lambda text: quote(quote(text)),
        lambda text: URL("http://127.0.0.1/").with_query(key=text),
        lambda text: URL(f"http://127.0.0.1/?key={text}"),
        lambda text: URL("http://127.0.0.1/") / text,
    ],
)
def test_a_secret_is_hidden_in_the_forms_that_errors_give_it(monkeypatch, form):
    monkeypatch.setenv("DB_PASSWORD", "horse/\\\\b\u00e4ttery@+'\"\U0001f40e= staple\n")

    shown = describe(ValueError(form(Secret.env("DB_PASSWORD").reveal()))).error

    assert "[secret]" in shown and "horse" not in shown and "staple" not in shown


@pytest.mark.parametrize("user", ["me", "ann", "anna"])
def test_a_secret_is_hidden_in_a_basic_header(monkeypatch, user):
    monkeypatch.setenv("API_PASSWORD", "correct horse")
    header = b64encode(f"{user}:{Secret.env('API_PASSWORD').reveal()}".encode()).decode()

    before, after = describe(ValueError(header)).error.split("[secret]")

    assert len(before) <= len("ValueError: ") + 7 and len(after.rstrip("=")) <= 1


def test_a_missing_secret_stops_the_start(cluster):
    with pytest.raises(TopologyFailed, match=r"Secret.env\('NO_SUCH'\) is not set"):
        finish(cluster, chain(numbers(1), config={"password": Secret.env("NO_SUCH")}))


def test_a_dead_letter_from_cleanup_is_kept():
    class Leftovers(Pass):
        def cleanup(self):
            self.dead_letter(["half a record"], "unfinished")

    result = run(chain(numbers(1), Leftovers()))

    assert [letter.error for letter in result.dead_letters] == ["unfinished"]


def test_an_error_of_process_rows_is_reported_though_its_halves_succeed():
    class Blips(Bolt):
        blipped = False

        def process_rows(self, rows):
            if len(rows) > 1 and not self.blipped:
                self.blipped = True
                raise ValueError("blip")

    with pytest.raises(ValueError, match="blip"):
        run(chain(numbers(100), Blips()))


def test_a_gauge_that_is_set_to_no_number_fails_the_call_and_not_the_worker():
    class Measures(Bolt):
        def process(self, tup):
            self.metrics.gauge("level").set(None)

    with pytest.raises(TypeError, match="NoneType"):
        run(chain(numbers(1), Measures()), timeout=10)


class Progressing(Rows):
    def __init__(self, progress):
        super().__init__([[1]])
        self.answer = progress

    def progress(self):
        return self.answer


@pytest.mark.parametrize("progress", [(numpy.int64(1), 2), (1, None)])
def test_progress_takes_any_numbers_and_an_unknown_total(progress):
    assert run(chain(Progressing(progress)), timeout=10)["source"] == [(1,)]


def test_progress_of_the_wrong_shape_is_explained():
    with pytest.raises(PystormError, match=r"returned 0.5. Return two numbers"):
        run(chain(Progressing(0.5)), timeout=10)


def test_an_outage_of_failures_by_hand_is_logged(cluster, caplog):
    class Refuses(Bolt):
        def process(self, tup):
            self.fail(tup)

    cluster.submit("test", chain(numbers(50), Refuses()))

    wait_for(lambda: "'bolt1' has called fail()" in caplog.text, timeout=10)


PRINTS = """
from pystorm import Bolt, TopologyBuilder
from pystorm.connectors.files import FileSpout

class Print(Bolt):
    def process(self, tup):
        print(tup.values.line)

builder = TopologyBuilder()
builder.set_spout("lines", FileSpout(__file__))
builder.set_bolt("print", Print()).shuffle_grouping("lines")
topology = builder.create_topology()
"""


def test_printing_to_a_closed_pipe_is_no_outage(tmp_path):
    (tmp_path / "prints.py").write_text(PRINTS)
    reader, writer = os.pipe()
    os.close(reader)

    with open(writer, "wb") as output:
        command = [*PYSTORM, "local", tmp_path / "prints.py"]
        ended = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, timeout=20)

    assert ended.returncode == 1
    assert b"'print' cannot print" in ended.stderr


def test_replayed_letters_reach_process_rows_together(cluster, store):
    calls = []

    class Rowwise(Bolt):
        def process_rows(self, rows):
            if (5,) in rows:
                raise Reject("still bad")
            calls.append([row.value for row in rows])

    finish(cluster, chain(numbers(300), Picky(*range(300), error=Reject)))
    Collection([store]).request_replay()

    finish(cluster, chain(Rows(), Rowwise()))

    assert sorted(value for call in calls for value in call) == [n for n in range(300) if n != 5]
    assert len(calls) < 30
    assert [(each.shown, queued) for each, queued in Collection([store]).read_all()] == [
        ("(5,)", False)
    ]


def test_an_explained_error_shows_no_frame_of_a_context_manager():
    @contextmanager
    def connected():
        raise PystormError("There is no such table.")
        yield

    with pytest.raises(PystormError) as raised, connected():
        pass

    assert "contextlib" not in describe(raised.value).traceback


@pytest.mark.parametrize(
    ("tracked", "config"),
    [(True, {}), (False, {}), (False, {"topology.guarantee": "exactly-once"})],
)
@pytest.mark.parametrize("bad", [1000, 1001])
def test_bad_tuples_at_the_end_are_dead_letters_up_to_a_limit(
    cluster, store, monkeypatch, tracked, config, bad
):
    monkeypatch.setattr("pystorm.engine.streak.HOPELESS_AFTER_SECS", 0.1)
    bolt = Picky(*range(2000, 2000 + bad))
    topology = chain(numbers(2000 + bad, tracked=tracked), bolt, config=config)

    if bad > 1000:
        with pytest.raises(TopologyFailed, match="keeps raising: ValueError"):
            finish(cluster, topology)
    else:
        finish(cluster, topology)
        assert (len(set(bolt.values)), len(letters(store))) == (2000, bad)


@pytest.mark.parametrize("hook", ["process", "process_rows"])
@pytest.mark.parametrize("config", [{}, {"topology.guarantee": "exactly-once"}])
def test_an_error_that_is_falsy_is_an_error(hook, config):
    class Problems(Exception):
        def __len__(self):
            return 0

    def refuse(self, _):
        raise Problems("none listed")

    bolt = type("Refuses", (Bolt,), {hook: refuse, "retry": Retry(attempts=2, backoff=0)})
    result = run(chain(numbers(1), bolt(), config=config), raise_errors=False)

    [letter] = result.dead_letters
    assert letter.error.endswith("Problems: none listed")
