"""Finds the files that a path, a folder or a pattern names.

A folder with files in its sub-folders is refused. Those may be more input, or they may be the
topology's own output or an archive, and either guess would give a wrong result with no sign of it.
"""

import glob
import os
import re
import zlib
from collections.abc import Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePath

from pystorm.topology.errors import Halt, PystormError

NOT_WHOLE = ".", "_"
"""By convention, names that start so are drafts and markers."""


def list_files(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    if not path.is_dir():
        return [path] if path.exists() else _each_once(sorted(_matches(path)))
    with os.scandir(path) as found:
        entries = {each.name: each for each in found if not each.name.startswith(NOT_WHOLE)}
    files = []
    for name in sorted(entries):
        if entries[name].is_file(follow_symlinks=False) or (path / name).is_file():
            files.append(path / name)
        elif any(_matches(Path(glob.escape(str(path / name)), "**"))):
            raise nested(pattern, name)
    return _each_once(files) if any(each.is_symlink() for each in entries.values()) else files


def _each_once(files: list[Path]) -> list[Path]:
    """A link such as `latest` gives a file a second name. The name with the fewest links is kept,
    as it lasts. Hard links are files of their own, which a backup or a tidy-up has merged."""
    folder = cache(os.path.realpath)
    names: dict[str, Path] = {}
    for file in files:
        parent, name = os.path.split(file)
        real = os.path.realpath(file) if file.is_symlink() else f"{folder(parent)}/{name}"
        if real not in names or _links(file) < _links(names[real]):
            names[real] = file
    return files if len(names) == len(files) else sorted(names.values())


def _links(path: Path) -> int:
    return sum(each.is_symlink() for each in (path, *path.parents))


def _matches(pattern: Path) -> Iterator[Path]:
    found = map(Path, glob.iglob(str(pattern), recursive=True))
    return (each for each in found if not is_draft(each, pattern) and each.is_file())


def is_draft(match: PurePath, pattern: PurePath) -> bool:
    """Whether a wildcard has led into a folder of drafts, or a bare `*` or `**` has found one."""
    if not any(name.startswith(NOT_WHOLE) for name in match.parts):
        return False
    fixed = len(list(takewhile(lambda part: not glob.has_magic(part), pattern.parts)))
    if any(part.startswith(NOT_WHOLE) for part in pattern.parts[fixed:]):
        return False
    names = match.parts[fixed : -1 if pattern.name.strip("*") else None]
    return any(name.startswith(NOT_WHOLE) for name in names)


def nested(folder: str, inner: str) -> Halt:
    base = glob.escape(folder.rstrip("/"))
    return Halt(
        f"The folder {folder!r} has files in its sub-folder {inner!r}. To read sub-folders, give "
        f"'{base}/**'. To leave them out, as for output or an archive, give '{base}/*'."
    )


def find_files(pattern: str) -> list[Path]:
    if files := list_files(pattern):
        return files
    raise PystormError(no_file(pattern))


def no_file(pattern: str) -> str:
    where = "" if Path(pattern).expanduser().is_absolute() else f", looking from {Path.cwd()}"
    fix = "For a pipe, use /dev/stdin." if pattern.startswith("/dev/fd/") else "Check the path."
    return f"FileSpout found no file at {pattern!r}{where}. {deeper(pattern) or fix}"


def deeper(pattern: str) -> str:
    """Advice for a pattern that has matched no file."""
    path = Path(pattern).expanduser()
    if path.exists() or not any(_matches(path / "**")):
        return ""
    return "It matches only folders: to read their files, add /** to it."


def root_of(pattern: str) -> Path:
    """The folder that holds every match. Names within it outlast a move, or another spelling."""
    path = Path(pattern).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        return path.parent
    return Path(*takewhile(lambda part: not glob.has_magic(part), path.parent.parts))


def first_task(name: str, tasks: int) -> int:
    """By the name alone, since tasks may list a folder at different moments. Numbered names go
    round the tasks in turn."""
    numbers = sum(map(int, re.findall("[0-9]+", name)))
    return (zlib.crc32(os.fsencode(re.sub("[0-9]+", "", name))) + numbers) % tasks
