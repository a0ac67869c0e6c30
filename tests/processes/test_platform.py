"""A system or a Python that pystorm cannot run on gets one plain sentence."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("pretence", "message"),
    [
        ("sys.platform = 'win32'", "pystorm runs on Linux and macOS. On Windows, use WSL."),
        ("sys.version_info = (3, 10, 13)", "pystorm needs Python 3.11 or later"),
    ],
)
def test_an_import_and_the_command_say_what_is_needed(pretence, message):
    def said(program):
        code = f"import sys; sys.argv[0] = {program!r}; {pretence}; import pystorm.cli.main"
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert done.returncode == 1
        return done.stderr.splitlines()

    assert said("job.py")[-1].startswith(f"ImportError: {message}")
    (line,) = said("bin/pystorm")
    assert line.startswith(message)
