"""A Drill session on a test's broker."""

import json
from contextlib import suppress

import psutil
import pyarrow as pa

from pystorm.sql.drill import DrillSession
from pystorm.sql.drill.plugins import Plugin, Plugins
from pystorm.sql.session import Job

ENDLESS = "SELECT sum(a.n * b.n + c.n * d.n) FROM {} a, {} b, {} c, {} d"


def plugin(servers, **more):
    return {"type": "kafka", "kafkaConsumerProps": {"bootstrap.servers": servers, **more}}


def point_at(servers, name="kafka", **more):
    Plugins().save(Plugin.parse(name, plugin(servers, **more)))


def query_processes():
    found = []
    for each in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            found += [each] * ("pystorm.sql.drill.child" in each.cmdline())
    return found


class Drill:
    """In its SQL, `{}` stands for the topic that was last made."""

    def __init__(self, kafka):
        point_at(kafka.servers)
        self.kafka, self.session, self.topic = kafka, DrillSession({}), None

    def make(self, *values, partitions=1, **options):
        self.topic = self.kafka.topic(partitions, retention_ms=-1)
        self.kafka.write(self.topic, values, **options)
        return self

    def make_json(self, *objects):
        return self.make(*map(json.dumps, objects))

    def sql(self, text):
        return text.replace("{}", f"kafka.`{self.topic}`")

    def table(self, script):
        self.said = []
        for statement in self.session.statements(self.sql(script)):
            with Job(self.said.append, self.said.append) as job:
                result = self.session.execute(statement, job)
                table = pa.Table.from_batches(result.batches, result.schema)
        return table

    def rows(self, script):
        return list(zip(*(each.to_pylist() for each in self.table(script).columns), strict=True))

    def column(self, script):
        return self.table(script)[0].to_pylist()

    def set(self, option, value="true"):
        self.table(f"ALTER SESSION SET `{option}` = {value}")

    def scanned(self, query):
        [(_, plan)] = self.rows(f"EXPLAIN PLAN FOR {query}")
        return sum(each["endOffset"] - each["startOffset"] for each in json.loads(plan)["scan"])


def random_condition(rng, depth, alias):
    """For up to 3 partitions and 30 offsets and timestamps, and a field `n`."""
    if depth and rng.random() < 0.8:
        sides = tuple(random_condition(rng, depth - 1, alias) for _ in range(2))
        return rng.choice(["(%s AND %s)", "(%s OR %s)", "(%s AND NOT %s)"]) % sides
    column = rng.choice(["kafkaPartitionId", "kafkaMsgOffset", "kafkaMsgTimestamp"] * 3 + ["n"])
    number = rng.randrange(-1, 4 if column == "kafkaPartitionId" else 32)
    value = (
        rng.choice(["%d"] * 8 + ["%d.5", "%d.5e0", "%d.0", "%d + 1", "'%d'", "%d + NULL"]) % number
    )
    column = rng.choice(["%s"] * 10 + ["CAST(%s AS DOUBLE)", "%s / 2"]) % f"{alias}.{column}"
    if rng.random() < 0.15:
        return column + rng.choice([" IN (%s, 2)", " NOT IN (%s, 2)", " BETWEEN %s AND 20"]) % value
    return f" {rng.choice(['=', '<>', '<', '<=', '>', '>='])} ".join(rng.sample([column, value], 2))
