"""The limits of the UI, from both sides."""

from contextlib import closing
from itertools import combinations, islice

import pytest

from pystorm import Bolt, PystormError, Reject, TopologyBuilder
from pystorm.cluster.log_folder import LogFolder
from pystorm.ui.source import Source
from support import Collect, Counting, Feeder, Pass, chain, wait_for
from ui_site import Site


@pytest.mark.parametrize(
    ("components", "pairs", "drawn"),
    [(300, 299, True), (301, 300, False), (36, 600, True), (36, 601, False)],
)
def test_a_graph(cluster, components, pairs, drawn):
    builder = TopologyBuilder()
    builder.set_spout("c0", Feeder())
    bolts = {n: builder.set_bolt(f"c{n}", Pass()) for n in range(1, components)}
    for source, target in islice(combinations(range(components), 2), pairs):
        bolts[target].shuffle_grouping(f"c{source}")
    cluster.submit("test", builder.create_topology())

    with closing(Site(cluster)) as site:
        page = site.ask("/topology/test").text

    assert page.count('class="wire') == pairs * drawn
    assert ("too large to draw" in page) != drawn
    assert f">c{components - 1}<" in page


def test_a_page_of_dead_letters(cluster):
    class Rejects(Bolt):
        def process(self, tup):
            raise Reject("no")

    cluster.submit("test", chain(spout := Feeder(*range(1001)), Rejects()))
    wait_for(lambda: len(spout.acked) == 1001)
    source = Source(cluster)

    assert len(source.dead_letters("test", limit=1000).letters) == 1000
    with pytest.raises(PystormError, match="1 to 1000 dead letters"):
        source.dead_letters("test", limit=1001)


def test_a_sample_of_tuples(cluster):
    cluster.submit("test", chain(Counting(), Collect()))
    source = Source(cluster)

    assert len(source.sample("test", "source", secs=10, limit=1000)) == 1000
    with pytest.raises(PystormError, match="1 to 1000 tuples"):
        source.sample("test", "source", secs=10, limit=1001)
    with pytest.raises(PystormError, match="0 to 10 seconds"):
        source.sample("test", "source", secs=10.5)


def test_the_text_of_a_search(tmp_path):
    (tmp_path / "nimbus.log").write_text(f"a\n{(text := 'é' * 512)}!\n", "utf-8")
    logs = LogFolder(tmp_path)

    assert len(logs.search_log("nimbus.log", text, 0, 5).matches) == 1
    with pytest.raises(PystormError, match="1 to 1024 bytes of text"):
        logs.search_log("nimbus.log", f"{text}!", 0, 5)
