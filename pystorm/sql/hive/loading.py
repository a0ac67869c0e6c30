"""LOAD DATA: puts files into a table's folder as they are."""

import os
from fnmatch import fnmatchcase
from functools import partial

from pystorm.sql.cursor import Cursor
from pystorm.sql.errors import SqlError
from pystorm.sql.hive import deleting, partitions
from pystorm.sql.hive.context import Context
from pystorm.sql.hive.files import Entry, is_clutter, is_skipped, is_within, resolve, system


def load(context: Context, cursor: Cursor) -> None:
    copying = cursor.accept("LOCAL")
    cursor.expect("INPATH")
    at_path, path = cursor.place(), cursor.string()
    overwrite = cursor.accept("OVERWRITE")
    cursor.expect("INTO", "TABLE")
    with cursor.place():
        table = context.named_table(cursor)
        name = partitions.whole_name(table, partitions.read_spec(cursor, table, context.values()))
    cursor.end()
    transaction = context.begin([table.name])
    folder = table.folder(name, context.catalogue.partitions(table))
    root = table.root_of(folder)
    with at_path:
        files = _files(resolve(path) if copying else context.place(path))
        if not copying and is_within(files[0].place, folder):
            raise SqlError(f"{files[0].place} is already in {table}.")
    system(root).make_folder(root)
    device, copied = system(root).device(root), []
    for file in files:
        if not copying and system(file.place).device(file.place) == device:
            staged = transaction.take(file.place, root)
        else:
            staged = transaction.scratch(root)
            context.copy(file, staged)
            copied.append(file.place)
        transaction.add(staged, folder, file.name)
    if overwrite:
        deleting.empty(context, transaction, table, [name])
    for place in () if copying else copied:
        transaction.remove(place)
    transaction.commit(
        partial(context.catalogue.add_partitions, table, {name: folder} if name else {})
    )
    context.job.notice(f"Files loaded to {table}: {len(files)}")


def _files(place: str) -> list[Entry]:
    """A file, a folder's files, or those that the last part of the path matches."""
    files = system(place)
    if entry := files.find(place):
        found = files.entries(place) if entry.is_folder else [entry]
    else:
        parent, pattern = os.path.split(place)
        found = [each for each in files.entries(parent) if fnmatchcase(each.name, pattern)]
    found = [each for each in found if each == entry or not _is_passed_over(each)]
    for each in found:
        if each.is_folder:
            raise SqlError(f"{each.place} is a folder inside the path. Load each folder by itself.")
        if is_skipped(each.name):
            raise SqlError(
                f"Queries would skip {each.place}, as they do all names that start with _ or . or "
                "end in .tmp. Rename it."
            )
    if not found:
        raise SqlError(f"{place} has no files to load." if entry else f"{place} does not exist.")
    return found


def _is_passed_over(entry: Entry) -> bool:
    return is_clutter(entry) or (is_skipped(entry.name) and (entry.is_folder or not entry.size))
