"""Limits from both sides, each in a process of its own with caps on memory and time."""

import os
import re
import subprocess
import sys

import pytest

from limits.trials import REFUSED, TRIALS
from support import ROOT

EACH = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * t.slow) for name, t in TRIALS.items()]
)


def attempt(name, size, folder):
    path = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    command = [sys.executable, "-m", "limits.trials", name, str(size)]
    environment = os.environ | {"PYTHONPATH": path}
    done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)
    return done.returncode, done.stdout


@EACH
def test_below_a_limit_the_job_is_done(name, tmp_path):
    assert attempt(name, TRIALS[name].below, tmp_path) == (0, "")


@EACH
def test_above_a_limit_the_refusal_names_it(name, tmp_path):
    status, message = attempt(name, TRIALS[name].above, tmp_path)

    assert status == REFUSED
    assert re.search(TRIALS[name].refusal, message)
