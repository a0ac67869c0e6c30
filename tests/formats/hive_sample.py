"""A catalogue with some of everything, and its warehouse. Each `hive-<version>` folder beside this
file is what `write` left in `$PYSTORM_HOME/hive`, after `relocate` to `STORED_ROOT`."""

import sqlite3
from contextlib import closing, suppress
from unittest.mock import patch

from hive_client import COMMAS, JSON, Client, put, regex, serde
from pystorm.sql.hive.catalogue import Catalogue
from pystorm.sql.hive.transaction import Transaction

STORED_ROOT = "/sample"


class Crash(Exception):
    pass


def write(folder):
    put(folder / "logs/a", "title\nGET 200\n")
    put(folder / "apart/a", "cy,3.50,,\n")
    put(folder / "events/a", '{"who": {"name": "ann", "since": "2024-03-01"}}\n')
    with Client() as hive:
        hive(f"""
            CREATE DATABASE shop;
            CREATE TABLE shop.orders (
                name STRING COMMENT 'who', paid DECIMAL(5, 2), tags ARRAY<STRING>,
                counts MAP<STRING, INT>
            ) PARTITIONED BY (day STRING) {COMMAS};
            INSERT INTO shop.orders PARTITION (day = 'a/b')
                SELECT 'ann', 1.25, array('x', 'y'), map('k', 1);
            ALTER TABLE shop.orders ADD PARTITION (day = 'apart') LOCATION '{folder}/apart';
            CREATE EXTERNAL TABLE logs (verb VARCHAR(9), status SMALLINT) {regex("(.+) (.+)")}
                LOCATION '{folder}/logs' TBLPROPERTIES ('skip.header.line.count' = '1');
            CREATE EXTERNAL TABLE events (who STRUCT<name: STRING, since: DATE>) {serde(JSON)}
                LOCATION '{folder}/events';
            CREATE TABLE interrupted AS SELECT 'old' AS word
        """)
        # The files have been swapped, and only the journal says how to undo that.
        with (
            patch.object(Catalogue, "change", side_effect=Crash),
            patch.object(Transaction, "_finish"),
            suppress(Crash),
        ):
            hive("INSERT OVERWRITE TABLE interrupted SELECT 'new'")


def relocate(folder, old, new):
    """A catalogue has absolute paths."""
    with closing(sqlite3.connect(folder / "catalogue.db", isolation_level=None)) as db:
        for table, column in (
            ("tables", "definition"),
            ("partitions", "location"),
            ("journal", "record"),
        ):
            db.execute(
                f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (str(old), str(new))
            )
        db.execute("VACUUM")
