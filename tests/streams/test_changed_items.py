"""A step that changes its item in place, and then raises."""

import heapq
import random
import threading
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from functools import cache, partial
from operator import itemgetter, methodcaller
from types import SimpleNamespace

import numpy as np
import pytest

from pystorm import Retry
from pystorm.engine.values import unpack
from pystorm.streams import StreamBuilder
from pystorm.streams.copies import copies_of
from pystorm.streams.writes import may_write
from pystorm.testing import run
from pystorm.topology.tuples import make_values
from stateful import Ledger, Log
from support import Shared


def begin(items):
    streams = StreamBuilder(parallelism=2, retry=Retry(attempts=2, backoff=0))
    return streams, streams.new_stream(Log([[item] for item in items], partitions=1))


def results(streams, stream):
    stream.to(sink := Ledger())
    letters = run(streams.build(), raise_errors=False).dead_letters
    return sink.output, letters


def order_lines(orders):
    """Every kind of step, and most change what they are given."""
    wanted = orders.filter(lambda order: order.pop("wanted"))
    lines = wanted.flat_map(lambda order: iter(order.pop("lines")))
    return lines.peek(lambda line: line.update(n=line["n"] + 1)).map(lambda line: [line])


@pytest.mark.parametrize("seed", range(5))
def test_a_step_that_changes_its_item_and_raises_gets_it_again_as_it_was(seed):
    chance = random.Random(seed)
    numbers = iter(range(0, 10**6, 2))
    orders = [
        {"wanted": chance.random() < 0.7, "lines": [{"n": next(numbers)} for _ in range(size)]}
        for size in chance.choices(range(4), k=1500)
    ]
    expected = [line["n"] + 1 for order in orders if order["wanted"] for line in order["lines"]]
    flaky, bad = Shared(chance.sample(expected, 20)), sorted(chance.sample(expected, 5))

    def take(item):
        n = item[0].pop("n")
        if n in bad:
            raise ValueError("never")
        if n in flaky:
            flaky.remove(n)
            raise ValueError("not now")
        return n

    streams, source = begin(orders)
    found, letters = results(streams, order_lines(source).map(take))

    assert sorted(n for (n,) in found) == [n for n in expected if n not in bad]
    assert sorted(unpack(letter.values)[1][0]["n"] for letter in letters) == bad
    assert all("never" in letter.error for letter in letters)


def test_an_item_that_is_tried_again_may_fail_at_a_later_step():
    flaky = Shared(["split", "take"])

    def split(order):
        lines = order.pop("lines")
        if len(lines) > 1 and "split" in flaky:
            raise ValueError(flaky.pop(0))
        return lines

    def take(line):
        if (n := line.pop("n")) == 3 and flaky:
            raise ValueError(flaky.pop())
        return n

    streams, orders = begin([{"lines": [{"n": n} for n in each]} for each in ([1], [2, 3])])
    found, letters = results(streams, orders.flat_map(split).map(take))
    assert (found, letters, list(flaky)) == ([(1,), (2,), (3,)], [], [])


@pytest.mark.parametrize("first", [True, False], ids=["first step", "later step"])
@pytest.mark.parametrize(
    "last",
    [
        lambda items: items.map(lambda item: 1 // item.pop("n")),
        lambda items: items.filter(lambda item: 1 // item.pop("n")),
        lambda items: items.flat_map(lambda item: (1 // item.pop(key) for key in "n")),
        lambda items: items.key_by(lambda item: 1 // item.pop("n")).count().final(),
        lambda items: items.sum(lambda item: 1 // item.pop("n")).final(),
        lambda items: items.branch(lambda item: 1 // item.pop("n"))[0],
    ],
)
def test_a_dead_letter_has_the_whole_item(last, first):
    streams, items = begin([{"n": n % 3 and 1, "id": n} for n in range(7)])
    _, letters = results(streams, last(items if first else items.map(dict)))
    kept = sorted((unpack(letter.values)[1] for letter in letters), key=itemgetter("id"))
    assert kept == [{"n": 0, "id": n} for n in (0, 3, 6)]


def test_no_earlier_step_is_called_again():
    seen = Shared([])
    streams, lines = begin("abc")
    items = lines.peek(lambda line: seen.append(line)).map(list)
    _, [letter] = results(streams, items.map(lambda item: 1 / (item.pop() != "b")))
    assert ("".join(seen), unpack(letter.values)[1]) == ("abc", ["b"])


def test_copies_have_the_data_and_share_the_rest():
    @dataclass
    class Local:
        tags: list

    lock, when = threading.Lock(), datetime(2020, 1, 1)
    record = make_values(("at", "value"), (when, {"a": Local([1]), "lock": lock}))
    items = [record, defaultdict(lambda: 5, a=1), np.zeros(2), "text"]
    copies = copies_of(items)
    record.value["a"].tags.clear()
    items[1].clear()
    items[2] += 1

    assert (copies(0).at, copies(0).value) == (when, {"a": Local([1]), "lock": lock})
    assert (copies(1)["a"], copies(1)["b"], list(copies(2)), copies(3)) == (1, 5, [0, 0], "text")


def store(item):
    item["a"] = 1


def extend(item):
    tags = item["tags"]
    tags += [1]


def read(item):
    return item["a"] + 1 if item else read({"a": 1})


class Helper:
    def __init__(self, function):
        self.function = function

    def __call__(self, item):
        return self.apply(item)

    def apply(self, item):
        return self.function(item) if item else self.apply({"a": 1})

    @staticmethod
    def store(item):
        item["a"] = 1


@pytest.mark.parametrize(
    "around",
    [
        lambda function: function,
        lambda function: lambda item: [function(each) for each in item],
        lambda function: lambda item, call=function: call(item),
        lambda function: partial(function),
        lambda function: partial(lambda calls, item: calls[0](item), [function]),
        lambda function: partial(lambda calls, item: calls["a"](item), {"a": function}),
        lambda function: partial(lambda it, item: it.a.b(item), nested(function)),
        lambda function: Helper(function),
        lambda function: Helper(function).apply,
        lambda function: cache(function),
    ],
)
def test_a_write_is_found_in_whatever_a_function_calls(around):
    assert (may_write(around(store)), may_write(around(read))) == (True, False)


def nested(function):
    return SimpleNamespace(a=SimpleNamespace(b=Helper(function)))


def test_the_kinds_of_write():
    writers = [extend, dict.popitem, methodcaller("pop"), random.shuffle, heapq.heappop]
    writers += [lambda item: store(item), lambda item: Helper.store(item)]
    assert all(map(may_write, writers))


def test_usual_steps_need_no_copies():
    names = {"a": "b"}
    readers = [str.split, len, dict, itemgetter("a"), lambda item: names[item.value["a"]]]
    readers += [lambda item: {**item, "b": float(item.get("a", "").strip()) >= 1}]
    assert not any(map(may_write, readers))
