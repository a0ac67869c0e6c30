"""A SELECT over topics. It is bound twice: to learn what to read, and then with the types found."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import msgspec

from pystorm.sql import plan as p
from pystorm.sql import types
from pystorm.sql.analysis import scans
from pystorm.sql.binder import bind
from pystorm.sql.cursor import Query
from pystorm.sql.database import Database
from pystorm.sql.drill import tables
from pystorm.sql.drill.brokers import Snapshot
from pystorm.sql.drill.options import ALL_TEXT, UNION, Options
from pystorm.sql.drill.pieces import EVERYTHING, METADATA, Order
from pystorm.sql.drill.pushdown import Pushdown, Ranges, covering
from pystorm.sql.drill.scan import Scan
from pystorm.sql.drill.shapes import ITEM, Path, Shape
from pystorm.sql.drill.usage import used_paths
from pystorm.sql.errors import EvaluationError, SqlError, collected_warnings
from pystorm.sql.explain import explain
from pystorm.sql.expr import Expr
from pystorm.sql.lowering import to_sql
from pystorm.sql.resources import spill_folder
from pystorm.sql.running import open_database, stream
from pystorm.sql.script import lexemes
from pystorm.sql.session import Job, Result
from pystorm.topology.errors import did_you_mean

_ALL = "**"
SAMPLE = 20_000
"""A query with a LIMIT reads at least so many messages, for their types."""
_GROWTH = 8
_GLANCE = 1000
_FINAL = types.DOUBLE, types.VARCHAR, types.BOOLEAN
_SAME_FOR_DOUBLES = {"item", "=", "<>", "<", "<=", ">", ">=", "in", "is null", "is not null"}


@dataclass(eq=False)
class _Topic:
    """All mentions of a topic share one scan."""

    snapshot: Snapshot
    relation: str
    ranges: Ranges = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)
    """The fields that the query uses: in lower case, and as written."""
    as_json: frozenset[Path] = frozenset()


class Select:
    def __init__(
        self,
        query: Query,
        snapshot: Callable[[tuple[str, ...]], Snapshot],
        options: Options,
        config: Mapping[str, Any],
        job: Job,
        row_limit: int | None = None,
    ) -> None:
        self._query, self._snapshot, self._options = query, snapshot, options
        self._config, self._job, self._row_limit = config, job, row_limit
        self._topics: dict[Snapshot, _Topic] = {}
        self._scans: dict[_Topic, Scan] = {}
        self._samples: dict[Snapshot, list[str]] = {}
        self._starred = _has_star(query)
        self._outline = self._first_plan()
        self._plan_scans(self._outline)

    def explain(self) -> Result:
        ranges = [
            {
                "topicName": topic.snapshot.topic,
                "partitionId": index,
                "startOffset": offsets.start,
                "endOffset": offsets.stop,
            }
            for topic in self._topics.values()
            for index, offsets in topic.ranges.items()
        ]
        line = "Reads {topicName}, partition {partitionId}, offsets [{startOffset}, {endOffset})"
        text = "\n".join([explain(self._outline), *map(line.format_map, ranges)])
        return Result.of({"text": [text], "json": [json.dumps({"scan": ranges})]})

    def run(self) -> Result:
        needed = _rows_needed(self._outline)
        most = None if needed is None else max(needed, SAMPLE)
        while True:
            plan = self._read(most)
            if not (most and any(scan.remaining for scan in self._scans.values())):
                break
            if _needs_final_types(plan):
                most = None
                continue
            if self._has_rows(plan):
                [scan] = self._scans.values()
                self._job.notice(
                    f"The limit was reached within {scan.messages:,} messages, so only those "
                    "decide the columns and their types."
                )
                break
            most *= _GROWTH
        for text in (*self._warnings, *self._remarks()):
            self._job.warn(text)
        return stream(self._database, plan, self._job)

    def describe(self) -> tuple[p.Field, ...]:
        """Its one topic's columns, by a sample. One that mixes types is ANY."""
        [snapshot] = self._topics
        (scan := self._new_scan(snapshot, snapshot.ranges, self._options)).advance(SAMPLE)
        if scan.remaining:
            self._job.notice(f"These are the columns of the first {scan.messages:,} messages.")
        return tables.fields(scan, self._options.unions)

    def seen_names(self) -> Iterator[str]:
        return (name for scan in self._scans.values() for name in scan.names)

    @cached_property
    def _database(self) -> Database:
        return open_database(self._config, self._job)

    def _value(self, constant: Expr) -> Any:
        if constant.op == "literal":
            return constant.value
        try:
            with self._job.stopped_by(self._database.interrupt):
                return self._database.query(f"SELECT {constant.sql}")[0][0].as_py()
        except EvaluationError:
            return None

    def _first_plan(self) -> p.Plan:
        """Some queries make sense only given the fields' names. A few messages can tell those."""
        while True:
            try:
                return self._bind()
            except SqlError:
                unknown = [topic for key, topic in self._topics.items() if key not in self._samples]
                if not unknown or not (self._starred or len(self._topics) > 1):
                    raise
            for topic in unknown:
                options = msgspec.structs.replace(self._options, skip_invalid=True)
                scan = self._new_scan(topic.snapshot, topic.snapshot.ranges, options)
                scan.advance(_GLANCE)
                self._samples[topic.snapshot] = [each.name for each in tables.fields(scan, False)]

    def _plan_scans(self, plan: p.Plan) -> bool:
        """Notes what the plan needs of each topic. Returns whether that takes more offsets."""
        before = [topic.ranges for topic in self._topics.values()]
        for step, conditions in scans(plan):
            topic = step.table.source
            names = dict(zip(step.columns, (each.name for each in step.fields), strict=True))
            pushdown = Pushdown(topic.snapshot.ranges, topic.snapshot.first_at, names, self._value)
            topic.ranges = covering([topic.ranges, pushdown.of_all(conditions)])
            topic.names |= {name.lower(): name for name in names.values() if name != _ALL}
        return before != [topic.ranges for topic in self._topics.values()]

    def _bind(self) -> p.Plan:
        with collected_warnings() as self._warnings:
            plan = bind(self._query, self._table)
        return plan if self._row_limit is None else p.Limit(plan, self._row_limit)

    def _table(self, parts: tuple[str, ...]) -> p.Table:
        snapshot = self._snapshot(parts)
        topic = self._topics.setdefault(snapshot, _Topic(snapshot, f"topic{len(self._topics)}"))
        if scan := self._scans.get(topic):
            fields = tables.fields(scan, self._options.unions)
        else:
            metadata = {each.name: each for each in tables.metadata_fields(snapshot.topic)}
            names = self._samples.get(snapshot, [_ALL, *metadata])
            fields = tuple(metadata.get(name) or p.Field(name, types.NULL) for name in names)
        return p.Table(snapshot.topic, fields, topic.relation, open=True, source=topic)

    def _read(self, most: int | None) -> p.Plan:
        """Reads so many more messages, and returns the plan for all that has been read."""
        for topic in self._topics.values():
            self._advance(topic, most)
        plan = self._bind()
        # Behind a *, a column that is taken by its position may turn out to be another.
        if self._starred and self._plan_scans(plan):
            self._scans.clear()
            return self._read(most)
        for topic, path in used_paths(plan):
            self._refuse_misfits(topic, path)
        used: dict[_Topic, dict[p.Field, None]] = {}
        for step, _ in scans(plan):
            used.setdefault(step.table.source, {}).update(dict.fromkeys(step.fields))
        for topic, fields in used.items():
            known = set(tables.fields(self._scans[topic], self._options.unions))
            rows = tables.Rows(self._scans[topic], [each for each in fields if each in known])
            self._database.register(topic.relation, rows)
        return plan

    def _advance(self, topic: _Topic, most: int | None) -> None:
        if topic not in self._scans:
            self._begin(topic)
        (scan := self._scans[topic]).advance(most)
        unions = self._options.unions
        misfits = {path for path, shape in scan.shape.misfits(unions) if unions or shape.sprawling}
        if misfits - topic.as_json:
            # Their values were not kept. That is rare enough to be worth a second reading.
            topic.as_json |= misfits
            self._begin(topic)
            self._advance(topic, sum(map(len, topic.ranges.values())) - scan.remaining)
        for key in topic.names:
            part = self._scans[topic].shape.parts.get(key)
            if part and part.kind(unions) is None:
                self._refuse_misfits(topic, (key,))

    def _begin(self, topic: _Topic) -> None:
        paths = {path for source, path in used_paths(self._outline) if source is topic}
        # A column that is passed on and never looked at must still exist.
        paths |= {(name,) for name in topic.names.keys() - {path[0] for path in paths}}
        wanted = EVERYTHING if self._starred else frozenset(paths)
        exact = frozenset() if self._starred else _sole_spellings(self._query)
        self._scans[topic] = self._new_scan(
            topic.snapshot, topic.ranges, self._options, wanted, topic.as_json, exact
        )

    def _new_scan(self, snapshot: Snapshot, ranges: Ranges, *how: Any) -> Scan:
        order = Order(snapshot.brokers.cluster.config, snapshot.leaders, *how)
        return Scan(snapshot.topic, ranges, order, spill_folder(self._config), self._job)

    def _refuse_misfits(self, topic: _Topic, used: Path) -> None:
        root = self._scans[topic].shape
        for path, shape in root.misfits(self._options.unions):
            if path[: len(used)] == used[: len(path)] and not tables.is_metadata(str(path[0])):
                scalars = f"set `{ALL_TEXT}` to true to read scalars as text, or "
                raise SqlError(
                    f"The field `{_spelled(root, path)}` of {topic.snapshot.topic!r} mixes "
                    f"{shape.contents()}. With ALTER SESSION, {scalars}`{UNION}` to keep each "
                    "value's type."
                )

    def _has_rows(self, plan: p.Plan) -> bool:
        with self._job.stopped_by(self._database.interrupt):
            found = self._database.query(f"SELECT count(*) FROM ({to_sql(plan)})")
        return bool(found[0][0].as_py() >= min(_limits(plan)))

    def _remarks(self) -> Iterator[str]:
        for topic, scan in self._scans.items():
            if count := scan.skipped:
                yield f"Skipped {count} invalid record{'s' * (count > 1)} of {scan.topic!r}."
            for part in scan.shape.members():
                if tables.is_metadata(part.name):
                    yield f"The field `{part.name}` of {scan.topic!r} is hidden by the metadata."
            for key, name in topic.names.items():
                known = key in scan.shape.parts or tables.is_metadata(key)
                if scan.messages and not known:
                    hint = did_you_mean(name, [*scan.names, *METADATA])
                    yield f"No message read from {scan.topic!r} has `{name}`, so it is NULL.{hint}"


def _has_star(query: Query) -> bool:
    """Even one whose columns are not all used needs them all, for their number and order."""
    words = (each[0].upper() for each in lexemes(query.statement.text, query.statement.dialect))
    starts = ("SELECT", "DISTINCT", "ALL", ",", ".")
    return any(word == "*" and before in starts for before, word in pairwise(words))


def _sole_spellings(query: Query) -> frozenset[str]:
    found = lexemes(query.statement.text, query.statement.dialect)
    words = {each[0].strip("`") for each in found}
    counts = Counter(map(str.lower, words))
    return frozenset(word for word in words if counts[word.lower()] == 1)


def _needs_final_types(plan: p.Plan) -> bool:
    """Whether a fraction in a later message could change a value, as of 7 / 2 to 3.5."""

    def may_widen(value: Expr) -> bool:
        sources = (each.type for each in value.columns if not tables.is_metadata(each.name))
        return value.type not in _FINAL and any(each not in _FINAL for each in sources)

    return any(
        node.op not in _SAME_FOR_DOUBLES
        and not (node.op == "cast" and node.type.is_numeric)
        and any(map(may_widen, node.args))
        for step in plan.walk()
        for expression in step.own_expressions()
        for node in expression.walk()
    )


def _limits(plan: p.Plan) -> list[int]:
    return [s.count for s in plan.walk() if isinstance(s, p.Limit) and s.count is not None]


def _rows_needed(plan: p.Plan) -> int | None:
    """If any part of the scan that fills the limit gives a right answer: the rows it must have."""
    steps = list(plan.walk())
    row_by_row = (p.Scan, p.Filter, p.Project, p.Unnest, p.Limit)
    ops = {op for step in steps for each in step.own_expressions() for op in each.ops}
    if not all(isinstance(step, row_by_row) for step in steps) or ops & {
        "over",
        "subquery",
        "rand",
    }:
        return None
    skipped = sum(step.offset for step in steps if isinstance(step, p.Limit))
    return min(counts) + skipped if (counts := _limits(plan)) else None


def _spelled(shape: Shape, path: Path) -> str:
    text = ""
    for key in path:
        shape = shape.parts[key]
        text += "[]" if key is ITEM else f".{shape.name}"
    return text[1:]
