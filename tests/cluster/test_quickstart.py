"""The manual's quick start, typed as it is shown."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from support import ROOT, wait_for

PAGE = (ROOT / "docs/quickstart.md").read_text()


def test_each_command_prints_what_the_page_shows(dev, home, tmp_path):
    (project := tmp_path / "visits").mkdir()
    for name, code in re.findall(r"as\s+`(\w+\.py)`:\s+```python\n(.*?)```", PAGE, re.DOTALL):
        (project / name).write_text(code)
    dev.dev_cluster()
    (home / "storm.yaml").write_text(json.dumps(dev.config))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    steps = re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", PAGE, re.MULTILINE)

    def prints(command, shown):
        done = subprocess.run(
            command,
            shell=True,
            cwd=project,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0, done.stderr
        lines = [".*".join(map(re.escape, line.split("..."))) for line in shown.splitlines()]
        return all(re.search(f"^{line} *$", done.stdout, re.MULTILINE) for line in lines)

    for command, shown in steps:
        if command.startswith("pystorm logs"):
            wait_for(lambda step=(command, shown): prints(*step))
        else:
            assert prints(command, shown), command
    assert len(steps) == PAGE.count("\n$ ") > 0
