"""The topology that `pystorm sql` makes of the script BENCH_SCRIPT, with a clock on its ends."""

import os
from pathlib import Path

from report import mark

from pystorm import Spout
from pystorm.connectors.files import FileSink
from pystorm.sql.storm import compile_script


class Source:
    def activate(self):
        mark("start")
        super().activate()


class Sink:
    def commit(self, txid, data):
        super().commit(txid, data)
        mark("end")


topology = compile_script(Path(os.environ["BENCH_SCRIPT"]), {"topology.workers": 2})
for declared in topology.declarations.values():
    own = type(declared.template)
    for kind, clock in [(Spout, Source), (FileSink, Sink)]:
        if issubclass(own, kind):
            declared.template.__class__ = type(own.__name__, (clock, own), {})
