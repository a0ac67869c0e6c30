import json
import time
from contextlib import closing
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from daemons import Cluster
from pystorm import Bolt, TopologyBuilder
from support import ROOT, Counting, Feeder, Pass, chain, finish, numbers, wait_for
from ui_site import Site, orders

NAME = 'a "b"\n\\ é'


class Counts(Bolt):
    def process(self, tup):
        self.metrics.counter(NAME).inc()


class Behind(Feeder):
    def next_tuple(self):
        self.metrics.gauge("lag").set(21)


class Api(Site):
    def get(self, path, status=200, method="GET", **more):
        answer = self.ask(f"/api/v1/{path}", method, **more)
        assert answer.status == status, answer.text
        return json.loads(answer.text)

    def post(self, path, body=None, status=200):
        return self.get(path, status, "POST", body=body and json.dumps(body))


@pytest.fixture
def api(cluster):
    with closing(Api(cluster)) as running:
        yield running


@pytest.fixture
def done(cluster, api):
    """The path of a topology that has sent 8 tuples through 4 tasks on 2 executors."""
    builder = TopologyBuilder()
    builder.set_spout("source", numbers(8))
    builder.set_bolt("{pass}", Pass(), 2, tasks=4).shuffle_grouping("source")
    builder.set_bolt("counts", Counts()).fields_grouping("{pass}", ["value"])
    finish(cluster, builder.create_topology())
    return f"topology/{cluster.describe('test')['id']}"


def test_summaries(api, done):
    [listed] = api.get("topology/summary")["topologies"]
    whole, [owner] = api.get("cluster/summary"), api.get("owner-resources")["owners"]

    assert f"topology/{listed['id']}" == done
    assert (listed["executorsTotal"], listed["tasksTotal"]) == (4, 6)
    assert (whole["topologies"], whole["executorsTotal"], whole["tasksTotal"]) == (1, 4, 6)
    assert (owner["totalTopologies"], owner["totalExecutors"], owner["totalTasks"]) == (1, 4, 6)
    assert api.get("cluster/configuration")["logviewer.port"] == 8000


def test_a_topology_and_its_components(api, done):
    whole, bolt = api.get(f"{done}?window=600"), api.get(f"{done}/component/{quote('{pass}')}")

    assert (whole["window"], whole["spouts"][0]["acked"]) == ("600", 8)
    assert [each["executed"] for each in whole["bolts"]] == [8, 8]
    assert api.get("topology/test")["id"] == whole["id"]
    assert bolt["inputStats"][0]["acked"] == bolt["outputStats"][0]["emitted"] == 8
    tasks = [tuple(map(int, each["id"][1:-1].split("-"))) for each in bolt["executorStats"]]
    assert [last - first for first, last in tasks] == [1, 1]
    assert sum(each["executed"] for each in bolt["executorStats"]) == 8
    assert api.get(f"{done}/component/source")["spoutSummary"][-1]["window"] == ":all-time"


def test_metrics_by_stream_and_the_graph(api, done):
    metrics, graph = api.get(f"{done}/metrics"), api.get(f"{done}/visualization")

    [spout], [_, last] = metrics["spouts"], metrics["bolts"]
    assert spout["emitted"] == spout["acked"] == [{"stream_id": "default", "value": 8}]
    assert float(spout["complete_ms_avg"][0]["value"]) > 0
    assert last["executed"] == [{"component_id": "{pass}", "stream_id": "default", "value": 8}]
    assert (graph["source"][":type"], graph["source"][":transferred"]) == ("spout", 8)
    assert graph["counts"][":inputs"] == [
        {":component": "{pass}", ":stream": "default", ":grouping": "fields"}
    ]
    assert api.ask(graph["{pass}"][":link"]).status == 200


def test_prometheus_gets_a_users_name_as_a_label(api, done):
    families = text_string_to_metric_families(api.ask("/metrics").text)

    [own] = next(each for each in families if each.name == "pystorm_user_counter").samples
    assert own.labels == {"topology": "test", "component": "counts", "name": NAME}
    assert own.value == 8


def test_refusals_say_why(api, done):
    for path, status, words in (
        (f"{done}?window=x", 400, "whole number"),
        (f"{done}/metrics?window=7", 400, "600, 10800"),
        ("topology/none/lag", 404, "none"),
        (f"{done}/component/nobody", 404, "nobody"),
        (f"{done}/profiling/start/127.0.0.1:6700/10", 501, "Profile"),
    ):
        assert words in api.get(path, status)["errorMessage"]
    for path, body, status, words in (
        (f"{done}/debug/enable/10", None, 501, "Sample live tuples"),
        (f"{done}/component/source/debug/enable/10", None, 501, "Sample live tuples"),
        (f"{done}/rebalance/0", {"rebalanceOptions": {"numWorkers": "x"}}, 400, "numWorkers"),
        (f"{done}/logconfig", None, 400, "namedLoggerLevels"),
    ):
        assert words in api.post(path, body, status)["errorMessage"]


def test_lag_is_the_sum_of_a_spouts_tasks(api, cluster):
    builder = TopologyBuilder()
    builder.set_spout("behind", Behind(), 2)
    builder.set_spout("unknown", Feeder())
    cluster.submit("test", builder.create_topology())

    def lags():
        return {id: each["lag"] for id, each in api.get("topology/test/lag").items()}

    wait_for(lambda: lags() == {"behind": 42})


def test_log_levels_are_set_all_or_none_and_taken_back(api, cluster):
    path = f"topology/{cluster.submit('test', chain(Feeder(), Counts()))}/logconfig"

    def post(status=200, **levels):
        return api.post(path, {"namedLoggerLevels": levels}, status)

    post(400, a={"target_level": "DEBUG"}, b={"target_level": "LOUD"})
    assert api.get(path) == {"namedLoggerLevels": {}}
    post(a={"target_level": "debug", "timeout": "300"}, b={"target_level": "WARN", "timeout": 0})
    a, b = api.get(path)["namedLoggerLevels"].values()
    assert (a["target_level"], b["target_level"], b["timeout"]) == ("DEBUG", "WARN", 0)
    assert a["timeout_epoch"] / 1000 == pytest.approx(time.time() + 300, abs=30)
    assert list(post(a={"target_level": None})["namedLoggerLevels"]) == ["b"]
    assert post(b={"target_level": "TRACE"})["namedLoggerLevels"]["b"]["target_level"] == "DEBUG"


def test_actions_and_the_history(api, cluster):
    id = cluster.submit("a shop", orders())
    path = f"topology/{quote(id)}"

    for action, status in (("deactivate", "INACTIVE"), ("activate", "ACTIVE")):
        said = api.post(f"{path}/{action}")
        assert said == {"topologyOperation": action, "topologyId": id, "status": "success"}
        assert api.get(path)["status"] == status
    options = {"numWorkers": 2, "executors": {"enrich": 3}}
    api.post(f"{path}/rebalance/5", {"rebalanceOptions": options})
    wait_for(lambda: len(api.get(f"topology-workers/{quote(id)}")["hostPortList"]) == 2)
    assert len(api.get(f"{path}/component/enrich")["executorStats"]) == 3
    api.post(f"{path}/kill/0")
    wait_for(lambda: not api.get("topology/summary")["topologies"])

    later = cluster.submit("a shop", orders())
    assert later in api.post(f"{path}/kill/0", status=404)["errorMessage"]
    assert api.get("history/summary") == {"topo-history": [id, later]}


def test_daemons_workers_and_their_logs_on_a_cluster(tmp_path):
    with closing(Cluster(tmp_path / "cluster")) as dev:
        daemon = dev.dev_cluster()
        wait_for(dev.answers)
        with dev.client() as client, closing(Api(client)) as api:
            id = client.submit("test", chain(Counting(), Pass()), project=ROOT / "tests")

            [nimbus] = api.get("nimbus/summary")["nimbuses"]
            [supervisor] = api.get("supervisor/summary")["supervisors"]
            [worker] = api.get(f"supervisor?id={supervisor['id']}")["workers"]
            [place] = api.get(f"topology-workers/{id}")["hostPortList"]
            [executor] = api.get(f"topology/{id}/component/source")["executorStats"]
            assert (nimbus["status"], supervisor["slotsUsed"]) == ("Leader", 1)
            assert worker["componentNumTasks"] == {"source": 1, "bolt1": 1}
            assert place == {"host": worker["host"], "port": worker["port"]}
            assert api.get("supervisor?host=elsewhere") == {"supervisors": [], "workers": []}
            assert executor["workerLogLink"] == worker["workerLogLink"]

            link = worker["workerLogLink"].removeprefix(api.url)
            [log] = dev.folder.rglob("worker.log")
            with log.open("a") as file:
                file.write("<a mark>\n")
            assert "&lt;a mark&gt;" in api.ask(link).text
            download = api.ask(link.replace("/file?", "/download?"))
            assert "<a mark>\n" in download.text and log.read_text().startswith(download.text)
            assert download.headers.get_content_disposition() == "attachment"

            daemon.stop()
            assert api.get("cluster/summary", 503)["error"] == "UNAVAILABLE"
