"""A UI on loopback, and topologies that give it something to show."""

import http.client
import logging
import time
from contextlib import closing
from urllib.parse import urlencode, urlsplit

from pystorm import Bolt, Reject, Spout, StatefulBolt, TopologyBuilder
from pystorm.cluster.keys import Keys, store_secret
from pystorm.cluster.tickets import sign_in_link
from pystorm.ui.application import application
from pystorm.ui.serving import HTTPServer
from pystorm.ui.source import Source

MARKUP = "<img src=x onerror=alert(1)>\"'{{7*7}}&amp;"


def ask(url, method="GET", form=None, tls=None, body=None, **headers):
    """Follows no redirect and uses no proxy. The answer has `text`."""
    parts = urlsplit(url)
    if tls:
        connection = http.client.HTTPSConnection(parts.netloc, context=tls)
    else:
        connection = http.client.HTTPConnection(parts.netloc)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    if form is not None:
        headers["Content-Type"] = "application/x-www-form-urlencoded"
        body = urlencode(form)
    with closing(connection):
        connection.request(method, f"{parts.path}?{parts.query}", body, headers)
        answer = connection.getresponse()
        answer.text = answer.read().decode()
    return answer


class Site:
    def __init__(self, control, extend=lambda app: None):
        store_secret()
        self.keys = Keys()
        self.app = application(Source(control), self.keys)
        extend(self.app)
        self._server = HTTPServer(self.app, "127.0.0.1", [0], "")
        self.url, self.close = self._server.url, self._server.close

    def link(self, role="full", age_secs=0):
        return sign_in_link(self.keys, self.url, role, time.time() - age_secs)

    def ask(self, path, method="GET", role="full", **more):
        bearer = f"Bearer {self.keys.token(role)}"
        return ask(self.url + path, method, Authorization=bearer, **more)


class Orders(Spout):
    outputs = ["customer", "amount"]

    def __init__(self, pause=0.01, batch=1):
        self.pause, self.batch, self.number = pause, batch, 0

    def next_tuple(self):
        time.sleep(self.pause)
        for _ in range(self.batch):
            self.number += 1
            self.emit([f"customer-{self.number % 7}", self.number], tup_id=self.number)


class Pass(Bolt):
    outputs = ["customer", "amount"]

    def __init__(self, pause=0.0):
        self.pause = pause

    def process(self, tup):
        if self.pause:
            self.look_up()
        self.emit(tup.values)

    def look_up(self):
        time.sleep(self.pause)


class Absorb(Pass):
    def process(self, tup):
        pass


class Totals(StatefulBolt):
    def process(self, tup):
        self.state[tup.values[0]] = self.state.get(tup.values[0], 0) + tup.values[1]


class Marked(Spout):
    outputs = ["value"]

    def next_tuple(self):
        time.sleep(0.05)
        self.emit([MARKUP], tup_id=time.monotonic_ns())


class Picky(Bolt):
    """Raises on its first tuple, rejects the next two, and takes all others."""

    seen = 0

    def process(self, tup):
        self.seen += 1
        logging.getLogger("picky").warning("line %d %s", self.seen, MARKUP)
        if self.seen == 1:
            raise ValueError(MARKUP)
        if self.seen < 4:
            raise Reject(MARKUP)


def orders(slow=0.0, stateful=False):
    builder = TopologyBuilder()
    builder.set_spout("orders", Orders(batch=20 if slow else 1))
    builder.set_bolt("enrich", Pass(slow), 2, tasks=4).shuffle_grouping("orders")
    builder.set_bolt("totals", Totals() if stateful else Absorb()).fields_grouping(
        "enrich", ["customer"]
    )
    return builder.create_topology()


def marked():
    builder = TopologyBuilder()
    builder.set_spout("..", Marked())
    builder.set_bolt(MARKUP, Picky()).shuffle_grouping("..")
    return builder.create_topology({"note": MARKUP, "db.password": "hunter2"})


class Unreadable(Spout):
    outputs = ["value"]

    def next_tuple(self):
        time.sleep(0.05)
        self.dead_letter(["?"], "It cannot be read.")


def unreadable():
    builder = TopologyBuilder()
    builder.set_spout("source", Unreadable())
    return builder.create_topology()


def fifty():
    """Seven branches of seven bolts, which cross over, with a cycle and a loop."""
    builder = TopologyBuilder()
    builder.set_spout("orders", Orders(0.2))
    for branch in range(7):
        for step in range(7):
            last = step == 6 or (branch, step) == (3, 5)
            bolt = builder.set_bolt(f"step-{branch}-{step}", Absorb() if last else Pass())
            bolt.shuffle_grouping(f"step-{branch}-{step - 1}" if step else "orders")
            if step == 3 and branch % 3 == 1:
                bolt.fields_grouping(f"step-{branch - 1}-1", ["customer"])
            if (branch, step) in ((3, 2), (6, 6)):
                bolt.shuffle_grouping("step-3-5" if branch == 3 else "step-6-6")
    return builder.create_topology()
