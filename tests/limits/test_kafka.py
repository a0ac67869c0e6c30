"""The limits on Kafka's records and topics, and on Drill's queries, from both sides."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import reduce
from threading import Semaphore

import pytest

from drilling import Drill
from pystorm import PystormError
from pystorm.cli.drill_pages import add_drill_pages
from pystorm.connectors.kafka import KafkaSpout
from pystorm.flume.events import Events
from pystorm.flume.sinks.kafka import KafkaSink, Writer
from pystorm.sql.drill.service import QueryService
from pystorm.sql.storm import compile_script
from pystorm.testing import run
from support import chain, wait_for
from ui_site import Site

MIB = 1 << 20
LARGE = {"compression_type": "zstd", "max_request_size": 20 * MIB}


@pytest.fixture
def drill(kafka):
    return Drill(kafka)


@pytest.fixture
def site():
    with closing(Site(None, lambda app: add_drill_pages(app, {}))) as running:
        yield running


def keys(count):
    return {f"k{n}": n for n in range(count)}


def test_a_record_that_a_spout_reads(kafka):
    """The tuple has the record's other fields too."""
    sizes = 16 * MIB - 1024, 16 * MIB + 1
    kafka.write(topic := kafka.topic(), ["x" * size for size in sizes], client=LARGE)

    result = run(chain(KafkaSpout(topic, kafka.servers, until_end=True)), timeout=60)

    assert [len(row.value) for row in result["source"]] == [sizes[0]]
    [letter] = result.dead_letters
    assert letter.error.startswith("Offset 1 ") and "16 MiB" in letter.error


def test_a_message_that_is_a_sql_row(kafka):
    source, sink = kafka.topic(), kafka.topic()
    messages = ['{"S":"%s"}' % ("x" * (size - 8)) for size in (8 * MIB, 8 * MIB + 1)]
    kafka.write(source, messages, client=LARGE)
    options = f"bootstrap-servers={kafka.servers}&follow=false"
    script = f"""
        CREATE EXTERNAL TABLE SRC (S VARCHAR PRIMARY KEY)
            LOCATION 'kafka://{source}?{options}';
        CREATE EXTERNAL TABLE DST (N INT PRIMARY KEY) LOCATION 'kafka://{sink}?{options}';
        INSERT INTO DST SELECT CHAR_LENGTH(S) FROM SRC
    """

    [letter] = run(compile_script(script)).dead_letters

    assert list(map(json.loads, kafka.values(sink))) == [{"N": 8 * MIB - 8}]
    assert letter.error.startswith("Offset 1 ") and "too large for a row" in letter.error


def test_the_fields_of_a_topic(drill):
    drill.make_json(keys(2000))
    assert drill.table("SELECT * FROM {}").select(list(keys(2000))).to_pylist() == [keys(2000)]

    drill.kafka.write(drill.topic, ['{"another": 1}'])
    with pytest.raises(PystormError, match="over 2000 different fields"):
        drill.table("SELECT * FROM {}")
    assert drill.column("SELECT another FROM {}") == [None, 1]


def test_an_object_in_a_message(drill):
    def nested(depth):
        return reduce(lambda inner, _: {"a": inner}, range(depth), 7)

    message = {"wide": keys(2000), "wider": keys(2001), "deep": nested(20), "deeper": nested(21)}
    drill.make_json(message)

    [(wide, wider, deep, deeper)] = drill.rows("SELECT wide, wider, deep, deeper FROM {}")

    assert (wide, deep) == (keys(2000), nested(20))
    assert json.loads(wider) == keys(2001)
    assert json.loads(reduce(dict.get, "a" * 20, deeper)) == nested(1)


def test_a_result_on_the_query_page(drill, site):
    drill.make_json(*({"n": n} for n in range(1001)))
    for rows, columns, heading in (
        (1000, 1, "1,000 rows"),
        (1001, 1, "The first 1,000 rows"),
        (500, 100, "500 rows"),
        (501, 100, "The first 500 rows"),
    ):
        selected = ", ".join(f"n AS c{column}" for column in range(columns))
        query = drill.sql(f"SELECT {selected} FROM {{}} WHERE n < {rows}")

        assert f"<h2>{heading} " in site.ask("/query", "POST", form={"query": query}).text


def test_the_text_of_a_query_over_http(drill, site):
    query = drill.make_json({"n": 7}).sql("SELECT n FROM {} /*%s*/")

    def answer(size):
        body = json.dumps({"query": query % ("x" * (size - len(query) + 2))})
        return site.ask("/query.json", "POST", body=body)

    assert json.loads(answer(MIB - 100).text)["rows"] == [{"n": 7}]
    assert answer(MIB + 1).status == 413


def test_queries_at_once(site, monkeypatch):
    began, turns, run = [], Semaphore(0), QueryService.run

    def held(service, question, *more):
        began.append(question)
        assert turns.acquire(timeout=30)
        return run(service, question, *more)

    def ask(number):
        body = json.dumps({"query": f"SELECT {number} AS n"})
        return json.loads(site.ask("/query.json", "POST", body=body).text)["rows"]

    monkeypatch.setattr(QueryService, "run", held)
    with ThreadPoolExecutor(5) as pool:
        answers = pool.map(ask, range(5))
        wait_for(lambda: len(began) >= 4)
        # It is served on the same threads, so by then a fifth that could begin has done so.
        assert site.ask("/query").status == 200
        assert len(began) == 4

        for _ in range(5):
            turns.release()
        assert list(answers) == [[{"n": number}] for number in range(5)]


def test_topics_that_a_flume_sink_keeps_open(kafka, monkeypatch):
    closed, close = [], Writer.close
    monkeypatch.setattr(Writer, "close", lambda writer: (closed.append(writer), close(writer)))
    topics = [kafka.topic() for _ in range(65)]
    with closing(KafkaSink(kafka.servers)) as sink:
        sink.open()

        def closed_after(*chosen):
            assert not sink.transact(Events.of([({"topic": each}, b"x") for each in chosen]))
            return len(closed)

        assert closed_after(*topics[:64]) == closed_after(*topics[:64]) == 0
        assert closed_after(topics[64]) == 1
        assert closed_after(topics[0]) == 2

    assert [len(kafka.values(topics[n])) for n in (0, 63, 64)] == [3, 2, 1]
