"""Drill's REST endpoints and pages."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from browser import page as page
from daemons import Cluster, free_port
from drilling import ENDLESS, Drill, plugin, point_at, query_processes
from pystorm.cli.drill_pages import add_drill_pages
from pystorm.sql.drill.options import ALL_TEXT, READER
from pystorm.sql.drill.plugins import Plugins
from support import pystorm, wait_for
from ui_site import MARKUP, Site, ask

SUCCESS = {"result": "Success"}


class DrillSite(Site):
    def __init__(self, config):
        super().__init__(None, lambda app: add_drill_pages(app, config))

    def json(self, path, method="GET", body=None, **more):
        answer = self.ask(path, method, body=body and json.dumps(body), **more)
        return answer.status, json.loads(answer.text, parse_constant=pytest.fail)

    def query(self, sql, role="full", **more):
        body = {"queryType": "SQL", "query": sql, **more}
        return self.json("/query.json", "POST", body, role=role)[1]

    def put(self, config, name="kafka"):
        return self.json(f"/storage/{name}.json", "POST", {"name": name, "config": config})


@pytest.fixture
def drill(kafka):
    return Drill(kafka)


@pytest.fixture
def site(request):
    with closing(DrillSite(getattr(request, "param", {}))) as running:
        yield running
    wait_for(lambda: not query_processes())


def test_queries(site, drill):
    drill.make('{"n":1,"x":NaN,"o":{"a":[1.5]}}', '{"n":2}', '{"n":3}')

    answer = site.query(drill.sql("SELECT n, x, o, n FROM {};"), autoLimit="2")
    assert answer.pop("queryId") and answer == {
        "columns": ["n", "x", "o", "n0"],
        "metadata": ["BIGINT", "DOUBLE", "STRUCT", "BIGINT"],
        "attemptedAutoLimit": 2,
        "rows": [
            {"n": 1, "x": "NaN", "o": {"a": [1.5]}, "n0": 1},
            {"n": 2, "x": None, "o": None, "n0": 2},
        ],
        "warnings": [],
        "queryState": "COMPLETED",
    }
    sql = f"SELECT max(n) AS n FROM `{drill.topic}`"
    assert site.query(sql, defaultSchema="kafka", options={ALL_TEXT: "true"})["rows"] == [
        {"n": "3"}
    ]
    assert site.query(sql, defaultSchema="kafka")["rows"] == [{"n": 3}]
    failed = site.query("SELECT * FROM kafka.nothing")
    assert (failed["queryState"], "does not exist" in failed["errorMessage"]) == ("FAILED", True)
    for body in (
        {"queryType": "LOGICAL", "query": "x"},
        {"query": 1},
        {"query": "x", "autoLimit": -1},
    ):
        assert site.json("/query.json", "POST", body)[0] == 400
    assert ask(f"{site.url}/query.json", "POST", body="{}").status == 401
    assert ask(f"{site.url}/storage.json").status == 401


def test_read_only_access_queries_and_changes_nothing(site, drill, home):
    before = site.json("/storage.json", role="read-only")

    assert site.query("SELECT 1 + 1 AS n", "read-only")["rows"] == [{"n": 2}]
    assert (
        "full access"
        in site.query(f"ALTER SYSTEM SET `{ALL_TEXT}` = true", "read-only")["errorMessage"]
    )
    for method, path in [
        ("POST", "/storage/kafka.json"),
        ("DELETE", "/storage/kafka.json"),
        ("POST", "/storage/kafka"),
        ("POST", "/storage/kafka/delete"),
        ("POST", "/storage/kafka/enable/false"),
    ]:
        assert site.ask(path, method, "read-only").status == 403
    assert site.json("/storage.json") == before and not (home / "drill-options").exists()


def test_a_query_loads_no_code_and_reads_no_file(site, drill, tmp_path, monkeypatch):
    loaded = tmp_path / "loaded"
    (tmp_path / "mine.py").write_text(
        f"open({str(loaded)!r}, 'w').close()\nread = lambda value: {{'n': 7}}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    sql = drill.make("x").sql("SELECT n FROM {}")

    for answer in (
        site.query(sql, options={READER: "mine.read"}),
        site.query(sql, options={READER.upper(): "mine.read"}),
        site.query(f"ALTER SESSION SET `{READER}` = 'mine.read'; {sql}"),
        site.query(f"ALTER SYSTEM SET `{READER}` = 'mine.read'"),
    ):
        assert "cannot name code" in answer["errorMessage"]
    file = tmp_path / "mine.py"
    for source in (f"read_text('{file}')", f"'{file}'", f"dfs.`{file}`", f"kafka.`{file}`"):
        assert site.query(f"SELECT * FROM {source}")["queryState"] == "FAILED"
    assert not loaded.exists()
    drill.table(f"ALTER SYSTEM SET `{READER}` = 'mine.read'")
    assert site.query(sql)["rows"] == [{"n": 7}]


def test_plugins(site, home):
    config = plugin("127.0.0.1:1", **{"any.property": 5}) | {"enabled": True}

    assert [each["name"] for each in site.json("/storage.json")[1]] == ["kafka"]
    (home / "storage").mkdir(0o755)
    assert site.put(config, "Second") == (200, SUCCESS)
    assert site.json("/storage/second/enable/false", "POST") == (200, SUCCESS)
    assert site.json("/storage/second.json")[1] == {
        "name": "second",
        "config": config | {"enabled": False},
    }
    assert (home / "storage").stat().st_mode & 0o777 == 0o700
    for name, bad in [
        ("x", config | {"type": "file"}),
        ("x", plugin("http://x")),
        ("..%2Fx", config),
    ]:
        assert site.json(f"/storage/{name}.json", "POST", {"config": bad})[0] == 400
    for name in ("second", "kafka"):
        assert site.json(f"/storage/{name}.json", "DELETE") == (200, SUCCESS)
        assert site.json(f"/storage/{name}.json")[0] == 404
    assert site.json("/storage.json") == (200, [])


@pytest.mark.parametrize("password", ["hunter2-x", "${env:PASSWORD}"])
def test_a_password_is_neither_shown_nor_sent_elsewhere(site, password):
    login = {"security.protocol": "SASL_SSL", "sasl.username": "ann", "sasl.password": password}
    point_at("127.0.0.1:1", **login)
    shown = site.json("/storage/kafka.json")[1]["config"]["kafkaConsumerProps"]

    for path in ("/storage", "/storage.json", "/storage/kafka", "/storage/kafka.json", "/query"):
        assert (answer := site.ask(path)).status == 200 and "hunter2" not in answer.text
    for change in ({"bootstrap.servers": "127.0.0.1:2"}, {"security.protocol": "SASL_PLAINTEXT"}):
        assert site.put(plugin("", **shown | change))[0] == 400
    assert site.put(plugin("", **shown), "copy")[0] == 400
    assert site.put(plugin("", **shown | {"group.id": "new"})) == (200, SUCCESS)
    assert (
        Plugins()["kafka"].properties
        == {"bootstrap.servers": "127.0.0.1:1", "group.id": "new"} | login
    )


def test_a_plugin_cannot_be_given_this_machines_files_or_variables(site):
    sasl = {"security.protocol": "SASL_PLAINTEXT"}
    for properties in (
        {"client.id": "${env:HOME}"},
        {"bootstrap.servers": "${env:HOME}"},
        sasl | {"sasl.jaas.config": 'M required username="a" password="\\${env:HOME}";'},
        sasl | {"sasl.mechanism": "GSSAPI"},
        {"security.protocol": "SSL", "ssl.keystore.location": "key.pem"},
        {"security.protocol": "SSL", "ssl.ca.location": "ca.pem"},
    ):
        status, answer = site.put(plugin("127.0.0.1:1", **properties))
        assert status == 400 and "cannot be set over HTTP" in answer["errorMessage"], properties


@pytest.mark.parametrize("site", [{"sql.http.timeout.secs": 2}], indirect=True)
def test_a_runaway_query_is_stopped_while_the_ui_answers(site, drill):
    drill.make(*(f'{{"n":{n}}}' for n in range(2000)))

    with ThreadPoolExecutor() as threads:
        slow = threads.submit(site.query, drill.sql(ENDLESS))
        wait_for(query_processes)
        assert site.ask("/storage").status == 200 and not slow.done()
    assert "stopped after 2 s" in slow.result()["errorMessage"]
    assert not query_processes()


@pytest.mark.parametrize("site", [{"sql.memory.limit": "40MB"}], indirect=True)
def test_a_process_that_outgrows_its_memory_is_stopped(site, drill, monkeypatch):
    monkeypatch.setattr("pystorm.sql.drill.service._BEYOND_LIMIT_BYTES", 0)
    drill.make(*(f'{{"n":{n}}}' for n in range(2000)))

    assert "far exceeds sql.memory.limit" in site.query(drill.sql(ENDLESS))["errorMessage"]


def test_a_result_has_a_limit_and_a_caller_who_leaves_ends_the_query(site, drill):
    drill.make(*(f'{{"n":{n}}}' for n in range(2000)))
    assert "larger than 32 MB" in site.query(drill.sql("SELECT * FROM {} a, {} b"))["errorMessage"]

    body, address = json.dumps({"query": drill.sql(ENDLESS)}), urlsplit(site.url)
    head = (
        f"Host: x\r\nAuthorization: Bearer {site.keys.token('full')}\r\nContent-Length: {len(body)}"
    )
    with socket.create_connection((address.hostname, address.port)) as caller:
        caller.sendall(f"POST /query.json HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        wait_for(lambda: any(each.cpu_percent(0.1) > 20 for each in query_processes()))
    wait_for(lambda: not query_processes())


@pytest.fixture
def marked(drill):
    """Made before the browser starts, whose event loop would be in the Kafka client's way."""
    return drill.make_json({MARKUP: MARKUP, "n": 1}, {"n": 2}, {"n": 3}).topic


def test_the_pages_of_a_running_ui(marked, page, kafka, tmp_path):
    point_at(f"127.0.0.1:{free_port()}")
    with closing(Cluster(tmp_path / "cluster")) as cluster:
        daemon = cluster.dev_cluster(**{"ui.port": (port := free_port())})
        wait_for(lambda: "The UI is listening" in daemon.output())
        page.goto(pystorm("token", "--link", f"-cui.port={port}").stdout.strip())

        page.get_by_role("link", name="Storage").click()
        page.get_by_role("button", name="Disable").click()
        page.locator("#disabled").get_by_role("button", name="Enable").click()
        page.locator("#enabled").get_by_role("link", name="Update").click()
        page.get_by_label("Configuration").fill("{ nearly")
        page.get_by_role("button", name="Update").click()
        expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
        expect(page.get_by_label("Configuration")).to_have_value("{ nearly")
        page.get_by_label("Configuration").fill(json.dumps(plugin(kafka.servers)))
        page.get_by_role("button", name="Update").click()
        expect(page.locator("#enabled")).to_contain_text(kafka.servers)

        page.get_by_role("link", name="Query").click()
        page.get_by_label("SQL").fill(f"SELECT * FROM `{marked}`")
        page.get_by_label("Rows, at most").fill("2")
        page.get_by_role("button", name="Run").click()
        expect(page.locator("#result h2")).to_contain_text("The first 2 rows")
        expect(page.locator("#result th").first).to_have_text(MARKUP)
        expect(page.locator("#result td").first).to_have_text(MARKUP)
        page.get_by_label("SQL").fill(f"SELECT </textarea>{MARKUP}")
        page.get_by_label("SQL").press("Control+Enter")
        expect(page.get_by_role("alert")).to_contain_text("line 1")
        expect(page.get_by_label("SQL")).to_have_value(f"SELECT </textarea>{MARKUP}")
