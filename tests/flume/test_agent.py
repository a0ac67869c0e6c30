"""An agent's life: positions, stopping, reloading; and its components in other topologies."""

import errno
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from flume_agents import Keeper, Script, agent_text, numbered, running
from pystorm import InvalidTopology, PystormError
from pystorm.cli.dead_letters import dead_letters
from pystorm.flume import agent
from pystorm.flume.channels import log
from pystorm.flume.channels.channel import Channel
from pystorm.flume.config import read_config
from pystorm.flume.events import Events
from pystorm.flume.outlet import Refused
from pystorm.state.dead_letters import DeadLetters
from pystorm.storage.folder import Folder
from pystorm.topology.limits import MAX_TUPLE_BYTES
from pystorm.topology.settings import read_settings
from support import Rows, Shared, chain, wait_for


def simple(kind="memory", *more, channel="c"):
    lines = ["sources = r", f"channels = {channel}", "sinks = k", "sinks.k.type = null"]
    lines += ["sources.r.type = netcat", "sources.r.port = 1", f"channels.{channel}.type = {kind}"]
    return "\n".join([*lines, *more])


def size(runner, channel="c"):
    return runner.agent.channels[channel].size


def test_a_position_passes_a_memory_channel_only_when_the_sink_has_committed(tmp_path):
    source, sink = Script(numbered(30), size=10), Keeper(batch_size=5, limit=15)

    with running(tmp_path / "conf", simple(), r=source, k=sink) as runner:
        wait_for(lambda: len(sink.failed) > 1 and size(runner) == 15)
        assert source.positions == [0, 10]
        sink.allow()
        wait_for(lambda: source.positions == [0, 10, 20, 30])

    assert sink.bodies == numbered(30)


def test_a_position_passes_a_file_channel_at_once(tmp_path):
    source, sink = Script(numbered(30)), Keeper(limit=0)

    with running(tmp_path / "conf", simple("file"), drain=False, r=source, k=sink):
        wait_for(lambda: source.positions == [0, 30])


def test_a_full_channel_pauses_reading(tmp_path):
    source, sink = Script(numbered(5000), size=250), Keeper(limit=0)

    with running(tmp_path / "conf", simple(), r=source, k=sink) as runner:
        wait_for(lambda: len(sink.failed) > 2)
        assert (size(runner), source.running[0].at) == (100, 250)
        sink.allow()
        wait_for(lambda: source.positions[-1] == 5000)

    assert sink.bodies == numbered(5000)


@pytest.mark.parametrize("kind", ["memory", "file"])
def test_a_clean_stop_and_start_loses_and_repeats_nothing(tmp_path, home, kind):
    source, sink = Script(numbered(1000), size=333), Keeper(batch_size=7)
    text = simple(kind, "channels.c.capacity = 100")

    for limit in (0, 50, 400, 400, 990):
        sink.allow(limit), sink.failed.clear()
        with running(tmp_path / "conf", text, drain=False, r=source, k=sink):
            wait_for(lambda: sink.failed)
    sink.allow()
    with running(tmp_path / "conf", text, r=source, k=sink):
        pass

    assert sink.bodies == numbered(1000)
    assert not list(home.rglob("*.events"))


def test_what_a_source_has_in_hand_at_a_stop_enters_even_a_full_channel(tmp_path):
    class Holding(Script):
        def stop(self):
            return Events([b"in hand"])

    source, sink = Holding(numbered(100)), Keeper(limit=0)
    with running(tmp_path / "conf", simple(), drain=False, r=source, k=sink):
        wait_for(lambda: sink.failed)

    with running(tmp_path / "conf", simple(), r=Script(), k=(sink := Keeper())):
        pass
    assert sink.bodies == [*numbered(100), b"in hand"]


def test_saved_events_do_not_reach_an_unrelated_agent_of_the_same_name(tmp_path, caplog):
    with running(
        tmp_path / "one", simple(), drain=False, r=(source := Script()), k=Keeper(limit=0)
    ):
        source.send(b"private")

    other = simple().replace("port = 1", "port = 0")
    with running(tmp_path / "other", other, k=(sink := Keeper())):
        pass
    assert not sink.events and "undelivered events of another" in caplog.text

    with running(tmp_path / "moved", simple(), r=Script(), k=sink):
        pass
    assert sink.bodies == [b"private"]


def test_events_that_cannot_be_saved_hold_the_position_back(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    source, sink = Script(numbered(10)), Keeper(limit=0)
    with (
        pytest.raises(Exception, match="10 undelivered events could not be saved"),
        running(tmp_path / "conf", simple(), drain=False, r=source, k=sink),
    ):
        wait_for(lambda: sink.failed)
        monkeypatch.setattr(Folder, "write", full)

    assert source.positions == [0]


def test_a_batch_past_the_transaction_capacity_and_a_paused_agent_are_refused(tmp_path):
    source, sink = Script(), Keeper()

    def refused():
        try:
            source.send()
        except Refused as error:
            return str(error)

    with running(tmp_path / "conf", simple(), r=source, k=sink) as runner:
        with pytest.raises(Refused, match=r"transactionCapacity \(100\)"):
            source.send(*numbered(101))
        runner.cluster.deactivate("a")
        assert wait_for(refused) == "The agent is paused."

    assert refused() == "The agent is stopping." and not sink.events


def test_sinks_that_share_a_channel_split_its_events(tmp_path):
    both = threading.Barrier(2, timeout=30)

    class Meeting(Keeper):
        def deliver(self, events):
            if not self.events:
                both.wait()
            super().deliver(events)

    source, kept = Script(numbered(2000)), {"k": Meeting(10), "l": Meeting(10)}
    text = simple().replace("sinks = k", "sinks = k l\nsinks.l.type = null")
    with running(tmp_path / "conf", text, r=source, **kept):
        wait_for(lambda: source.positions[-1] == 2000)

    assert sorted(kept["k"].bodies + kept["l"].bodies) == sorted(numbered(2000))


def test_an_agent_with_no_source_empties_its_channel_and_names_may_coincide(tmp_path):
    source = Script(numbered(5))
    with running(tmp_path / "conf", simple("file"), drain=False, r=source, k=Keeper(limit=0)):
        wait_for(lambda: source.positions[-1])

    text = "channels = c\nsinks = c\nchannels.c.type = file\nsinks.c.type = null"
    with running(tmp_path / "conf", text, c=(sink := Keeper())):
        pass
    assert sink.bodies == numbered(5)


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("memory", "memory", "c"),
        ("memory", "file", "d"),
        ("file", "file", "c"),
        ("file", "memory", "c"),
    ],
)
def test_a_good_reload_loses_and_repeats_nothing(tmp_path, old, new, name):
    file, source, sink = tmp_path / "conf", Script(numbered(3000), size=70), Keeper(9, limit=200)
    added = "sources.r.interceptors = i", "sources.r.interceptors.i.type = static"

    with running(file, simple(old, "channels.c.capacity = 100"), r=source, k=sink) as runner:
        wait_for(lambda: sink.failed)
        file.write_text(agent_text("a", simple(new, *added, channel=name)))
        if (old, new) == ("file", "memory"):  # The old one is emptied first.
            sink.allow(1000)
        runner.reload(runner.agent.plan)
        sink.allow()
        wait_for(lambda: source.positions[-1] == 3000)

    assert sink.bodies == numbered(3000)
    assert (sink.events[0][0], sink.events[-1][0]) == ({}, {"key": "value"})


def test_a_bad_reload_leaves_the_running_configuration(tmp_path, caplog):
    file, source, sink = tmp_path / "conf", Script(), Keeper()
    (tmp_path / "taken").write_text("")
    unstartable = simple("file", f"channels.c.dataDirs = {tmp_path}/taken/data")

    with running(file, simple(), r=source, k=sink) as runner:
        plan = runner.agent.plan
        for text in simple("memry"), "", unstartable, None:
            file.unlink() if text is None else file.write_text(agent_text("a", text))
            assert runner.reload(plan) is plan
            source.send(b"still")

    assert sink.bodies == [b"still"] * 4
    assert caplog.text.count("runs as before") == 4 and len(source.running) == 2


def test_the_figures_count_events_and_show_a_channels_fill_and_a_failing_sink(tmp_path):
    source, sink = Script(numbered(50)), Keeper(batch_size=10, limit=20)

    with running(tmp_path / "conf", simple(), drain=False, r=source, k=sink) as runner:

        def settled():
            described = runner.cluster.describe("a")
            r, c, k = (described["components"][id] for id in "rck")
            counts = r["emitted"], c["executed"], c["emitted"], k["acked"]
            return counts == (50, 50, 20, 20) and "no more" in str(described) and c

        assert wait_for(settled)["metrics"]["channel_fill_percent"] == 30


def test_a_source_and_a_sink_are_an_ordinary_spout_and_bolt(cluster):
    source, sink = Script(numbered(5000)), Keeper(limit=0)
    cluster.submit("test", chain(source, sink))
    wait_for(lambda: sink.failed)
    assert source.positions == [0]

    sink.allow()
    source.send(b"put", k="v")
    assert ({"k": "v"}, b"put") in sink.events
    wait_for(lambda: source.positions[-1] == 5000)
    assert set(sink.bodies) == {*numbered(5000), b"put"}


def test_a_sink_takes_text_and_sets_aside_what_is_no_event(cluster):
    sink = Keeper()
    cluster.submit("test", chain(Rows([["é"], [7], [b"unusable"], ["\ud800"]], ["body"]), sink))

    assert cluster.wait("test", 30)["dead_letters"]["count"] == 3
    assert sink.events == [({}, "é".encode())]
    with pytest.raises(InvalidTopology, match="needs a field 'body'"):
        chain(Rows([], ["line"]), sink)


@pytest.mark.parametrize("kind", ["memory", "file"])
def test_racing_sources_and_flaky_sinks_deliver_each_event_once(tmp_path, monkeypatch, kind):
    class Flaky(Keeper):
        def deliver(self, events):
            if int(events.bodies[0][1:]) % 199 == 0 and events.bodies not in self.failed:
                self.failed.append(events.bodies)
                raise ConnectionError("not now")
            super().deliver(events)

    monkeypatch.setattr(log, "SEGMENT_BYTES", 5000)
    sources = {"r": Script(numbered(4000), size=130), "s": Script(numbered(4000, 8000), size=9)}
    kept = {"k": Flaky(7), "l": Flaky(40)}
    text = simple(kind, "channels.c.capacity = 150", "channels.c.transactionCapacity = 40")
    text = text.replace("sinks = k", "sinks = k l\nsinks.l.type = null\nchannels.c.keep-alive = 99")
    text = text.replace("sources = r", "sources = r s\nsources.s.type = netcat\nsources.s.port = 2")

    with running(tmp_path / "conf", text, **sources, **kept), ThreadPoolExecutor(4) as clients:
        list(clients.map(sources["r"].send, numbered(8000, 8500)))
        wait_for(lambda: all(each.positions[-1] == 4000 for each in sources.values()))

    assert sorted(kept["k"].bodies + kept["l"].bodies) == sorted(numbered(8500))


class Slow(Keeper):
    """Its peer has each batch at once, and answers when `answer` is set."""

    def __init__(self):
        super().__init__()
        self.answer = Shared()

    def deliver(self, events):
        super().deliver(events)
        wait_for(lambda: self.answer)


def test_a_stop_waits_for_the_answer_to_a_batch_in_flight(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(agent, "DRAIN_SECS", 0)
    monkeypatch.setattr(agent, "_HURRIED_SECS", 0)
    source, sink = Script(numbered(10)), Slow()

    def answer():
        wait_for(lambda: "Waiting for the sinks" in caplog.text)
        sink.answer.append(True)

    with ThreadPoolExecutor() as pool, running(tmp_path / "conf", simple(), r=source, k=sink):
        wait_for(lambda: sink.events)
        pool.submit(answer)

    assert sink.answer and "for the next start" not in caplog.text.partition("Waiting for the")[2]


def test_a_batch_that_is_taken_just_as_the_sinks_stop_is_not_repeated(tmp_path, monkeypatch):
    source, sink, taking, take = Script(numbered(10)), Keeper(), Shared(), Channel.take
    keep = Keeper.deliver

    def late_take(channel, most):
        taking.append(True)
        wait_for(lambda: runners and runners[0].agent._inlets["k"]._stopping.is_set())
        return take(channel, most)

    runners = []
    monkeypatch.setattr(Channel, "take", late_take)
    monkeypatch.setattr(Keeper, "deliver", lambda *given: time.sleep(0.1) or keep(*given))
    with running(tmp_path / "conf", simple(), drain=False, r=source, k=sink) as runner:
        runners.append(runner)
        channel = runner.agent.channels["c"]
        wait_for(lambda: taking)

    assert (sink.bodies, channel.size) == (numbered(10), 0)


def test_dead_letters_are_replayed_from_the_step_that_refused_them(tmp_path, home):
    out, source = tmp_path / "out", Script()
    keys = [f"sinks.k.{key}" for key in ("type = hdfs", f"hdfs.path = {out}/%Y")]
    keys += ["sinks.k.hdfs.fileType = DataStream", "sources.r.interceptors = i"]
    edit = "type = search_replace", "searchPattern = ^", "replaceString = >"
    keys += [f"sources.r.interceptors.i.{key}" for key in edit]
    route = "type = multiplexing", "header = kind", "mapping.known = c"
    keys += [f"sources.r.selector.{key}" for key in route]
    with running(tmp_path / "conf", simple("memory", *keys), r=source):
        source.send(b"unroutable", kind="other")
        source.send(b"no time", kind="known", timestamp="noon")
    letters = DeadLetters(read_settings({}).state_store, "a")
    assert letters.count() == 2 and not list(out.glob("*/*"))

    said = CliRunner().invoke(dead_letters, ["replay", "a"]).output
    assert "2 dead letters will be replayed" in said
    keys += ["sources.r.selector.default = c", "sinks.k.hdfs.useLocalTimeStamp = true"]
    with running(tmp_path / "conf", simple("memory", *keys), r=source):
        wait_for(lambda: not letters.count())

    lines = b"".join(path.read_bytes() for path in out.glob("*/*")).splitlines()
    assert sorted(lines) == [b">no time", b">unroutable"]


def test_dead_letters_that_cannot_be_stored_repeat_no_batch(tmp_path, monkeypatch):
    source, sink, tries, save = Script(), Keeper(), [], DeadLetters.save

    def full(*arguments):
        tries.append(True)
        if len(tries) <= 2:
            raise PystormError("No space left on device")
        save(*arguments)

    monkeypatch.setattr(DeadLetters, "save", full)
    route = "type = multiplexing", "header = kind", "mapping.known = c"
    text = simple("memory", *(f"sources.r.selector.{key}" for key in route))
    with running(tmp_path / "conf", text, r=source, k=sink):
        with pytest.raises(Refused, match="No space"):
            source.send(b"unroutable")
        source.send(b"good", b"unusable", kind="known")

    assert (sink.bodies, len(tries)) == ([b"good"], 3)


def test_an_event_that_is_too_large_for_a_tuple_is_a_dead_letter(cluster):
    source, sink, large = Script(), Keeper(), bytes(MAX_TUPLE_BYTES)
    cluster.submit("large", chain(source, sink), {"topology.workers": 1})
    wait_for(lambda: source.running)

    source.send(b"before", large, large[100:], k="v")
    source.send(large)

    assert list(map(len, sink.bodies)) == [6, len(large) - 100]
    assert DeadLetters(read_settings({}).state_store, "large").count() == 2


@pytest.mark.parametrize(
    ("more", "capacity"),
    [
        ([], 20_000),
        (["sinks.k.type = avro", "sinks.k.hostname = 127.0.0.1", "sinks.k.port = 1"], 20_000),
        (["channels.c.capacity = 100"], 100),
        (["sources = r n", "sources.n.type = netcat", "sources.n.port = 1"], 100),
        (["sinks = k n", "sinks.n.type = null"], 100),
    ],
)
def test_a_memory_channel_is_roomy_only_if_unsized_and_nothing_can_be_lost(
    tmp_path, more, capacity
):
    lines = ["sources = r", "channels = c", "sinks = k", "channels.c.type = memory"]
    lines += ["sources.r.type = spooldir", "sources.r.spoolDir = in", "sinks.k.type = file_roll"]
    lines += ["sinks.k.sink.directory = out", *more]
    (file := tmp_path / "conf").write_text(agent_text("a", "\n".join(lines)))

    assert agent.Agent(read_config(file, "a"), file).channels["c"].capacity == capacity
