"""Fuzzes one of our parsers with atheris (`pip install atheris`). Further flags are libFuzzer's.

cd tests && python -m fuzz TARGET -max_total_time=60
"""

import logging
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["pystorm"]):
    from fuzz.targets import TARGETS

name, *flags = sys.argv[1:] or [""]
if name not in TARGETS:
    sys.exit(f"{__doc__}\nTARGET is one of {', '.join(TARGETS)}.")
logging.disable()
corpus = tempfile.mkdtemp(prefix=f"pystorm-fuzz-{name}-")
for number, seed in enumerate(TARGETS[name].seeds):
    Path(corpus, f"seed-{number}").write_bytes(seed)
limits = ["-timeout=10", "-rss_limit_mb=1024", f"-artifact_prefix={corpus}/"]
atheris.Setup([sys.argv[0], corpus, *limits, *flags], TARGETS[name])
atheris.Fuzz()
