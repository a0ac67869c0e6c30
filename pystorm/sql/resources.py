"""What one Drill or Hive query may use of its machine."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pystorm.storage.folder import make_folder
from pystorm.topology.errors import PystormError
from pystorm.topology.settings import home

MEMORY, SPILL = "sql.memory.limit", "sql.spill.dir"
_UNITS = {"M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_limit(config: Mapping[str, Any]) -> int:
    """In bytes. Sorts, joins and groups that need more spill to disk."""
    if (given := config.get(MEMORY)) is None:
        return max(1 << 30, cores() << 28)
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(?:I?B)?", str(given).upper())):
        raise PystormError(f"{MEMORY} must be a size such as 512MB or 4GB, not {given!r}.")
    return int(float(found[1]) * _UNITS[found[2]])


def spill_folder(config: Mapping[str, Any]) -> Path:
    """The system's temporary folder is often in memory, so it is not the default."""
    path = Path(str(config.get(SPILL) or home() / "spill")).expanduser().absolute()
    try:
        make_folder(path)
    except OSError as error:
        raise PystormError(f"Cannot make {path}: {error.strerror}. Set {SPILL}.") from None
    return path
