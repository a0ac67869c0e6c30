"""Shipping a project, and each way in which that can go wrong."""

import json
import sys
import zipfile

import pytest
from msgspec.structs import replace

from daemons import free_port
from pystorm.cluster import bundle
from pystorm.cluster.store import EmbeddedStore
from pystorm.cluster.tables import Tables
from pystorm_supervisor.environments import Environments
from support import Rows, chain, lines_of, pystorm, wait_for

JOB = """
import os
from pystorm import *
from pystorm.connectors.files import *

class Look(Bolt):
    outputs = ["line"]
    def initialize(self, conf, context):
        {initialize}
    def process(self, tup):
        self.emit([{value}])

builder = TopologyBuilder()
builder.set_spout("lines", FileSpout({source!r}))
builder.set_bolt("look", Look()).shuffle_grouping("lines")
builder.set_bolt("save", FileSink({sink!r}, "text")).shuffle_grouping("look")
topology = builder.create_topology({config})
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "input.txt").write_text("shipped\n")
    return folder


@pytest.fixture
def jar(dev, project, tmp_path):
    def submit(name="job", *options, **parts):
        usual = {"initialize": "pass", "value": "tup.values.line", "source": "input.txt"}
        usual |= {"sink": str(tmp_path / name), "config": "{}"}
        (project / "job.py").write_text(JOB.format_map(usual | parts))
        return pystorm("jar", "job.py", name, *options, *dev.options(), cwd=project, timeout=300)

    return submit


def output(dev, folder):
    with dev.client() as client:
        client.wait(folder.name, 60)
    return [line for path in folder.iterdir() for line in lines_of(path)]


def test_a_secret_whose_path_is_computed_on_the_worker_is_not_shipped(dev, jar, project, tmp_path):
    dev.dev_cluster()
    (project / "look.login").write_text("hunter2")
    (project / ".pystormignore").write_text("!input.txt")
    initialize = "self.login = Secret.file(context['componentid'] + '.login')"

    submitted = jar(initialize=initialize, value="str(os.path.exists(self.login.name))")

    assert "job.py, line 9" in submitted.stderr and "left out: look.login" in submitted.stderr
    assert output(dev, tmp_path / "job") == ["False"]


def wheel(folder, name, version, needs=()):
    """A package of our own, so that no registry is needed."""
    info = f"{name}-{version}.dist-info"
    requires = "".join(f"Requires-Dist: {each}\n" for each in needs)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}.py", f"VERSION = {version!r}")
        archive.writestr(
            f"{info}/METADATA",
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        )
        archive.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr(f"{info}/RECORD", "")


def test_a_project_runs_where_its_files_no_longer_are(dev, jar, project, tmp_path):
    daemon = dev.dev_cluster()
    (project / "helper.py").write_text("import os\nWHERE = os.path.dirname(__file__)")

    assert jar(value="tup.values.line + ' ' + __import__('helper').WHERE").returncode == 0

    (line,) = output(dev, tmp_path / "job")
    assert line.startswith(f"shipped {daemon.folder}/supervisor/code/")
    (listed,) = json.loads(pystorm("list", "--json", *dev.options()).stdout)
    assert (listed["status"], listed["workers"]) == ("FINISHED", 0)
    assert not list(daemon.folder.glob("supervisor/environments/*"))


def test_conflicting_requirements_coexist_over_the_clusters_own_pystorm(
    dev, jar, project, tmp_path
):
    daemon = dev.dev_cluster()
    for version in "12":
        wheel(tmp_path, "gadget", version, needs=["pystorm>=3.1"])
    value = "__import__('gadget').VERSION + str(hasattr(__import__('pystorm'), 'Client'))"

    for name, version in [("old", "1"), ("new", "2"), ("again", "2")]:
        lines = (
            f"\ufeff--no-index\r\n--find-links {tmp_path}\r\nstreamparse\r\ngadget=={version}\r\n"
        )
        (project / "requirements.txt").write_text(lines)
        done = jar(name, value=value)
        assert done.returncode == 0, done.stderr
        assert output(dev, tmp_path / name) == [f"{version}True"]
    assert len(list(daemon.folder.glob("supervisor/environments/*"))) == 2


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"initialize": "raise KeyError('remote')"}, "raise KeyError('remote')"),
        ({"initialize": "import nowhere"}, "No module named 'nowhere'"),
        (
            {"initialize": "print('last words'); os._exit(3)"},
            "exit status 3. Its log ends: last words",
        ),
        ({"source": "/no/such/input"}, "found no file at '/no/such/input'"),
        ({"sink": "out"}, "'save': FileSink's path 'out' is relative"),
        ({"config": "{'key': Secret.env('NO_SUCH')}"}, "Secret.env('NO_SUCH') is not set"),
        ({"config": "{'topology.component.cpu.pcore.percent': 1e6}"}, "No supervisor has room"),
        ({"config": "{'topology.min.replication.count': 2}"}, "only 1 Nimbus"),
    ],
    ids=range(8),
)
def test_what_cannot_start_fails_the_submission_and_frees_the_name(dev, jar, parts, message):
    dev.dev_cluster()

    done = jar(**parts)

    assert (done.returncode, message in done.stderr) == (1, True), done.stderr
    with dev.client() as client:
        assert client.list() == []


def test_a_missing_dependency_fails_the_submission(dev, jar, project):
    dev.dev_cluster()
    (project / "needs.txt").write_text("--no-index\nno-such-gadget==1")

    done = jar("job", "--requirements", "needs.txt")

    assert done.returncode == 1
    assert "cannot be installed" in done.stderr and "no-such-gadget" in done.stderr


def test_a_taken_name_and_a_full_cluster_are_refused(dev, jar):
    dev.dev_cluster(slots=1)
    assert jar(value="__import__('time').sleep(60)").returncode == 0

    assert "'job' is already running" in jar().stderr
    assert "No free slot" in jar("other").stderr
    assert "Did you mean 'job'" in pystorm("kill", "jobb", *dev.options()).stderr


def test_an_unreachable_cluster_says_what_to_do(home):
    seeds = f"-cnimbus.seeds=127.0.0.1:{free_port()}"
    assert "pystorm dev-cluster" in pystorm("list", seeds).stderr

    pystorm("secret", "export")

    assert "No Nimbus answers at 127.0.0.1:" in pystorm("list", seeds).stderr
    assert (
        "ZooKeeper does not answer"
        in pystorm("list", f"-cstorm.zookeeper.port={free_port()}").stderr
    )


def test_unused_code_environments_and_logs_are_removed(dev, jar, project, tmp_path):
    quick = {"supervisor.localizer.cleanup.interval.ms": 0, "logviewer.cleanup.age.mins": 0}
    daemon = dev.dev_cluster(**quick)
    wheel(project, "gadget", "1")
    (project / "requirements.txt").write_text("./gadget-1-py3-none-any.whl")
    assert jar(value="__import__('gadget').VERSION").returncode == 0
    assert output(dev, tmp_path / "job") == ["1"]
    assert list(daemon.folder.glob("logs/workers-artifacts/*"))

    assert pystorm("kill", "job", *dev.options()).returncode == 0

    patterns = (
        "supervisor/code/*",
        "supervisor/bundles/*",
        "supervisor/environments/*",
        "logs/workers-artifacts/*",
    )
    wait_for(lambda: not any(list(daemon.folder.glob(pattern)) for pattern in patterns))


def test_an_environment_outlasts_a_change_of_the_supervisors_python(project, tmp_path, monkeypatch):
    wheel(project, "gadget", "1")
    (project / "requirements.txt").write_text("./gadget-1-py3-none-any.whl")

    def start_supervisor():
        environments = Environments(tmp_path / "host", None, lambda: None)
        code = environments.bundles.add(packed)
        prepared = wait_for(lambda: environments.get(code))
        return environments, code, prepared

    packed = bundle.pack(chain(Rows()), project, None)
    _, _, adopted = start_supervisor()
    monkeypatch.setattr(sys, "version", f"{sys.version} and a patch")
    environments, code, fresh = start_supervisor()

    environments.keep_only({code}, -1)
    assert adopted.python != fresh.python and adopted.python.exists() and fresh.python.exists()
    wait_for(lambda: environments.keep_only(set(), -1) or not adopted.python.exists())


def test_code_is_not_started_under_another_version_of_python(dev, jar):
    daemon = dev.dev_cluster()
    assert jar(value="__import__('time').sleep(60)").returncode == 0
    daemon.stop()
    tables = Tables(EmbeddedStore(daemon.folder / "dev-cluster/store"))
    packed_elsewhere = replace(tables.topologies.get("job"), python="3.0")
    tables.commit(tables.topologies.put("job", packed_elsewhere))

    daemon.start()

    wait_for(dev.answers)
    with dev.client() as client:
        wait_for(lambda: "packed with Python 3.0" in str(client.describe("job")["deaths"]))


def test_a_file_in_a_package_under_src_is_submitted_from_elsewhere(dev, project, tmp_path):
    dev.dev_cluster()
    package = project / "src/shop"
    package.mkdir(parents=True)
    (project / "pyproject.toml").touch()
    (project / "src/other.py").write_text("C = 'c'")
    (package / "__init__.py").write_text("A = 'a'")
    (package / "words.py").write_text("B = 'b'")
    parts = {"initialize": "from .words import B", "value": "A + words.B + C", "config": "{}"}
    job = JOB.format(source="input.txt", sink=str(tmp_path / "job"), **parts)
    (package / "job.py").write_text(
        f"from shop import A\nfrom . import words\nfrom other import C{job}"
    )

    done = pystorm("jar", "project/src/shop/job.py", "job", *dev.options(), cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    assert output(dev, tmp_path / "job") == ["abc"]


def test_a_requirement_that_is_a_folder_of_the_project_is_installed_anew(
    dev, jar, project, tmp_path
):
    dev.dev_cluster()
    folder = project / "libs/gadget"
    folder.mkdir(parents=True)
    system = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']"
    (folder / "pyproject.toml").write_text(system)
    (folder / "backend.py").write_text(
        "import shutil\nNAME = 'gadget-1-py3-none-any.whl'\n"
        "def build_wheel(out, *rest, **more):\n    shutil.copy(NAME, out)\n    return NAME"
    )
    (project / "requirements.txt").write_text("--no-index\nlibs/gadget")

    for name in ("first", "second"):
        wheel(folder, "gadget", "1")
        with zipfile.ZipFile(folder / "gadget-1-py3-none-any.whl", "a") as archive:
            archive.writestr("edition.py", f"NAME = {name!r}")
        done = jar(name, value="__import__('edition').NAME")
        assert done.returncode == 0, done.stderr
        assert output(dev, tmp_path / name) == [name]


def test_get_errors_tells_what_halted_a_topology(dev, jar):
    dev.dev_cluster()
    jar(value="1 / 0")
    with dev.client() as client:
        wait_for(lambda: client.describe("job")["failure"])

    errors = json.loads(pystorm("get-errors", "job", *dev.options()).stdout)

    assert "ZeroDivisionError" in errors["Failure"]


def test_a_traceback_has_its_source_wherever_the_file_was_submitted_from(dev, project, tmp_path):
    dev.dev_cluster()
    parts = {"initialize": "raise KeyError('remote')", "value": "1", "config": "{}"}
    (project / "job.py").write_text(JOB.format(source="input.txt", sink=str(tmp_path), **parts))

    done = pystorm("jar", "project/job.py", "job", *dev.options(), cwd=tmp_path)

    assert "raise KeyError('remote')" in done.stderr
