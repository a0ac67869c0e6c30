"""Finds the files that a path, a folder or a pattern names."""

import glob
import os
import re
import zlib
from itertools import takewhile
from pathlib import Path

from pystorm.topology.errors import PystormError


def list_files(pattern: str) -> list[Path]:
    """In a folder, names that start with `.` or `_` are by convention not yet whole."""
    path = Path(pattern).expanduser()
    if path.is_dir():
        found = [each for each in path.iterdir() if not each.name.startswith((".", "_"))]
    elif path.exists():
        return [path]
    else:
        found = list(map(Path, glob.glob(str(path), recursive=True)))
    return sorted(each for each in found if each.is_file())


def find_files(pattern: str) -> list[Path]:
    if files := list_files(pattern):
        return files
    raise PystormError(no_file(pattern))


def no_file(pattern: str) -> str:
    where = "" if Path(pattern).expanduser().is_absolute() else f", looking from {Path.cwd()}"
    fix = "For a pipe, use /dev/stdin." if pattern.startswith("/dev/fd/") else "Check the path."
    return f"FileSpout found no file at {pattern!r}{where}. {deeper(pattern) or fix}"


def deeper(pattern: str) -> str:
    """Advice for a folder whose files are all in sub-folders."""
    if not Path(pattern).expanduser().is_dir() or not list_files(f"{pattern}/[!_]*/**"):
        return ""
    return "Its sub-folders are not read: to read them, add /*/* or /** to the path."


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
