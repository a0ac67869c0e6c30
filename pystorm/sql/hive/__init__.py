"""Hive's SQL over text files: `HiveSession().query("SELECT ...")` returns an Arrow table."""

from pystorm.sql.hive.session import HiveSession

__all__ = ["HiveSession"]
