"""A short slice of the campaign."""

import os
import subprocess
import sys

import pytest

from kafka_broker import ARTIFACTS
from maven import jars
from namespaces import require_namespaces
from support import ROOT

SLICE = "kill-host", "fill-disk", "cut-off-host", "jump-clock", "upgrade", "kill-every-daemon"


@pytest.mark.timeout(600)
def test_the_promises_hold_on_a_cluster_of_several_hosts(tmp_path):
    require_namespaces()
    command = [sys.executable, "-m", "campaign", "--faults=0", "--longest=1", "--folder", tmp_path]
    # A test has a HOME of its own, with no jars in it.
    env = os.environ | {"XDG_CACHE_HOME": str(jars(*ARTIFACTS).parents[2])}

    done = subprocess.run(
        [*command, *SLICE], cwd=ROOT / "tests", env=env, capture_output=True, text=True
    )

    assert done.stdout.endswith("Every promise was kept.\n"), done.stdout + done.stderr
