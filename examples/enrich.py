"""Looks up each Kafka event's user over HTTP, and keeps the result in PostgreSQL.

    CREATE TABLE purchases (id bigint PRIMARY KEY, name text, cents bigint);
    DATABASE_URL=postgresql://... pystorm local examples/enrich.py NAME -- [SERVERS [TOPIC [API]]]

It reads records such as {"id": 1, "user": 7, "cents": 1250} from `purchases` on 127.0.0.1:9092,
and asks http://127.0.0.1:8000/users/7 for {"name": "Ann"}. While the service is down, slow or busy,
events wait. One that keeps getting a 500 becomes a dead letter, which can be replayed.
"""

import sys

import aiohttp

from pystorm import Bolt, Reject, Secret, TopologyBuilder
from pystorm.connectors.database import DatabaseSink
from pystorm.connectors.kafka import KafkaSpout


class Lookup(Bolt):
    outputs = ["id", "name", "cents"]
    concurrency, call_timeout = 50, 5

    def __init__(self, api):
        self.api = api

    async def initialize(self, conf, context):
        self.http = aiohttp.ClientSession(self.api)

    async def process(self, tup):
        match tup.values.value:
            case {"id": int(id), "user": int(user), "cents": int(cents)}:
                self.emit([id, await self.name_of(user), cents])
            case _:
                raise Reject("A purchase needs an id, a user and cents, all whole numbers.")

    async def name_of(self, user):
        async with self.http.get(f"/users/{user}") as response:
            if response.status == 404:
                raise Reject(f"There is no user {user}.")
            response.raise_for_status()
            return (await response.json())["name"]

    async def cleanup(self):
        await self.http.close()


def build(servers="127.0.0.1:9092", topic="purchases", api="http://127.0.0.1:8000"):
    builder = TopologyBuilder()
    builder.set_spout("events", KafkaSpout(topic, servers, format="json"))
    builder.set_bolt("lookup", Lookup(api), parallelism=2).shuffle_grouping("events")
    # With a key, an event that is replayed writes the same row again.
    table = DatabaseSink(Secret.env("DATABASE_URL"), "purchases", key="id")
    builder.set_bolt("save", table).fields_grouping("lookup", "id")
    return builder.create_topology()


topology = build(*sys.argv[1:4])
