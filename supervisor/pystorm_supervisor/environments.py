"""Unpacks each topology's code and builds its Python environment, in the background."""

import hashlib
import os
import re
import shutil
import site
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pystorm.cluster import bundle
from pystorm.cluster.code_store import CodeStore
from pystorm.cluster.store import Unavailable
from pystorm.topology.errors import PystormError

# The worker always runs the cluster's own pystorm, and PyPI's is another project.
_PROVIDED = "pystorm\nstreamparse\n"
_LOCAL_REFERENCE = re.compile(
    r"""^\s*(-[rce] | --(requirement|constraint|editable) | (-f|--find-links)[ =](?!/|\w+://))
    | (^|@)\s*(\. | \w[\w.-]*/) | file: | \.(whl|zip|tar\.gz)""",
    re.MULTILINE | re.VERBOSE,
)
_BUILD_SECS = 1800
_RETRY_SECS = 30.0
_REFETCH_SECS = 0.5
_READY = "ready"
_USES = ".environment"


class Prepared(NamedTuple):
    code_file: Path
    cwd: Path
    environment: Path | None

    @property
    def python(self) -> Path:
        return self.environment / "bin" / "python" if self.environment else Path(sys.executable)


class Environments:
    def __init__(
        self, folder: Path, fetch: Callable[[str], None], changed: Callable[[], None]
    ) -> None:
        """`fetch` brings the bundle with that hash into `bundles`."""
        self.bundles = CodeStore(folder / "bundles")
        self._code = folder / "code"
        self._environments = folder / "environments"
        self._fetch = fetch
        self._changed = changed
        self._prepared: dict[str, Prepared] = {}
        self._retry_at: dict[str, float] = {}
        self._building: dict[Path, threading.Lock] = {}
        self.problems: dict[str, str] = {}

    def get(self, code: str) -> Prepared | None:
        """None while it is being prepared, or cannot be."""
        if code not in self._prepared and time.monotonic() >= self._retry_at.get(code, 0):
            self._retry_at[code] = float("inf")
            threading.Thread(target=self._try, args=(code,), name="prepare", daemon=True).start()
        return self._prepared.get(code)

    def keep_only(self, codes: Collection[str], age_secs: float) -> None:
        """Remove what has been unused for this long. A folder's time is that of its last use."""
        self.problems = {code: text for code, text in self.problems.items() if code in codes}
        if float("inf") in self._retry_at.values():
            return
        self._retry_at = {code: at for code, at in self._retry_at.items() if code in codes}
        self._prepared = {code: each for code, each in self._prepared.items() if code in codes}
        folders = {self._code / code for code in codes}
        notes = (note for folder in folders for note in folder.glob(f"*{_USES}"))
        used = folders | {self._environments / note.stem for note in notes}
        for path in (*self._code.glob("*"), *self._environments.glob("*")):
            if path in used:
                os.utime(path)
            elif time.time() - path.stat().st_mtime > age_secs:
                (path / _READY).unlink(missing_ok=True)
                shutil.rmtree(path, ignore_errors=True)
        self.bundles.keep_only({path.name for path in self._code.glob("*")} | set(codes), 0, 0)

    def _try(self, code: str) -> None:
        wait_secs = 0.0
        try:
            self._prepared[code] = self._prepare(code)
            self.problems.pop(code, None)
        except Unavailable:
            wait_secs = _REFETCH_SECS
        except Exception as error:
            wait_secs, self.problems[code] = _RETRY_SECS, str(error)
        self._retry_at[code] = time.monotonic() + wait_secs
        self._changed()

    def _prepare(self, code: str) -> Prepared:
        if not self.bundles.has(code):
            self._fetch(code)
        folder = self._code / code
        self._make_once(folder, lambda: bundle.unpack(self.bundles.read(code), folder))
        manifest, environment = bundle.read_manifest(folder), None
        text = (
            (folder / manifest.requirements).read_text(errors="replace")
            if manifest.requirements
            else ""
        )
        if manifest.requirements and re.search(r"^\s*[^#\s]", text, re.MULTILINE):
            # Requirements that name files of the project change with it.
            parts = sys.executable, sys.version, text, code if _LOCAL_REFERENCE.search(text) else ""
            path = environment = (
                self._environments / hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
            )
            requirements = folder / manifest.requirements
            # A successor under another Python builds its own, but adopts the workers of this one.
            (folder / f"{path.name}{_USES}").touch()
            self._make_once(path, lambda: _build(path, requirements))
        return Prepared(folder / bundle.PICKLE, folder / manifest.cwd, environment)

    def _make_once(self, folder: Path, make: Callable[[], None]) -> None:
        with self._building.setdefault(folder, threading.Lock()):
            if not (folder / _READY).exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)
                make()
                (folder / _READY).touch()


def _build(environment: Path, requirements: Path) -> None:
    """A virtual environment that falls back on the supervisor's own packages."""
    _uv(
        requirements.parent,
        "venv",
        "--allow-existing",
        "--no-project",
        "--python",
        sys.executable,
        environment,
    )
    (environment / "provided.txt").write_text(_PROVIDED)
    excluded = ["--excludes", str(environment / "provided.txt")]
    _uv(
        requirements.parent,
        "pip",
        "install",
        "--python",
        environment,
        *excluded,
        "-r",
        requirements.name,
    )
    beneath = [*[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE), *site.getsitepackages()]
    (packages,) = environment.glob("lib/*/site-packages")
    lines = (f"import site; site.addsitedir({path!a})\n" for path in beneath)
    (packages / "zz-supervisor.pth").write_text("".join(lines))


def _uv(cwd: Path, *arguments: str | Path) -> None:
    from uv import find_uv_bin

    command = [find_uv_bin(), "--quiet", "--no-python-downloads", "--color", "never", *arguments]
    with suppress(subprocess.TimeoutExpired):
        done = subprocess.run(
            command, cwd=cwd, capture_output=True, text=True, errors="replace", timeout=_BUILD_SECS
        )
        if done.returncode == 0:
            return
        raise PystormError(
            f"Its requirements cannot be installed. Correct them.\n{done.stderr.strip()[-4000:]}"
        )
    raise PystormError(f"Its requirements were still not installed after {_BUILD_SECS} s.")
