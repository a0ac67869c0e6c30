"""What is shipped, and what a bundle may do to the host that unpacks it."""

import io
import runpy
import zipfile

import pytest

from pystorm import PystormError, Secret
from pystorm.cluster import bundle
from support import Rows, chain


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def packed_files(project, config=None):
    with zipfile.ZipFile(
        io.BytesIO(bundle.pack(chain(Rows(), config=config), project, None))
    ) as zip:
        return {name[8:] for name in zip.namelist() if name.startswith("project/")}


def test_secret_files_stay_behind_however_they_are_named(tmp_path):
    code = {"job.py", "credentials/__init__.py"}
    private = ["login", "nested", ".env", "secrets/db", "storm.yaml"]
    make(tmp_path, dict.fromkeys([*code, *private], ""))
    (tmp_path / "settings").symlink_to(".env")
    (tmp_path / "loop").symlink_to("loop")
    config = {"login": Secret.file("login"), "db": {"all": [Secret.file(tmp_path / "nested")]}}

    assert packed_files(tmp_path, config) == code


def test_secret_files_stay_behind_though_no_component_holds_them(tmp_path):
    code = {
        "job.py": "def initialize(self, conf, context):\n    Secret.file('conf/login').reveal()",
        "lib/db.py": 'def connect():\n    return Secret.file(\n        Path("db.txt"),\n    )',
        "conf/other": "",
    }
    make(tmp_path, code | dict.fromkeys(["conf/login", "db.txt", "computed"], ""))
    Secret.file(tmp_path / "computed")

    assert packed_files(tmp_path) == set(code)


@pytest.mark.parametrize(
    "use",
    [
        "Secret.file(os.path.join('conf', conf['user']))",
        "pystorm.Secret.file(path=f'conf/{self.user}')",
        "Hidden.file(Path(__file__).parent / 'conf/alice')",
        "map(Secret.file, self.paths)",
    ],
)
def test_only_code_is_shipped_while_the_path_of_a_secret_is_unknown(tmp_path, caplog, use):
    job = f"from pystorm import Secret as Hidden\n\ndef initialize(self, conf, _):\n    {use}"
    shipped = {"job.py": job, "lib/db.py": "", "data/words.txt": ""}
    make(tmp_path, shipped | {"conf/alice": "", ".pystormignore": "!data/"})

    assert packed_files(tmp_path) == set(shipped)
    assert "job.py, line 4" in caplog.text and "conf/alice" in caplog.text


def test_a_path_that_was_computed_before_submission_leaves_out_that_file_alone(tmp_path, caplog):
    job = "from pystorm import Secret\nSecret.file(\n    __file__ + '.login'\n).reveal()"
    shipped = {"job.py": job, "words.txt": "", "tests/test_job.py": "Secret.file(tmp_path)"}
    make(tmp_path, shipped | {"job.py.login": ""})
    runpy.run_path(str(tmp_path / "job.py"))

    assert packed_files(tmp_path) == set(shipped)
    assert not caplog.text


def test_the_rules_of_the_repository_around_a_project_count(tmp_path):
    rules = {".git/info/exclude": "mine", ".gitignore": "*.sql\n/apps/job/local\n/scratch/"}
    files = ["job.py", "dump.sql", "local", "mine"]
    make(
        tmp_path, rules | {f"{top}/job/{name}": "" for top in ("apps", "scratch") for name in files}
    )

    assert packed_files(tmp_path / "apps/job") == {"job.py"}
    assert "job.py" in packed_files(tmp_path / "scratch/job")


def test_a_file_in_the_home_folder_does_not_ship_that_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    make(tmp_path, dict.fromkeys(["job.py", "taxes.pdf", "Documents/diary.py"], ""))

    assert packed_files(bundle.find_project(tmp_path)) == {"job.py"}


def test_ignored_files_secrets_and_environments_stay_behind(tmp_path, monkeypatch):
    project = tmp_path / "project"
    shipped = {
        "app/job.py": "",
        "app/keep.log": "",
        "data/small.csv": "",
        "secrets.py": "",
        "run.sh": "",
    }
    left = [".env", ".git/config", "prod.env", "tls/server.key", "env/pyvenv.cfg", "env/lib/x.py"]
    left += ["a.log", "app/b.log", "data/big.csv", "db-login", "app/__pycache__/job.pyc"]
    ignores = {
        ".gitignore": "\ufeff*.log\r\n!*.key\r\n",
        "app/.gitignore": "!keep.log",
        ".pystormignore": "data/big*",
    }
    make(project, shipped | dict.fromkeys(left, "") | ignores)
    make(tmp_path, {"outside": "private"})
    (project / "link").symlink_to(tmp_path / "outside")
    (project / "run.sh").chmod(0o755)
    monkeypatch.chdir(project / "app")
    topology = chain(Rows(), config={"login": Secret.file("../db-login")})

    packed = bundle.pack(topology, bundle.find_project(project / "app"), None)
    bundle.unpack(packed, tmp_path / "host")

    unpacked = tmp_path / "host/project"
    assert {str(p.relative_to(unpacked)) for p in unpacked.rglob("*") if p.is_file()} == set(
        shipped
    )
    assert bundle.read_manifest(tmp_path / "host").cwd == "project/app"
    assert (unpacked / "run.sh").stat().st_mode & 0o100


def test_an_oversized_project_is_refused_before_it_is_read(tmp_path):
    with open(tmp_path / "dump.bin", "wb") as file:
        file.truncate(50 << 30)

    with pytest.raises(PystormError, match=r"limit is 200 MiB.*dump.bin.*\.pystormignore"):
        bundle.pack(chain(Rows()), tmp_path, None)


@pytest.mark.parametrize(
    "members",
    [
        {"../escaped": "x"},
        {"project/../../escaped": "x"},
        {"/escaped": "x"},
        {"manifest.json": '{"cwd": "../escaped", "requirements": null}'},
        {"manifest.json": '{"cwd": "project", "requirements": "/etc/hosts"}'},
    ],
)
def test_a_bundle_cannot_reach_outside_its_folder(tmp_path, members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)

    with pytest.raises(PystormError, match="outside its own folder"):
        bundle.unpack(buffer.getvalue(), tmp_path / "host")
    assert not (tmp_path / "escaped").exists()
