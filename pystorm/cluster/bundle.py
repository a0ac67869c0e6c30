"""A topology and its project as one zip file, which supervisors unpack and workers run."""

import io
import logging
import os
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
from msgspec import Struct

from pystorm.cluster.secret_files import uses_to_come
from pystorm.topology.builder import Topology
from pystorm.topology.errors import PystormError
from pystorm.topology.secret import NAMED_FILES, Secret
from pystorm.topology.settings import home

logger = logging.getLogger("pystorm")

MAX_BYTES = 200 << 20
MAX_FILES = 50_000
PICKLE = "topology.pickle"
_MANIFEST = "manifest.json"
_PROJECT = PurePosixPath("project")
_MARKERS = ("pyproject.toml", "requirements.txt", "setup.py", "project.clj", ".git")
_IGNORE_FILES = (".gitignore", ".pystormignore")
_NEVER = """
    .* __pycache__/ node_modules/ *.pem *.key *.p12 *.pfx *.jks *.keytab *.env
    id_rsa* id_ecdsa* id_ed25519* credentials credentials.json secret secrets secrets.*
    storm.yaml !secrets.py
""".split()  # noqa: SIM905


class Manifest(Struct, frozen=True):
    """Paths inside the bundle."""

    cwd: str
    requirements: str | None


def find_project(folder: Path) -> Path:
    """The nearest folder that looks like a project's top, short of the home folder or /tmp."""
    folder = folder.resolve()
    for candidate in (folder, *folder.parents[:-1]):
        if _is_shared(candidate):
            break
        if any((candidate / marker).exists() for marker in _MARKERS):
            return candidate
    return folder


def import_roots(project: Path) -> list[Path]:
    """Where the project's own packages are, whether or not it is installed."""
    return [path for path in (project, project / "src") if path.is_dir()]


def pack(topology: Topology, project: Path, requirements: Path | None) -> bytes:
    from pystorm.cluster import pickling

    project = project.resolve()
    if not project.is_dir():
        raise PystormError(f"The project {project} is not a folder.")
    if shared := _is_shared(project):
        logger.warning(
            "Only the Python files directly in %s are shipped. To ship more, give the topology a "
            "folder of its own.",
            project,
        )
    cwd = Path.cwd() if Path.cwd().is_relative_to(project) else project
    entries = (Path(entry).resolve() for entry in sys.path)
    inside = [
        path for path in entries if path.is_relative_to(project) and not _in_venv(path, project)
    ]

    def locate(file: str) -> str:
        path = Path(file).resolve()
        return (
            os.path.relpath(path, cwd) if path.is_relative_to(project) and path.is_file() else file
        )

    secrets: set[Secret] = set()
    import_path = [os.path.relpath(path, cwd) for path in (*inside, *import_roots(project))]
    contents = {PICKLE: pickling.dump(topology, import_path, secrets, locate)}
    if requirements is None and (project / "requirements.txt").is_file():
        requirements = project / "requirements.txt"
    listed = None
    if requirements is not None:
        # Beside the original, whose -r lines and paths are relative to it.
        folder = requirements.resolve().parent
        beside = folder.relative_to(project) if folder.is_relative_to(project) else ""
        listed = str(_PROJECT / beside / ".requirements.txt")
        try:
            contents[listed] = requirements.read_bytes()
        except OSError as error:
            raise PystormError(f"{requirements} cannot be read: {error.strerror}.") from None
    contents[_MANIFEST] = msgspec.json.encode(
        Manifest(str(_PROJECT / cwd.relative_to(project)), listed)
    )
    named = [each.name for each in secrets if each.source == "file"]
    named += [name for name, *_ in NAMED_FILES.copy()]
    specs = [_spec(_NEVER, project), *_specs_above(project)]
    files = _within_limits(_files(project, specs, _private(named, cwd), shared), project, contents)
    only_code = _files(project, specs, set(), shared, data=False)
    shipped = _safe_from_later_secrets(files, only_code, project, cwd)
    # A link would carry what it leads to past the rules.
    files = [path for path in files if path.resolve() in shipped]
    buffer = io.BytesIO()
    with zipfile.ZipFile(
        buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
        for path in files:
            try:
                archive.write(path, str(_PROJECT / path.relative_to(project)))
            except OSError as error:
                raise _unreadable(path, error) from None
    return buffer.getvalue()


def unpack(bundle: bytes, folder: Path) -> None:
    """Only plain files come out, and only inside the folder."""
    try:
        with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
            members = archive.infolist()
            if sum(each.file_size for each in members) > MAX_BYTES or len(members) > MAX_FILES + 3:
                raise PystormError(
                    f"The bundle unpacks to more than {MAX_BYTES >> 20} MiB or {MAX_FILES:,} files."
                )
            for member in members:
                _inside(folder, member.filename)
            for member in members:
                path = Path(archive.extract(member, folder))
                if member.external_attr >> 16 & 0o100:
                    path.chmod(0o700)
        _inside(folder, read_manifest(folder).cwd).mkdir(parents=True, exist_ok=True)
    except (zipfile.BadZipFile, msgspec.DecodeError) as error:
        raise PystormError(f"The bundle is damaged: {error}.") from None


def read_manifest(folder: Path) -> Manifest:
    manifest = msgspec.json.decode((folder / _MANIFEST).read_bytes(), type=Manifest)
    _inside(folder, manifest.requirements or "")
    return manifest


def _inside(folder: Path, name: str) -> Path:
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise PystormError(f"The bundle names {name!r}, which is outside its own folder.")
    return folder / name


def _spec(lines: Sequence[str], base: Path) -> tuple[Path, Any]:
    from pathspec import GitIgnoreSpec

    return base, GitIgnoreSpec.from_lines(lines)


def _read_specs(folder: Path, names: Iterable[str] = _IGNORE_FILES) -> list[tuple[Path, Any]]:
    return [
        _spec((folder / name).read_text("utf-8-sig", "replace").splitlines(), folder)
        for name in names
        if (folder / name).is_file()
    ]


def _specs_above(project: Path) -> list[tuple[Path, Any]]:
    """The rules of the repository around the project, unless it disowns the project as a whole."""
    top = next((each for each in (project, *project.parents) if (each / ".git").exists()), None)
    if top is None:
        return []
    specs = _read_specs(top, [".git/info/exclude"])
    for folder in reversed(project.parents):
        specs += _read_specs(folder) if folder.is_relative_to(top) else ()
    return [
        (base, spec)
        for base, spec in specs
        if base == project or not spec.match_file(f"{project.relative_to(base)}/")
    ]


def _is_shared(folder: Path) -> bool:
    """A file that is merely kept there must not take all of its neighbours to the cluster."""
    temporary = (Path(each).resolve() for each in ("/tmp", tempfile.gettempdir()))
    return Path.home().resolve().is_relative_to(folder) or folder in temporary


def _files(
    folder: Path,
    specs: list[tuple[Path, Any]],
    private: set[Path],
    modules_only: bool = False,
    data: bool = True,
) -> Iterator[Path]:
    """The first of the specs is final. Of the others the deepest decides, as in git.

    Without `data`, a file that is not Python needs a rule with `!`.
    """
    try:
        specs = [*specs, *_read_specs(folder)]
        paths = sorted(folder.glob("*.py") if modules_only else folder.iterdir())
    except OSError as error:
        raise _unreadable(folder, error) from None
    for path in paths:
        slash = "/" * path.is_dir()
        never = specs[0][1].match_file(path.name + slash)
        rest = [
            spec.check_file(f"{path.relative_to(base)}{slash}").include for base, spec in specs[1:]
        ]
        # A package that is called `credentials` is code.
        never = never and not (path.name.isidentifier() and os.path.exists(path / "__init__.py"))
        unwanted = not (data or slash or path.suffix == ".py")
        ignored = never or next((each for each in reversed(rest) if each is not None), unwanted)
        # A link could lead to anything on the machine.
        target = Path(os.path.realpath(path))
        if ignored or target in private or not target.is_relative_to(specs[0][0]):
            continue
        if path.is_file():
            yield path
        elif slash and not path.is_symlink() and not _is_environment(path):
            yield from _files(path, specs, private, data=data)


def _within_limits(files: Iterator[Path], project: Path, contents: dict[str, bytes]) -> list[Path]:
    sizes: dict[Path, int] = {}
    total = sum(map(len, contents.values()))
    if total > MAX_BYTES:
        raise PystormError(
            f"The components take {total >> 20} MiB, and a bundle's limit is {MAX_BYTES >> 20} "
            "MiB. Load large data in initialize(), not in __init__."
        )
    for path in files:
        sizes[path] = path.stat().st_size
        total += sizes[path]
        if total > MAX_BYTES or len(sizes) > MAX_FILES:
            largest = max(sizes, key=sizes.__getitem__)
            raise PystormError(
                f"The project {project} is too large: a bundle's limit is {MAX_BYTES >> 20} MiB "
                f"and {MAX_FILES:,} files. {largest.relative_to(project)} has "
                f"{sizes[largest] >> 20} MiB. "
                "List what workers do not need in .pystormignore."
            )
    return list(sizes)


def _unreadable(path: Path, error: OSError) -> PystormError:
    return PystormError(f"{path} cannot be read: {error.strerror}. List it in .pystormignore.")


def _is_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in ("pyvenv.cfg", "conda-meta"))


def _in_venv(path: Path, project: Path) -> bool:
    return any(
        _is_environment(each) for each in (path, *path.parents) if each.is_relative_to(project)
    )


def _safe_from_later_secrets(
    files: list[Path], only_code: Iterable[Path], project: Path, cwd: Path
) -> set[Path]:
    """One that is made in `initialize` does not exist yet."""
    uses = list(uses_to_come(files))
    shipped = set(files) - _private((use.path for use in uses if use.path), cwd)
    if unknown := next((use for use in uses if use.path is None), None):
        others = shipped.difference(only_code)
        if left := sorted(str(path.relative_to(project)) for path in others):
            logger.warning(
                "The path of the Secret.file at %s, line %d is not known yet, so any file may be "
                "the secret. These are left out: %s. Make the Secret at the top of its module, or "
                "list each file that workers need in .pystormignore as !NAME.",
                unknown.source.relative_to(project),
                unknown.line,
                ", ".join(left[:5]) + " and others" * (len(left) > 5),
            )
        shipped -= others
    return shipped


def _private(names: Iterable[str], cwd: Path) -> set[Path]:
    """A relative name means one file here, and maybe another in `cwd`, where workers run."""
    named = [Path(os.path.expanduser(name)) for name in names]
    paths = home(), *named, *(cwd / name for name in named)
    return {Path(os.path.realpath(path)) for path in paths}
