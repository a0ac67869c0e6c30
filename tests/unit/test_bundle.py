"""What is shipped, and what a bundle may do to the host that unpacks it."""

import io
import zipfile

import pytest

from pystorm import PystormError, Secret
from pystorm.cluster import bundle
from support import Rows, chain


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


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
