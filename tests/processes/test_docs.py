"""The manual's Python examples run, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    page.name: code
    for page in PAGES
    if page.name != "quickstart.md"  # Its files and commands have a test of their own.
    and (code := "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_a_pages_examples_run_in_order(page, tmp_path):
    (tmp_path / "page.py").write_text(EXAMPLES[page])

    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, check=True, timeout=60)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#]+)[^)]*\)", page.read_text())

    assert [link for link in links if not (page.parent / link).exists()] == []


def test_pages_that_the_code_names_exist():
    folders = "pystorm", "nimbus", "supervisor", "examples", "benchmarks"
    code = "".join(path.read_text() for each in folders for path in (ROOT / each).rglob("*.py"))
    named = set(re.findall(r"docs/[\w-]+\.md", code))

    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_the_manual_builds_as_a_site_with_no_warning(tmp_path):
    command = [sys.executable, "-m", "sphinx", "--fail-on-warning", "-q", ROOT / "docs", tmp_path]

    subprocess.run(command, check=True)

    assert "fields_grouping" in (tmp_path / "api.html").read_text()
    assert "--from-savepoint" in (tmp_path / "commands.html").read_text()
