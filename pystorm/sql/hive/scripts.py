"""Runs the script of a TRANSFORM, MAP or REDUCE.

One process gets all the rows. Its output goes to a file, which the rest of the query then reads
like a table: so it may write whenever it likes, and no row is used unless it exits with 0.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pystorm.formats.arrow_lines import joined
from pystorm.sql.errors import SqlError
from pystorm.sql.expr import Column
from pystorm.sql.hive import serde
from pystorm.sql.hive.context import Context
from pystorm.sql.hive.files import Entry
from pystorm.sql.hive.json_serde import json_text
from pystorm.sql.hive.values import Tally, Values
from pystorm.sql.types import BINARY

_SHOWN_STDERR_BYTES = 4000


def run_script(
    context: Context,
    command: str,
    columns: Sequence[Column],
    batches: Iterable[pa.RecordBatch],
    scratch: Path,
) -> Entry:
    """Returns the file of its output, in the new folder `scratch`."""
    folder, output, errors = scratch / "work", scratch / "stdout", scratch / "stderr"
    folder.mkdir(parents=True)
    for name, path in context.state.added_files.items():
        (folder / name).symlink_to(path)
    with open(output, "wb") as stdout, open(errors, "wb") as stderr:
        process = subprocess.Popen(
            _words(command, folder),
            cwd=folder,
            env=os.environ | {"PYTHONUTF8": "1", "PYTHONPATH": _python_path(folder)},
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            bufsize=0,
            start_new_session=True,
        )
    tally = Tally()
    with process, context.job.stopped_by(partial(_kill, process)):
        assert process.stdin
        try:
            encoding = (partial(_lines, columns, batch) for batch in batches)
            # Like `head`, it may have read all that it wants.
            with (
                suppress(BrokenPipeError),
                open(process.stdin.fileno(), "wb", closefd=False) as pipe,
            ):
                pipe.writelines(context.in_parallel(encoding, tally))
            process.stdin.close()
            code = process.wait()
        finally:
            _kill(process)
    context.job.check()
    if code:
        how = f"exited with {code}" if code > 0 else f"was ended by {signal.Signals(-code).name}"
        raise SqlError(f"The script {command!r} {how}.\n{_tail(errors)}".rstrip())
    if said := _tail(errors):
        context.job.notice(said)
    tally.report(f"Feeding {command!r}", context.job.warn)
    return Entry(str(output), output.stat().st_size)


def _words(command: str, folder: Path) -> list[str]:
    lexer = shlex.shlex(command, posix=True)
    # As in Hive, quotes group words and a backslash is ordinary.
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    try:
        program, *arguments = lexer
    except ValueError:
        raise SqlError(f"The command {command!r} is empty, or leaves a quote open.") from None
    own = folder / os.path.expanduser(program)
    found = str(own) if own.is_file() else shutil.which(program) if "/" not in program else None
    if found is None and program in ("python", "python3"):
        found = sys.executable
    if found is None:
        raise SqlError(f"The script {program} was not found. Give its full path, or ADD FILE it.")
    if found.endswith(".py") and not _can_execute(found):
        return [sys.executable, found, *arguments]
    if not os.access(found, os.X_OK):
        raise SqlError(f"The script {program} is not executable. Use chmod +x, or name its shell.")
    return [found, *arguments]


def _can_execute(path: str) -> bool:
    """A first line that was saved with CRLF names an interpreter that does not exist."""
    with open(path, "rb") as file:
        first = os.fsdecode(file.readline(1000)).rstrip("\n")
    programs = [word for word in first[2:].split(" ") if word and not word.startswith("-")]
    needed = programs[: 2 if programs and programs[0].endswith("/env") else 1]
    usable = first.startswith("#!") and needed and "\r" not in first
    return bool(usable and os.access(path, os.X_OK) and all(map(shutil.which, needed)))


def _python_path(folder: Path) -> str:
    """Python looks for modules where a link leads, not beside the other added files."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _tail(path: Path) -> str:
    with open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - _SHOWN_STDERR_BYTES))
        return file.read().decode(errors="replace").rstrip()


def _lines(columns: Sequence[Column], batch: pa.RecordBatch, values: Values) -> bytes:
    def text(array: Any, column: Column) -> Any:
        name, of = column.name, column.type
        if of.is_nested:
            return pc.if_else(array.is_valid(), json_text(array, of, name, values), "\\N")
        texts = array.view(pa.string()) if of == BINARY else values.format(array, of, name)
        if (split := serde.holding(texts, "\t\n\r")) is not None:
            what = f"values of {name} whose tab or line end passed unescaped"
            values.tally.add_where(what, split, array)
        return texts.fill_null("\\N")

    return joined(list(map(text, batch.columns, columns)), "\t", "\n")
