"""The fault campaign. It needs root, and touches no network but the one that it makes.

cd tests && python -m campaign [--faults 300] [--soak MINUTES] [--seed 1] [FAULT ...]
"""

import argparse
import json
import logging
import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from campaign.faults import FAULTS
from campaign.hosts import Site
from campaign.run import Campaign, plan
from kafka_broker import ARTIFACTS
from maven import jars

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("first", nargs="*", metavar="FAULT", help=f"Start with these: {[*FAULTS]}")
parser.add_argument("--faults", type=int, default=300)
parser.add_argument("--soak", type=float, default=0, metavar="MINUTES", help="After the faults.")
parser.add_argument("--longest", type=float, default=60, metavar="SECS", help="Of a fault.")
parser.add_argument("--rate", type=int, default=200, help="Records a second.")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--folder", type=Path, help="For logs and output.")
options = parser.parse_args()

if os.getpid() != 1:
    jars(*ARTIFACTS)  # While there is a network to fetch them from.
    # With processes, mounts and a network of its own, nothing that it makes can outlast it.
    own = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
    os.execvp("unshare", [*own, *sys.orig_argv])

logging.disable()  # The feeder's client reports each outage.
folder = options.folder or Path(tempfile.mkdtemp(prefix="pystorm-campaign-"))
print(f"Logs are in {folder}.", flush=True)
with closing(Site(folder)) as site:
    campaign = Campaign(site, options.seed, options.rate)
    for names in plan(options.seed, options.faults, options.first):
        campaign.strike(names, options.longest)
    flat = campaign.soak(options.soak) if options.soak else {}
    campaign.check_secrecy()
    print(json.dumps(campaign.finish() | flat, indent=2))
print("Every promise was kept.")
