"""Runs queries for callers over HTTP, each in a process that is killed if it runs away.

The serving process loads no planner, and handles a result only as bytes of a bounded size.
"""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import psutil

from pystorm.sql.drill.child import Child
from pystorm.sql.resources import MEMORY, cores, memory_limit, spill_folder
from pystorm.topology.errors import PystormError
from pystorm.topology.secret import redact

TIMEOUT = "sql.http.timeout.secs"
MOST_BYTES = 32 << 20
_BEYOND_LIMIT_BYTES = 256 << 20
_LEAST_FREE_BYTES = 256 << 20
_WATCH_SECS = 0.1
_IDLE_SECS = 300
_ROWS_AT_ONCE = 2048


class Question(msgspec.Struct, rename="camel"):
    query: str
    query_type: str = "SQL"
    auto_limit: int | str | None = None
    default_schema: str | None = None
    options: dict[str, Any] | None = None

    @property
    def limit(self) -> int | None:
        if not (text := str(self.auto_limit or 0).strip()).isdecimal() or len(text) > 15:
            raise PystormError("The limit on rows must be a whole number from 0 up.")
        return int(text) or None


class Answer(NamedTuple):
    columns: tuple[str, ...]
    types: list[str]
    rows: bytes
    """A JSON array: of objects, or for a page, of arrays of text."""
    remarks: list[str]


class QueryService:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = {
            key: config[key] for key in config if key.startswith(("sql.", "store.", "exec."))
        }
        self._spare: list[Child] = []
        """The last process, if it is small, which saves the next query its start."""
        self._lock = threading.Lock()
        self._retirement: threading.Timer | None = None

    def run(
        self, question: Question, read_only: bool, for_page: bool, abandoned: Callable[[], bool]
    ) -> Answer:
        deadline = time.monotonic() + (secs := self._timeout_secs())
        most_bytes = memory_limit(self._config) + _BEYOND_LIMIT_BYTES * (cores() + 1)
        folder = spill_folder(self._config)
        least_free = min(_LEAST_FREE_BYTES, shutil.disk_usage(folder).free // 2)
        child = self._take()
        with ThreadPoolExecutor(1, "query") as thread:
            outcome = thread.submit(
                list, child.run(_answer, self._config, question, read_only, for_page)
            )
            try:
                while not wait([outcome], _WATCH_SECS).done:
                    if abandoned():
                        raise PystormError("The query was cancelled.")
                    if time.monotonic() > deadline:
                        raise PystormError(f"The query was stopped after {secs:g} s ({TIMEOUT}).")
                    if _resident_bytes(child) > most_bytes:
                        raise PystormError(f"The query was stopped: it far exceeds {MEMORY}.")
                    if shutil.disk_usage(folder).free < least_free:
                        raise PystormError("The query was stopped: its disk is almost full.")
            except BaseException:
                child.process.kill()
                child.process.wait()
                raise
            finally:
                wait([outcome])
                self._give_back(child)
        answer: Answer = outcome.result()[0]
        return answer

    def close(self) -> None:
        with self._lock:
            if self._retirement:
                self._retirement.cancel()
            while self._spare:
                self._spare.pop().close()

    def _timeout_secs(self) -> float:
        with suppress(TypeError, ValueError):
            if (secs := float(self._config.get(TIMEOUT, 300))) > 0:
                return secs
        raise PystormError(f"{TIMEOUT} must be a number above 0.")

    def _take(self) -> Child:
        with self._lock:
            if self._spare and self._spare[0].process.poll() is None:
                return self._spare.pop()
        child = Child()
        # The UI and the topologies beside it come first.
        os.setpriority(os.PRIO_PROCESS, child.process.pid, min(os.nice(0) + 5, 19))
        return child

    def _give_back(self, child: Child) -> None:
        if child.process.poll() is not None or _resident_bytes(child) > _BEYOND_LIMIT_BYTES:
            child.close()
            return
        self.close()
        with self._lock:
            self._spare.append(child)
            self._retirement = threading.Timer(_IDLE_SECS, self.close)
            self._retirement.daemon = True
            self._retirement.start()


def _resident_bytes(child: Child) -> int:
    with suppress(psutil.Error):
        process = psutil.Process(child.process.pid)
        return sum(each.memory_info().rss for each in (process, *process.children()))
    return 0


def _answer(
    config: Mapping[str, Any], question: Question, read_only: bool, for_page: bool
) -> Iterator[Answer]:
    from pystorm.sql.drill.session import DrillSession
    from pystorm.sql.session import Job
    from pystorm.sql.spelling import distinct, sql_type

    remarks: list[str] = []
    try:
        session = DrillSession(
            config, row_limit=question.limit, from_afar=True, read_only=read_only
        )
        if question.default_schema:
            session.use(question.default_schema)
        for name, value in (question.options or {}).items():
            session.set_option(name, value)
        if not (statements := session.statements(question.query)):
            raise PystormError("The query is empty.")
        for statement in statements:
            with Job(remarks.append, remarks.append) as job:
                result = session.execute(statement, job)
                names = distinct(result.schema.names)
                rows = _encoded(result.batches, None if for_page else names)
    except (PystormError, ConnectionError) as error:
        raise PystormError(redact(str(error))) from None
    yield Answer(names, list(map(sql_type, result.schema)), rows, remarks)


def _encoded(batches: Iterable[Any], keys: tuple[str, ...] | None) -> bytes:
    from pystorm.formats.lines import json_encoder, object_maker
    from pystorm.sql.spelling import json_values, texts

    parts, size = [], 0
    for batch in batches:
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            arrays = batch[start : start + _ROWS_AT_ONCE].columns
            if keys:
                rows = list(map(object_maker(keys), *(json_values(each, True) for each in arrays)))
            else:
                rows = list(zip(*(texts(each).to_pylist() for each in arrays), strict=True))
            parts.append(json_encoder.encode(rows)[1:-1])
            if (size := size + len(parts[-1])) > MOST_BYTES:
                raise PystormError(
                    f"The result is larger than {MOST_BYTES >> 20} MB. Ask for fewer rows, or use "
                    "`pystorm drill`, which has no such limit."
                )
    return b"[%b]" % b",".join(parts)
