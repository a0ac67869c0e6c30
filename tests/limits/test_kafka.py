"""The limits on Kafka's records and on Drill's queries, from both sides."""

import json
from contextlib import closing
from functools import reduce

import pytest

from drilling import Drill
from pystorm import PystormError
from pystorm.cli.drill_pages import add_drill_pages
from pystorm.connectors.kafka import KafkaSpout
from pystorm.sql.storm import compile_script
from pystorm.testing import run
from support import chain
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
