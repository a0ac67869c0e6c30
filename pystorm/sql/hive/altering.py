"""ALTER TABLE, MSCK REPAIR TABLE, TRUNCATE and DROP."""

from functools import partial

from pystorm.sql.cursor import Cursor
from pystorm.sql.errors import SqlError
from pystorm.sql.hive import deleting, partitions
from pystorm.sql.hive.context import Context
from pystorm.sql.hive.files import resolve, system
from pystorm.sql.hive.row_formats import open_serde, properties
from pystorm.sql.hive.tables import DEFAULT_DATABASE, Table


def drop_database(context: Context, cursor: Cursor) -> None:
    may_lack = cursor.accept("IF", "EXISTS")
    with cursor.place(), context.catalogue.change():
        name = cursor.name() if may_lack else context.named_database(cursor)
        cursor.end()
        if name == DEFAULT_DATABASE:
            raise SqlError("The default database cannot be dropped.")
        if tables := context.catalogue.table_names(name):
            raise SqlError(f"Database {name} is not empty. Drop its tables, such as {tables[0]}.")
        context.catalogue.drop_database(name)
    if context.state.database == name:
        context.state.database = DEFAULT_DATABASE


def drop_table(context: Context, cursor: Cursor) -> None:
    may_lack = cursor.accept("IF", "EXISTS")
    with cursor.place():
        table = (context.find if may_lack else context.table)(cursor.names())
    cursor.accept("PURGE")
    cursor.end()
    if table:
        transaction = context.begin([table.name])
        deleting.drop(context, transaction, table, None)
        transaction.commit(partial(context.catalogue.drop, table))


def truncate(context: Context, cursor: Cursor) -> None:
    cursor.accept("TABLE")
    with cursor.place():
        table = context.named_table(cursor)
        if table.external:
            raise SqlError(f"{table} is external, so TRUNCATE does not delete its files.")
    spec = partitions.read_spec(cursor, table, context.values())
    cursor.end()
    transaction = context.begin([table.name])
    chosen = partitions.matching(table, context.catalogue.partitions(table), spec)
    deleting.empty(context, transaction, table, chosen if table.partition_columns else [""])
    transaction.commit()


def alter_table(context: Context, cursor: Cursor) -> None:
    table = context.named_table(cursor)
    if cursor.peek() in ("ADD", "DROP") and cursor.peek(1) in ("IF", "PARTITION"):
        change = (
            _add_partitions if cursor.choice(("ADD", "DROP"), "") == "ADD" else _drop_partitions
        )
        change(context, cursor, table)
    elif cursor.accept("SET", "SERDEPROPERTIES") or cursor.accept("SET", "TBLPROPERTIES"):
        with cursor.place():
            changed = table.with_properties(properties(cursor))
            open_serde(changed)
        cursor.end()
        context.begin([table.name]).commit(partial(context.catalogue.save, changed))
    else:
        raise cursor.error(
            f"ALTER TABLE ... {cursor.peek()} {cursor.peek(1)} is not supported. It takes "
            "ADD PARTITION, DROP PARTITION, SET SERDEPROPERTIES and SET TBLPROPERTIES."
        )


def _add_partitions(context: Context, cursor: Cursor, table: Table) -> None:
    may_exist = cursor.accept("IF", "NOT", "EXISTS")
    transaction = context.begin([table.name])
    known, added = context.catalogue.partitions(table), {}
    while True:
        with cursor.place():
            name = partitions.whole_name(table, _spec(context, cursor, table))
            path = cursor.string() if cursor.accept("LOCATION") else name
            # As in Hive, a relative path starts at the table's folder.
            absolute = path.startswith(("/", "~", "file:")) or "://" in path
            if name not in known and name not in added:
                added[name] = (
                    context.place(path) if absolute else resolve(f"{table.location}/{path}")
                )
            elif not may_exist:
                raise SqlError(f"{table} already has the partition {name}.")
        if cursor.done:
            break
    for folder in added.values():
        system(folder).make_folder(folder)
    transaction.commit(partial(context.catalogue.add_partitions, table, added))


def _drop_partitions(context: Context, cursor: Cursor, table: Table) -> None:
    may_lack = cursor.accept("IF", "EXISTS")
    transaction = context.begin([table.name])
    known = context.catalogue.partitions(table)

    def chosen() -> dict[str, str]:
        with cursor.place():
            found = partitions.matching(table, known, _spec(context, cursor, table))
            if not found and not may_lack:
                raise SqlError(f"{table} has no such partition.")
        return found

    dropped = {name: folder for each in cursor.separated(chosen) for name, folder in each.items()}
    cursor.accept("PURGE")
    cursor.end()
    deleting.drop(context, transaction, table, dropped)
    transaction.commit(partial(context.catalogue.drop_partitions, table, dropped))


def _spec(context: Context, cursor: Cursor, table: Table) -> partitions.Spec:
    if not cursor.at("PARTITION"):
        raise cursor.unexpected("PARTITION")
    return partitions.read_spec(cursor, table, context.values())


def repair(context: Context, cursor: Cursor) -> None:
    table = context.named_table(cursor, partitioned=True)
    cursor.accept("ADD", "PARTITIONS")
    cursor.end()
    transaction = context.begin([table.name])
    known, added = context.catalogue.partitions(table), {}
    for name, folder in partitions.unregistered(table, known, context.values()):
        if name is None:
            context.job.warn(f"{folder} was left out: its name does not fit the columns' types.")
        elif name in known or name in added:
            context.job.warn(f"{folder} was left out: {name} is already in another folder.")
        else:
            added[name] = folder
    transaction.commit(partial(context.catalogue.add_partitions, table, added))
    context.job.notice(f"Partitions added to {table}: {len(added)}")
