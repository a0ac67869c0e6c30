"""Carries a topology's component instances to its worker processes, which never run its file."""

import io
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any, cast

import cloudpickle

from pystorm.topology.builder import Topology
from pystorm.topology.errors import InvalidTopology
from pystorm.topology.secret import Secret
from pystorm.topology.serializers import SERIALIZERS, name_class


class _ClassNotingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Classes of the topology file travel whole, and values in tuples refer to them by name."""

    def __init__(
        self, file: io.BytesIO, secrets: set[Secret], locate: Callable[[str], str]
    ) -> None:
        super().__init__(file)
        self._secrets = secrets
        self._locate = locate
        self.classes: list[type] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            # cloudpickle would drop the file's name, and tracebacks would show no source.
            return marshal.loads, (marshal.dumps(_moved(obj, self._locate(obj.co_filename))),)
        if isinstance(obj, Secret):
            self._secrets.add(obj)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented:
            self.classes.append(obj)
        return reduced


def dump(
    topology: Topology,
    import_path: Sequence[str],
    secrets: set[Secret] | None = None,
    locate: Callable[[str], str] = str,
) -> bytes:
    """Workers put `import_path` before their own, relative to their working directory.

    `secrets` gains each one that the topology holds, however deep. `locate` says where
    workers find a source file.
    """
    file = io.BytesIO()
    # The import path comes first and alone: it is needed to read the rest.
    pickle.dump(list(import_path), file)
    pickler = _ClassNotingPickler(file, set() if secrets is None else secrets, locate)
    try:
        pickler.dump((topology, SERIALIZERS, _Later(pickler.classes)))
    except Exception as error:
        raise InvalidTopology(
            f"{_culprit(topology)} cannot be sent to a worker process: {error}. Open files, locks "
            "and connections in initialize(), not in __init__ or at the top of the file."
        ) from None
    return file.getvalue()


def load(data: bytes) -> Topology:
    file = io.BytesIO(data)
    sys.path[:] = dict.fromkeys([*map(os.path.abspath, pickle.load(file)), *sys.path])
    topology, serializers, classes = pickle.load(file)
    SERIALIZERS.update(serializers)
    for cls in (*classes, *serializers):
        name_class(cls)
    return cast(Topology, topology)


def _moved(code: CodeType, file: str) -> CodeType:
    inner = (_moved(each, file) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_filename=file, co_consts=tuple(inner))


class _Later:
    """Pickles as what the list holds by the time that the pickler gets to it."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = items

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (tuple(self._items),)


def _culprit(topology: Topology) -> str:
    for id, declared in topology.declarations.items():
        parts = {
            f"The attribute {name!r} of {id!r}": v for name, v in vars(declared.template).items()
        }
        for description, part in (parts | {f"Component {id!r}": declared}).items():
            try:
                cloudpickle.dumps(part)
            except Exception:
                return description
    return "A setting or a serializer"
