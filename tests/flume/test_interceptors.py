import socket
import time

import pytest

from flume_agents import agent_text
from pystorm.flume.config import read_config
from pystorm.flume.events import Events
from pystorm.topology.errors import InvalidTopology

AGENT = """
sources = r
channels = c
channels.c.type = memory
sources.r.type = netcat
sources.r.port = 4141
sources.r.channels = c
sources.r.interceptors = i
"""
NOT_UTF8 = b"caf\xe9 \xff\x00"


@pytest.fixture
def intercept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def intercept(settings, bodies, headers=None):
        """`settings` are separated by semicolons. Both forms of a batch must fare alike."""
        lines = "".join(f"sources.r.interceptors.i.{each}\n" for each in settings.split("; "))
        (tmp_path / "flume.conf").write_text(agent_text("a", AGENT + lines))
        (part,) = read_config("flume.conf", "a", strict=True).sources["r"].interceptors
        own = dict(headers or {})
        shared, each = (list(part.build()(Events(bodies, h))) for h in (own, [own] * len(bodies)))
        assert own == (headers or {})
        assert shared == each or "timestamp" in settings
        return shared

    return intercept


def test_groups_become_headers(intercept):
    settings = (
        r"type regex_extractor; regex ^(\\w+):(\\d)?; serializers a b; "
        "serializers.a.name kind; serializers.b.name level"
    )
    bodies = [b"foo:1 x", b"bar:2 x", b"plain", b"foo:1 y", b"baz:" + NOT_UTF8, "é:1".encode()]

    headers, after = zip(*intercept(settings, bodies), strict=True)

    foo, bar = {"kind": "foo", "level": "1"}, {"kind": "bar", "level": "2"}
    assert headers == (foo, bar, {}, foo, {"kind": "baz"}, {})
    assert list(after) == bodies


def test_a_time_in_the_body_becomes_the_timestamp(intercept):
    settings = (
        r"type regex_extractor; regex \\[(.*)]; serializers t; serializers.t.name timestamp; "
        "serializers.t.type org.apache.flume.interceptor.RegexExtractorInterceptorMillisSerializer"
        "; "
        "serializers.t.pattern dd/MMM/yyyy:HH:mm:ss.SSS Z"
    )
    ((headers, _),) = intercept(settings, [b"[23/Jun/2012:15:46:33.234 +0200] GET /"])
    assert headers == {"timestamp": "1340459193234"}


def test_a_filter_searches_and_keeps_bytes(intercept):
    bodies = [b"an ERROR", b"fine", b"ERROR " + NOT_UTF8]
    kept = intercept("type regex_filter; regex ERROR", bodies)
    others = intercept("type REGEX_FILTER; regex ERROR; excludeEvents true", bodies)
    assert ([body for _, body in kept], others) == (bodies[::2], [({}, b"fine")])


def test_replacing_is_javas_and_leaves_other_bytes_alone(intercept):
    settings = r"type search_replace; searchPattern (\\d+)(?<u>.); replaceString ${u}\\$$1"
    assert intercept(settings, [NOT_UTF8 + "12€ 3é".encode()]) == [
        ({}, NOT_UTF8 + "€$12 é$3".encode())
    ]
    assert intercept("type search_replace; searchPattern ^a; replaceString", [b"aa"])[0][1] == b"a"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("type static; key a; value 2", {"a": "1", "ab": "1"}),
        ("type static; key a; value 2; preserveExisting false", {"a": "2", "ab": "1"}),
        ("type host; hostHeader a; useIP false", {"a": socket.getfqdn(), "ab": "1"}),
        ("type remove_header; withName a", {"ab": "1"}),
        ("type remove_header; fromList x , ab", {"a": "1"}),
        ("type remove_header; matching a.", {"a": "1"}),
        ("type timestamp; headerName a; preserveExisting true", {"a": "1", "ab": "1"}),
    ],
)
def test_headers_are_set_and_removed(intercept, settings, expected):
    assert intercept(settings, [b"x"], {"a": "1", "ab": "1"}) == [(expected, b"x")]


def test_the_timestamp_is_now(intercept):
    before = time.time_ns() // 10**6
    java = "type org.apache.flume.interceptor.TimestampInterceptor$Builder"
    ((headers, _),) = intercept(f"{java}; headerName timestamp", [b"x"], {"timestamp": "1"})
    assert before <= int(headers["timestamp"]) <= time.time() * 1000


def test_a_python_function_changes_splits_and_drops(intercept, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def words(event):\n"
        "    event.headers['seen'] = 'yes'\n"
        "    return [type(event)(event.headers, word) for word in event.body.split()]\n"
        "def forgetful(event):\n"
        "    event.body = b''\n"
    )
    seen = {"seen": "yes"}

    assert intercept("type python; function mine.py:words", [b"a b", b""]) == [
        (seen, b"a"),
        (seen, b"b"),
    ]
    assert intercept("type python; function copy:copy", [b"a"]) == [({}, b"a")]
    with pytest.raises(TypeError, match=r"\[\] to drop"):
        intercept("type python; function mine.py:forgetful", [b"a"])
    for wrong in ("mine.py:other", "missing.py:words", "no_such_module:words"):
        with pytest.raises(InvalidTopology, match=r"line 9: .*file\.py:name"):
            intercept(f"type python; function {wrong}", [])
