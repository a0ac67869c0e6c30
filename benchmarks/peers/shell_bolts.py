"""Multilang bolts on PyPI's `pystorm` 3, for Storm and for us: `shell_bolts.py ROLE SENDERS`."""

import sys
from collections import Counter

from common import save_counts

import pystorm


class Split(pystorm.Bolt):
    def process(self, tup):
        if tup.stream == "end":
            return self.emit([0], stream="end")
        for word in tup.values[0].split():
            self.emit([word], anchors=[tup.id], need_task_ids=False)
        return None


class Count(pystorm.Bolt):
    counts, awaited = Counter(), int(sys.argv[2])

    def process(self, tup):
        if tup.stream == "end":
            self.awaited -= 1
            if not self.awaited:
                save_counts(self.counts.items())
        else:
            self.counts[tup.values[0]] += 1


(Split if sys.argv[1] == "split" else Count)().run()
