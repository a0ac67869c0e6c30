"""Nexmark's tables and queries, and a generator for the tables.

There are 3 auctions and 46 bids to a person, and 10,000 events to a second, up to a second out of
order. Half the bids go to a hot auction, and three quarters come from a hot bidder or seller. Each
table is two files of JSON lines, which take its rows in turn as a topic's partitions would.
"""

from typing import NamedTuple

import duckdb
from racing import cached

COLUMNS = {
    "PERSON": "ID BIGINT, NAME VARCHAR, EMAIL VARCHAR, CARD VARCHAR, CITY VARCHAR, STATE VARCHAR, "
    "TS TIMESTAMP, EXTRA VARCHAR",
    "AUCTION": "ID BIGINT, ITEM VARCHAR, DESCRIPTION VARCHAR, INITIAL_BID BIGINT, RESERVE BIGINT, "
    "TS TIMESTAMP, EXPIRES TIMESTAMP, SELLER BIGINT, CATEGORY BIGINT, EXTRA VARCHAR",
    "BID": "AUCTION BIGINT, BIDDER BIGINT, PRICE BIGINT, CHANNEL VARCHAR, URL VARCHAR, "
    "TS TIMESTAMP, EXTRA VARCHAR",
}
_MACROS = """
CREATE MACRO pick(i, salt, n) AS CAST(hash(i, salt) % CAST(n AS UBIGINT) AS BIGINT);
CREATE MACRO one_of(i, salt, options) AS options[1 + pick(i, salt, len(options))];
CREATE MACRO letters(i, salt, n) AS left(md5(concat(i, salt)) || md5(concat(salt, i)), n);
CREATE MACRO price(i, salt) AS CAST(100 * pow(10, pick(i, salt, 6000000) / 1e6) AS BIGINT);
CREATE MACRO stamp(i, event) AS strftime(
    make_timestamp(1700000000000000 + event * 100 + pick(i, 'ts', 1000000)),
    '%Y-%m-%d %H:%M:%S.%g');
CREATE MACRO recent(i, salt, last, hot, among) AS
    CASE WHEN pick(i, salt, hot) > 0 THEN last // 100 * 100
    ELSE greatest(last - pick(i, salt || '2', among) + 10, 0) END;
"""
_VALUES = {
    "PERSON": """i,
        one_of(i, 'first', ['Ada', 'Bo', 'Cleo', 'Dov']) || ' ' || letters(i, 'last', 7),
        letters(i, 'mail', 7) || '@example.com', letters(i, 'card', 19),
        one_of(i, 'city', ['Phoenix', 'Fresno', 'Boise', 'Portland', 'Seattle', 'Casper']),
        one_of(i, 'state', ['AZ', 'CA', 'ID', 'OR', 'WA', 'WY']), stamp(i, i * 50),
        letters(i, 'extra', 60)""",
    "AUCTION": """i, letters(i, 'item', 15), letters(i, 'text', 50), price(i, 'first'),
        price(i, 'first') + price(i, 'more'), stamp(i, i * 50 // 3), stamp(i, i * 50 // 3 + 90000),
        recent(i, 'seller', i // 3, 4, 1000), 10 + pick(i, 'kind', 5), letters(i, 'extra', 60)""",
    "BID": """recent(i, 'auction', i * 3 // 46, 2, 100), recent(i, 'bidder', i // 46, 4, 1000),
        price(i, 'bid'), one_of(i, 'channel', ['web', 'phone', 'tablet', 'partner']),
        'https://example.com/' || letters(i, 'url', 16) || '/item', stamp(i, i * 50 // 46),
        letters(i, 'extra', 30)""",
}


class Query(NamedTuple):
    tables: tuple[str, ...]
    result: str
    sql: str


_TEN = "INTERVAL '10' SECOND"
_HOPS = f"""SELECT AUCTION, COUNT(*) AS NUM, window_start AS WS, window_end AS WE
    FROM TABLE(HOP(TABLE BID, DESCRIPTOR(TS), INTERVAL '2' SECOND, {_TEN}))
    GROUP BY AUCTION, window_start, window_end"""
_BID = "AUCTION BIGINT, BIDDER BIGINT, PRICE {}, TS TIMESTAMP, EXTRA VARCHAR"
QUERIES = {
    "q0": Query(
        ("BID",), _BID.format("BIGINT"), "SELECT AUCTION, BIDDER, PRICE, TS, EXTRA FROM BID"
    ),
    "q1": Query(
        ("BID",),
        _BID.format("DECIMAL(23, 3)"),
        "SELECT AUCTION, BIDDER, 0.908 * PRICE, TS, EXTRA FROM BID",
    ),
    "q2": Query(
        ("BID",),
        "AUCTION BIGINT, PRICE BIGINT",
        "SELECT AUCTION, PRICE FROM BID WHERE MOD(AUCTION, 123) = 0",
    ),
    "q3": Query(
        ("PERSON", "AUCTION"),
        "NAME VARCHAR, CITY VARCHAR, STATE VARCHAR, ID BIGINT",
        """SELECT P.NAME, P.CITY, P.STATE, A.ID FROM AUCTION A JOIN PERSON P ON A.SELLER = P.ID
        WHERE A.CATEGORY = 10 AND (P.STATE = 'OR' OR P.STATE = 'ID' OR P.STATE = 'CA')""",
    ),
    "q5": Query(
        ("BID",),
        "AUCTION BIGINT, NUM BIGINT",
        f"""WITH COUNTS AS ({_HOPS}) SELECT C.AUCTION, C.NUM FROM COUNTS C
        JOIN (SELECT MAX(NUM) AS MOST, WS, WE FROM COUNTS GROUP BY WS, WE) M
        ON C.WS = M.WS AND C.WE = M.WE AND C.NUM >= M.MOST""",
    ),
    "q7": Query(
        ("BID",),
        _BID.format("BIGINT"),
        f"""SELECT B.AUCTION, B.BIDDER, B.PRICE, B.TS, B.EXTRA FROM BID B
        JOIN (SELECT MAX(PRICE) AS MOST, window_time AS WT
              FROM TABLE(TUMBLE(TABLE BID, DESCRIPTOR(TS), {_TEN}))
              GROUP BY window_start, window_end, window_time) M
        ON B.PRICE = M.MOST WHERE B.TS BETWEEN M.WT - {_TEN} AND M.WT""",
    ),
    "q8": Query(
        ("PERSON", "AUCTION"),
        "ID BIGINT, NAME VARCHAR, WS TIMESTAMP",
        f"""SELECT P.ID, P.NAME, P.WS
        FROM (SELECT ID, NAME, window_start AS WS, window_end AS WE
              FROM TABLE(TUMBLE(TABLE PERSON, DESCRIPTOR(TS), {_TEN}))
              GROUP BY ID, NAME, window_start, window_end) P
        JOIN (SELECT SELLER, window_start AS WS, window_end AS WE
              FROM TABLE(TUMBLE(TABLE AUCTION, DESCRIPTOR(TS), {_TEN}))
              GROUP BY SELLER, window_start, window_end) A
        ON P.ID = A.SELLER AND P.WS = A.WS AND P.WE = A.WE""",
    ),
}


def generate(size):
    """A folder for each table. Every query reads `size` rows: the bids, or the other two tables."""

    def make(folder):
        with duckdb.connect() as database:
            database.execute(_MACROS)
            for table, rows in {"PERSON": size // 4, "AUCTION": size * 3 // 4, "BID": size}.items():
                (folder / table).mkdir(parents=True)
                names = ", ".join(each.split()[0] for each in COLUMNS[table].split(", "))
                for part in (0, 1):
                    made = f"SELECT {_VALUES[table]} FROM range({part}, {rows}, 2) numbers(i)"
                    path = str(folder / table / f"part-{part}.json")
                    database.execute(f"COPY (FROM ({made}) t({names})) TO $1 (FORMAT json)", [path])

    return cached(f"nexmark-1-{size}", make)
