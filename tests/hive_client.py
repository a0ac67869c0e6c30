"""A Hive session for tests: rows as tuples, and what was said on the side."""

from pathlib import Path

import pyarrow as pa

from pystorm.sql.hive import HiveSession
from pystorm.sql.session import Job

REGEX = "org.apache.hadoop.hive.serde2.RegexSerDe"
CONTRIB_REGEX = "org.apache.hadoop.hive.contrib.serde2.RegexSerDe"
JSON = "org.apache.hive.hcatalog.data.JsonSerDe"
CONTRIB_JSON = "org.apache.hadoop.hive.contrib.serde2.JsonSerde"
OPENX = "org.openx.data.jsonserde.JsonSerDe"
COMMAS = "ROW FORMAT DELIMITED FIELDS TERMINATED BY ','"


def quoted(text):
    return "'" + str(text).replace("\\", "\\\\").replace("'", "\\'") + "'"


def serde(name, properties=None):
    pairs = ", ".join(f"{quoted(k)} = {quoted(v)}" for k, v in (properties or {}).items())
    return f"ROW FORMAT SERDE '{name}'" + f" WITH SERDEPROPERTIES ({pairs})" * bool(pairs)


def regex(pattern, name=REGEX):
    return serde(name, {"input.regex": pattern})


def put(path, data):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


class Client(HiveSession):
    def __call__(self, script):
        """The last statement's rows. `warnings`, `notices` and `columns` are the script's too."""
        self.warnings, self.notices = [], []
        for statement in self.statements(script):
            with Job(self.warnings.append, self.notices.append) as self.job:
                result = self.execute(statement, self.job)
                table = pa.Table.from_batches(result.batches, result.schema) if result else None
        if table is None:
            return None
        table.validate(full=True)
        self.columns = table.column_names
        return list(zip(*(column.to_pylist() for column in table.columns), strict=True))

    def table(self, columns, data, row_format=COMMAS, name="t", more=""):
        """An external table over one file, in a folder of its name."""
        put(f"{name}/data", data)
        self(f"CREATE EXTERNAL TABLE {name} ({columns}) {row_format} LOCATION '{name}' {more}")

    def warned(self, *words):
        return any(all(word in warning for word in words) for warning in self.warnings)
