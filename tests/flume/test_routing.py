"""Selectors and sink groups."""

import json
from base64 import b64decode
from collections import Counter

import pytest

from flume_agents import Keeper, Script, numbered, running
from pystorm.flume.groups import Failover, LoadBalance, Processor, Turns
from pystorm.flume.outlet import Refused
from support import ROOT, pystorm, wait_for

NAMES = "s1", "s2", "s3"
ONE_CHANNEL = """
sources = r
channels = c
sources.r.type = netcat
sources.r.port = 1
channels.c.type = memory
channels.c.capacity = 1000
"""


def three_channels(source_keys, capacity=100):
    text = f"""
        sources = r
        channels = c1 c2 c3
        sinks = s1 s2 s3
        sources.r.type = netcat
        sources.r.port = 1
        sources.r.channels = c1 c2 c3
        channels.c3.capacity = {capacity}
        channels.c3.keep-alive = 0
    """
    lines = [*map(str.strip, text.splitlines())]
    lines += [f"sources.r.{key}" for key in source_keys.split("; ")]
    for n in "123":
        lines += f"channels.c{n}.type = memory", f"sinks.s{n}.type = null"
        lines += [f"sinks.s{n}.channel = c{n}"]
    return "\n".join(lines)


def sinks(**options):
    return {name: Keeper(**options) for name in NAMES}


def test_case_9_extract_then_route(tmp_path):
    keys = (
        "interceptors = x; interceptors.x.type = regex_extractor; "
        r"interceptors.x.regex = ^(\\w+):(\\d); interceptors.x.serializers = a b; "
        "interceptors.x.serializers.a.name = kind; interceptors.x.serializers.b.name = level; "
        "selector.type = multiplexing; selector.header = kind; selector.mapping.foo = c1 c2; "
        "selector.optional.foo = c2 c3; selector.mapping.bar = c2; selector.default = c1 c3"
    )
    source, kept = Script(), sinks()

    with running(tmp_path / "conf", three_channels(keys), r=source, **kept):
        source.send(b"foo:1 x", b"bar:2 x", b"baz:3 x", b"plain")

    foo, bar, baz = (
        ({"kind": kind, "level": level}, f"{kind}:{level} x".encode())
        for kind, level in [("foo", "1"), ("bar", "2"), ("baz", "3")]
    )
    assert kept["s1"].events == [foo, baz, ({}, b"plain")]
    assert kept["s2"].events == [foo, bar]
    assert sorted(kept["s3"].events, key=repr) == [baz, foo, ({}, b"plain")]


def test_what_cannot_be_routed_or_delivered_is_listed_as_dead_letters(tmp_path):
    keys = "selector.type = multiplexing; selector.header = kind; selector.mapping.foo = c1"
    source, kept = Script(), sinks()

    with running(tmp_path / "conf", three_channels(keys), r=source, **kept):
        source.send(b"lost\xff", kind="other")
        source.send(b"good", b"unusable", kind="foo")

    letters = json.loads(pystorm("dead-letters", "list", "a", "--json").stdout)
    assert kept["s1"].bodies == [b"good"]
    assert [each["component"] for each in letters] == ["r", "s1"]
    assert "no channel" in letters[0]["error"] and b64decode(letters[0]["values"][1]) == b"lost\xff"


def test_an_event_that_makes_an_interceptor_raise_is_set_aside_alone(tmp_path, monkeypatch):
    (tmp_path / "picky.py").write_text(
        "def check(event):\n    assert event.body != b'e5'\n    return event\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    keys = "interceptors = x; interceptors.x.type = python; interceptors.x.function = picky:check"
    source, kept = Script(numbered(20)), sinks()

    with running(tmp_path / "conf", three_channels(keys), r=source, **kept):
        wait_for(lambda: source.positions[-1] == 20)

    (letter,) = json.loads(pystorm("dead-letters", "list", "a", "--json").stdout)
    assert kept["s1"].bodies == numbered(5) + numbered(6, 20)
    assert "AssertionError" in letter["error"]


def test_a_full_optional_channel_holds_up_nothing_and_a_required_one_refuses(tmp_path, caplog):
    source, kept = Script(numbered(50)), sinks() | {"s3": Keeper(limit=0)}
    text = three_channels("selector.optional = c3", capacity=5)
    with running(tmp_path / "conf", text, drain=False, r=source, **kept):
        wait_for(lambda: source.positions[-1] == 50)
        source.send(b"more")
    assert "It is optional" in caplog.text

    text = three_channels("selector.type = replicating", capacity=5)
    with (
        running(tmp_path / "conf", text, drain=False, r=source, **kept),
        pytest.raises(Refused, match="'c3' is full"),
    ):
        source.send(b"refused")


@pytest.mark.parametrize("policy", ["round_robin", "random"])
def test_load_balancing_gives_each_event_to_one_channel(tmp_path, policy):
    keys = f"selector.type = load_balancing; selector.policy = {policy}"
    source, kept = Script(numbered(300), size=7), sinks()

    with running(tmp_path / "conf", three_channels(keys), r=source, **kept):
        wait_for(lambda: source.positions[-1] == 300)

    assert sorted(body for each in kept.values() for body in each.bodies) == sorted(numbered(300))
    assert all(abs(len(each.events) - 100) <= 30 * (policy == "random") for each in kept.values())


def group(keys):
    lines = ["sinks = s1 s2 s3", "sinkgroups = g", "sinkgroups.g.sinks = s1 s2 s3"]
    lines += [f"sinks.{name}.type = null" for name in NAMES]
    lines += [f"sinkgroups.g.processor.{key}" for key in keys.split("; ")]
    return ONE_CHANNEL + "\n".join(lines)


def totals(kept):
    return [len(each.events) for each in kept.values()]


def test_case_10_failover(tmp_path):
    keys = "type = failover; priority.s1 = 3; priority.s2 = 2; priority.s3 = 1; maxpenalty = 0"
    source, kept = Script(), sinks(batch_size=1)
    kept["s1"].allow(10), kept["s2"].allow(50)

    def totals_after(count):
        source.lines += numbered(count)
        wait_for(lambda: source.positions[-1] == len(source.lines))
        return totals(kept)

    with running(tmp_path / "conf", group(keys), r=source, **kept):
        assert totals_after(15) == [10, 5, 0]
        assert totals_after(50) == [10, 50, 5]
        kept["s2"].allow(70)
        assert totals_after(100) == [10, 70, 85]


@pytest.mark.parametrize(("s2_takes", "expected"), [(300, [100, 100, 100]), (0, [100, 0, 200])])
def test_case_10_load_balance(tmp_path, s2_takes, expected):
    source, kept = Script(numbered(300)), sinks(batch_size=1)
    kept["s2"].allow(s2_takes)

    with running(tmp_path / "conf", group("type = load_balance"), r=source, **kept):
        wait_for(lambda: source.positions[-1] == 300)

    assert totals(kept) == expected


def test_the_manuals_group_prefers_the_near_sink(tmp_path):
    page = (ROOT / "docs/flume.md").read_text().partition("## Sink groups")[2]
    lines = page.partition("```properties")[2].partition("```")[0].replace("web.", "")
    lines += "sinks = far near\nsinks.near.type = null\nsinks.far.type = null\n"
    source, near, far = Script(numbered(9)), Keeper(1, limit=5), Keeper()

    with running(tmp_path / "conf", ONE_CHANNEL + lines, r=source, near=near, far=far):
        wait_for(lambda: source.positions[-1])

    assert (near.bodies, far.bodies) == (numbered(5), numbered(5, 9))


def tries(processor, names, failing, secs):
    """When each sink is given a batch, with one on offer every tenth of a second."""
    turns, times = Turns(processor, names), {name: [] for name in names}
    for now in (tenths / 10 for tenths in range(10 * secs)):
        while sink := turns.whose(now, lambda _: True):
            times[sink].append(now)
            if sink not in failing:
                turns.succeeded()
                break
            turns.failed(now)
    return times


def test_a_failed_sink_rests_twice_as_long_each_time_up_to_the_penalty():
    times = tries(Failover({"s1": 1, "s2": -1}, 10), NAMES, {"s1"}, 40)

    assert times["s1"] == [0, 2, 6, 14, 24, 34]
    assert len(times["s2"]) == 400 and not times["s3"]


def test_backoff_spares_a_failing_sink_and_shares_its_load():
    counts = Counter(
        {k: len(v) for k, v in tries(LoadBalance(backoff=True), NAMES, {"s2"}, 30).items()}
    )

    assert counts["s2"] <= 5 and abs(counts["s1"] - counts["s3"]) <= 5


@pytest.mark.parametrize("processor", [Processor(), Failover(), LoadBalance("random", True)])
def test_when_all_fail_each_is_retried_within_five_seconds_for_ever(processor):
    for times in tries(processor, NAMES, NAMES, 300).values():
        gaps = [later - earlier for earlier, later in zip(times, [*times[1:], 300], strict=True)]
        assert max(gaps) <= 5 and len(times) < 300
