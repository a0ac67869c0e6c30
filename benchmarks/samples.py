"""Seeded inputs with the shapes of real ones. Each is a cached folder of two files."""

import csv
import itertools
import json
import random
from datetime import UTC, datetime, timedelta
from pydoc_data.topics import topics

from racing import cached

START = datetime(2026, 3, 1, tzinfo=UTC)


def prose(rng):
    """Python's own language reference, over and over."""
    return itertools.cycle(line for text in topics.values() for line in text.splitlines())


def _skewed(rng, count):
    return int(count ** rng.random())


def access_log(rng):
    agents = "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0", "curl/8.5.0"
    for number in itertools.count():
        at, client = START + timedelta(seconds=number // 200), _skewed(rng, 65_536)
        yield (
            f"198.51.{client >> 8}.{client & 255} - - [{at:%d/%b/%Y:%H:%M:%S %z}] "
            f'"GET /item/{_skewed(rng, 9999)}?ref=é HTTP/1.1" {rng.choice([200] * 9 + [404])} '
            f'{rng.randrange(90_000)} "-" "{rng.choice(agents)}"'
        )


def unique(rng):
    return (rng.randbytes(16).hex() for _ in itertools.count())


def hot(rng):
    """Nine in ten are one key."""
    return ("hot" if rng.random() < 0.9 else str(rng.randrange(999)) for _ in itertools.count())


def wide(rng):
    makers = rng.random, lambda: rng.randrange(10**6), lambda: rng.randbytes(6).hex()
    return (json.dumps({f"f{n}": makers[n % 3]() for n in range(60)}) for _ in itertools.count())


def nested(rng):
    for number in itertools.count():
        items = [{"sku": f"s{_skewed(rng, 500)}", "n": 1, "price": 2.5}] * rng.randint(1, 5)
        buyer = {"name": "Zoë", "address": {"city": f"c{_skewed(rng, 99)}", "zip": "00000"}}
        yield json.dumps({"id": number, "buyer": buyer, "items": items})


def clicks(rng):
    """As CSV, 100 a second, with times in ISO 8601."""
    yield "user,page,at"
    for number in itertools.count():
        at = START + timedelta(milliseconds=10 * number)
        user = number // 3000 * 100 + rng.randrange(300)
        yield f"u{user},/p/{_skewed(rng, 999)},{at.isoformat()}"


def sample(lines, size):
    def make(folder):
        folder.mkdir()
        for part in range(2):
            made = itertools.islice(lines(random.Random(part)), size // 2 + (lines is clicks))
            with open(folder / f"part-{part}", "w", encoding="utf-8") as file:
                file.writelines(f"{line}\n" for line in made)

    return cached(f"{lines.__name__}-{size}", make)


def lines_in(folder):
    for path in sorted(folder.iterdir()):
        with open(path, encoding="utf-8") as file:
            yield from file


def rows_in(folder):
    for path in sorted(folder.iterdir()):
        with open(path, encoding="utf-8", newline="") as file:
            yield from itertools.islice(csv.reader(file), 1, None)
