"""Decides what DROP, TRUNCATE and OVERWRITE may delete. Tables' folders can overlap."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from pystorm.sql.errors import SqlError
from pystorm.sql.hive.context import Context
from pystorm.sql.hive.files import is_skipped
from pystorm.sql.hive.tables import Table
from pystorm.sql.hive.transaction import Transaction


def drop(
    context: Context, transaction: Transaction, table: Table, partitions: Collection[str] | None
) -> None:
    """A managed table's partitions, or all of it, but no folder that something else uses."""
    if table.external:
        return
    known = context.catalogue.partitions(table)
    if partitions is None:
        folders, others = {table.location, *map(table.root_of, known.values())}, {}
    else:
        folders = {known[name] for name in partitions}
        others = _partitions(context, table, but=partitions)
    others |= _other_tables(context, table)
    holders = _holders(others | _vital(context) | {os.getcwd(): "the working folder"})
    for folder in folders:
        users = (others.get(each) for each in _upwards(_real(folder)))
        if user := holders.get(_real(folder)) or next(filter(None, users), None):
            context.job.warn(f"The files in {folder} were kept, because {user} shares them.")
        else:
            transaction.remove(folder)


def empty(
    context: Context, transaction: Transaction, table: Table, partitions: Collection[str]
) -> None:
    """The empty name stands for the whole table. Another may read the same folder, as a view."""
    known = context.catalogue.partitions(table)
    others = _partitions(context, table, but=partitions) | _other_tables(context, table)
    parents = {os.path.dirname(place): name for place, name in others.items()}
    holders = _holders(parents | _vital(context))
    for folder in (table.folder(name, known) for name in partitions):
        if held := holders.get(_real(folder)):
            raise SqlError(f"{folder} cannot be emptied, because it holds {held}.")
        transaction.clear(folder, table.root_of(folder))


def _partitions(context: Context, table: Table, but: Collection[str]) -> dict[str, str]:
    known = context.catalogue.partitions(table)
    return {_real(known[name]): f"the partition {name}" for name in known.keys() - set(but)}


def _other_tables(context: Context, table: Table) -> dict[str, str]:
    found = context.catalogue.locations(but=table)
    return {_real(place): f"the table {name}" for name, place in found}


def _vital(context: Context) -> dict[str, str]:
    return {
        _real(str(Path.home())): "your home folder",
        _real(str(context.catalogue.folder)): "the catalogue",
    }


def _holders(places: dict[str, str]) -> dict[str, str]:
    """For each place and each folder above it, the name of something that is in there."""
    found: dict[str, str] = {}
    for place, name in places.items():
        while place and place not in found:
            found[place], place = name, os.path.dirname(place)
    return found


def _upwards(place: str) -> Iterator[str]:
    """It, and the folders above from which a query would find it."""
    yield place
    while (name := os.path.basename(place)) and not is_skipped(name):
        yield (place := os.path.dirname(place))


def _real(place: str) -> str:
    return os.path.realpath(place) if place.startswith("/") else place
