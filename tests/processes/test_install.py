"""The main job runs outside the checkout, from what an installer puts in a new environment."""

import shutil
import subprocess
import sys

import pytest

from support import ROOT


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


@pytest.fixture
def repository(tmp_path):
    """The working tree, committed, so that the test also covers what is not committed yet."""
    copy = tmp_path / "repository"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*who, "commit", "-m", "Copy"]):
        subprocess.run(["git", *arguments], cwd=copy, check=True, capture_output=True)
    return copy


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_counts_words(repository, tmp_path, source):
    requirement = f"git+file://{repository}"
    if source == "wheel":
        uv("build", "--python", sys.executable, "--out-dir", tmp_path, repository)
        (requirement,) = tmp_path.glob("*.whl")
    uv("venv", "--python", sys.executable, tmp_path / "env")
    uv("pip", "install", "--python", tmp_path / "env", requirement)
    shutil.copy(repository / "examples/word_count.py", tmp_path)
    shutil.rmtree(repository)
    (tmp_path / "text").write_text("To be, or not to be\n")

    def pystorm(*arguments):
        command = [tmp_path / "env/bin/pystorm", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    assert pystorm("local", "word_count.py", "--", "text").split()[:4] == ["2", "be", "2", "to"]
    pystorm("new", "app")
    assert "river 2" in pystorm("local", "app/topology.py")
