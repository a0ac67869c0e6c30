"""Watches the memory, descriptors and disk that a cluster uses."""

import statistics
import threading
from collections import defaultdict
from contextlib import suppress

import psutil

from campaign.checker import promise

MEMORY_CAP_MB = 250
# What may be gained between the second quarter of a soak and its last.
_SLACK = {"memory, MB": 25, "descriptors": 8, "disk, MB": 2}


class Usage:
    def __init__(self, site):
        self._site, self._series, self.peak_mb = site, defaultdict(list), 0
        self._stopping, self._thread = threading.Event(), threading.Thread(target=self._watch)
        self._thread.daemon = True
        self._thread.start()

    def stop(self):
        self._stopping.set()
        self._thread.join()
        promise(self.peak_mb < MEMORY_CAP_MB, f"A process took {self.peak_mb} MB.")

    def restart(self):
        self._series.clear()

    def check_flat(self):
        """Returns each total, early and late."""
        found = {}
        for name, slack in _SLACK.items():
            series = list(self._series[name])
            quarter = len(series) // 4
            parts = series[quarter : 2 * quarter], series[-quarter:]
            early, late = found[name] = [round(statistics.median(part), 1) for part in parts]
            promise(late <= early + slack, f"The {name} grew from {early} to {late}.")
        return found

    def _watch(self):
        site = self._site
        while not self._stopping.wait(2):
            memory = descriptors = 0
            for process in (each for host in site.disks for each in host.processes()):
                with suppress(psutil.Error):
                    own = process.memory_info().rss >> 20
                    self.peak_mb = max(self.peak_mb, own)
                    memory, descriptors = memory + own, descriptors + process.num_fds()
            disk = sum(each.used() for each in (site.state, *site.disks.values()))
            disk = (disk - self._dead_letter_bytes()) / (1 << 20)
            for name, value in zip(_SLACK, (memory, descriptors, disk), strict=True):
                self._series[name].append(value)

    def _dead_letter_bytes(self):
        """They are output, and so they grow."""
        files = self._site.state.path.glob("*/dead-letters/kept/*.letters")
        return sum(path.stat().st_blocks * 512 for path in files)
