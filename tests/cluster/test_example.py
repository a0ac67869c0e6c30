"""The README's walk through a cluster, on ZooKeeper and on the embedded store."""

import json

import pytest

from support import ROOT, pystorm, wait_for


@pytest.mark.parametrize("kind", ["hosts", "dev"])
def test_jar_list_logs_and_kill(request, kind):
    cluster = request.getfixturevalue(kind)
    if kind == "dev":
        cluster.dev_cluster()
    else:
        cluster.nimbus(), cluster.supervisor(), cluster.supervisor()

    def run(*arguments):
        done = pystorm(*arguments, *cluster.options())
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert "is running on" in run("jar", ROOT / "examples/exclamation.py", "exclamation")

    (listed,) = json.loads(run("list", "--json"))
    assert listed.keys() == {"name", "id", "status", "health", "workers", "tasks", "uptime_secs"}
    assert (listed["status"], listed["workers"], listed["tasks"]) == ("ACTIVE", 2, 8)
    wait_for(lambda: "!!!!!!" in run("logs", "exclamation"))
    run("kill", "exclamation")
    assert run("list") == "No topologies running.\n"
