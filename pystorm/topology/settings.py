"""Storm's configuration keys: which ones mean something here, and what values they take."""

import logging
import os
import re
from collections.abc import Mapping
from decimal import Decimal
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from pystorm.storage.store import Store, local_path
from pystorm.storage.urls import open_store, remote_scheme
from pystorm.topology.errors import InvalidTopology, PystormError, nearest
from pystorm.topology.limits import MAX_REQUEST_BYTES
from pystorm.topology.secret import Secret, redact

Count = Annotated[int, Meta(ge=1, description="a whole number from 1 up")]
Secs = Annotated[float, Meta(gt=0, description="a number of seconds above 0")]
Flag = Annotated[bool, Meta(description="true or false")]
Text = Annotated[str, Meta(description="text")]
Whole = Annotated[int, Meta(ge=0, description="a whole number from 0 up")]
Amount = Annotated[float, Meta(ge=0, description="a number from 0 up")]
Port = Annotated[int, Meta(ge=1, le=65535, description="a port number")]
Ports = Annotated[tuple[Port, ...], Meta(description="a list of port numbers")]
Hosts = Annotated[tuple[str, ...], Meta(min_length=1, description="a list of host names")]
Size = Annotated[float, Meta(gt=0, description="a number above 0")]
RequestBytes = Annotated[
    int, Meta(ge=1, le=MAX_REQUEST_BYTES, description=f"from 1 to {MAX_REQUEST_BYTES} bytes")
]
Guarantee = Annotated[
    Literal["at-least-once", "exactly-once"], Meta(description="at-least-once or exactly-once")
]
Level = Annotated[
    Literal["debug", "info", "warning", "error", "critical"],
    Meta(description="debug, info, warning, error or critical"),
]


class Settings(Struct, frozen=True):
    """The settings that the engine reads, each under its Storm key."""

    workers: Count | None = field(default=None, name="topology.workers")
    tasks: Count | None = field(default=None, name="topology.tasks")
    max_tasks: Count | None = field(default=None, name="topology.max.task.parallelism")
    ackers: Whole | None = field(default=None, name="topology.acker.executors")
    timeout_secs: Secs = field(default=30, name="topology.message.timeout.secs")
    timeouts: Flag = field(default=True, name="topology.enable.message.timeouts")
    max_pending: Count | None = field(default=None, name="topology.max.spout.pending")
    tick_secs: Secs | None = field(default=None, name="topology.tick.tuple.freq.secs")
    flush_ms: Count = field(default=4, name="pystorm.flush.millis")
    exact_shuffle: Flag = field(default=False, name="topology.disable.loadaware.messaging")
    debug: Flag = field(default=False, name="topology.debug")
    guarantee: Guarantee | None = field(default=None, name="topology.guarantee")
    checkpoint_ms: Count = field(default=1000, name="topology.state.checkpoint.interval.ms")
    state_memory_mb: Size = field(default=256, name="topology.state.memory.mb")
    name: Text | None = field(default=None, name="topology.name")
    state_url: Text | None = field(default=None, name="storm.state.url")
    log_level: Level = field(default="info", name="pystorm.log.level")
    memory_mb: Amount = field(default=0, name="topology.component.resources.onheap.memory.mb")
    more_memory_mb: Amount = field(default=0, name="topology.component.resources.offheap.memory.mb")
    cpu_percent: Amount = field(default=0, name="topology.component.cpu.pcore.percent")
    own_stall_secs: Secs | None = field(default=None, name="topology.worker.timeout.secs")
    subprocess_secs: Secs = field(default=30, name="topology.subprocess.timeout.secs")
    replicas: Count = field(default=1, name="topology.min.replication.count")

    zookeeper_servers: Hosts = field(default=("localhost",), name="storm.zookeeper.servers")
    zookeeper_port: Port = field(default=2181, name="storm.zookeeper.port")
    zookeeper_root: Text = field(default="/storm", name="storm.zookeeper.root")
    session_ms: Count = field(default=20_000, name="storm.zookeeper.session.timeout")
    local_dir: Text | None = field(default=None, name="storm.local.dir")
    log_dir: Text | None = field(default=None, name="storm.log.dir")
    hostname: Text | None = field(default=None, name="storm.local.hostname")
    bind_address: Text | None = field(default=None, name="pystorm.bind.address")
    seeds: Hosts = field(default=("localhost",), name="nimbus.seeds")
    nimbus_port: Port = field(default=6627, name="nimbus.thrift.port")
    supervisor_port: Port | None = field(default=None, name="supervisor.thrift.port")
    slot_ports: Ports = field(default=(6700, 6701, 6702, 6703), name="supervisor.slots.ports")
    stall_secs: Secs | None = field(default=None, name="supervisor.worker.timeout.secs")
    capacity_mb: Amount | None = field(default=None, name="supervisor.memory.capacity.mb")
    capacity_cpu: Amount | None = field(default=None, name="supervisor.cpu.capacity")
    log_max_bytes: Count = field(default=100 << 20, name="pystorm.log.max_bytes")
    log_backups: Count = field(default=9, name="pystorm.log.backup_count")
    log_keep_mins: Amount = field(default=10_080, name="logviewer.cleanup.age.mins")
    logviewer_host: Text = field(default="127.0.0.1", name="logviewer.host")
    logviewer_port: Port = field(default=8000, name="logviewer.port")
    code_keep_ms: Amount = field(default=600_000, name="supervisor.localizer.cleanup.interval.ms")
    ui_host: Text | None = field(default=None, name="ui.host")
    ui_port: Port | None = field(default=None, name="ui.port")
    ui_certificate: Text | None = field(default=None, name="ui.https.certificate.path")
    ui_key: Text | None = field(default=None, name="ui.https.key.path")
    drpc_port: Port | None = field(default=None, name="drpc.port")
    drpc_invocations_port: Port | None = field(default=None, name="drpc.invocations.port")
    drpc_http_port: Port | None = field(default=None, name="drpc.http.port")
    drpc_http_host: Text | None = field(default=None, name="drpc.http.host")
    drpc_timeout_secs: Secs = field(default=600, name="drpc.request.timeout.secs")
    drpc_queue_size: Count = field(default=1024, name="drpc.queue.size")
    drpc_max_bytes: RequestBytes = field(default=1 << 20, name="drpc.max_buffer_size")

    @property
    def replace_after_secs(self) -> float:
        """How long one call may go on, using no CPU, before its worker is replaced."""
        return self.own_stall_secs or self.stall_secs or max(60, 2 * self.timeout_secs)

    @property
    def local_folder(self) -> Path:
        return home() / Path(self.local_dir or "storm-local").expanduser()

    @property
    def log_folder(self) -> Path:
        return home() / Path(self.log_dir or "logs").expanduser()

    @property
    def patience_secs(self) -> float:
        """How long a tuple may stay unanswered."""
        return self.timeout_secs if self.timeouts else float("inf")

    @property
    def state_url_in_full(self) -> str:
        url = self.state_url or home() / "state"
        return str(local_path(url) or url)

    @property
    def state_store(self) -> Store:
        return open_store(self.state_url_in_full)


_FIELDS = {info.encode_name: info for info in msgspec.structs.fields(Settings)}
KNOWN_KEYS = _FIELDS.keys()
# Any lower, and some of Storm's other keys would pass for typos of these.
_TYPO_LIKENESS = 0.92
DAEMON_PREFIXES = (
    *("storm.", "nimbus.", "supervisor.", "worker.", "ui.", "logviewer.", "drpc.", "java."),
    *("pacemaker.", "blacklist.", "transactional.", "pystorm.bind."),
)
_HIDDEN = "[hidden]"
_SHOWN_ITEMS = 200
_SHOWN_CHARS = 300
_PRIVATE = (
    r"passw(?:or)?d|passphrase|pwd|secret|token|payload|credential|jaas|(?:api|access|private).?key"
)
_PRIVATE_KEY = re.compile(rf"(?i){_PRIVATE}|(?<![a-z])(?:pass|auth|authorization|key)$")
_PRIVATE_TEXT = re.compile(rf"(?is)(://)[^\s]*(?=@)|((?:{_PRIVATE})\w*[\"']?\s*[=:]).*")


def home() -> Path:
    return Path(os.environ.get("PYSTORM_HOME") or "~/.pystorm").expanduser().absolute()


def check_config(config: Mapping[str, Any] | None, where: str) -> dict[str, Any]:
    """Return a copy with known keys' values in their proper types. Other keys are the user's."""
    if config is None:
        return {}
    if not isinstance(config, Mapping) or not all(isinstance(key, str) for key in config):
        raise InvalidTopology(f"The settings of {where} must map key names to values.")
    checked = dict(config)
    unused = []
    for key, value in config.items():
        if key in _FIELDS:
            checked[key] = value if isinstance(value, Secret) else _convert(key, value, where)
        elif near := nearest(key.lower(), _FIELDS, _TYPO_LIKENESS):
            raise InvalidTopology(f"Unknown setting {key!r} in {where}. Did you mean {near!r}?")
        elif key.startswith(("topology.", *DAEMON_PREFIXES)):
            unused.append(key)
    if unused:
        _notice_unused(tuple(unused))
    return checked


def read_settings(conf: Mapping[str, Any], reveal: bool = True) -> Settings:
    """Without `reveal`, as away from the workers, a setting that is a secret has its default."""
    values = {}
    for key in conf.keys() & _FIELDS.keys():
        value = conf[key]
        if isinstance(value, Secret):
            if not reveal:
                continue
            value = _convert(key, value.reveal(), repr(value), shown=False)
        values[_FIELDS[key].name] = value
    return Settings(**values)


def with_defaults(conf: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {key: info.default for key, info in _FIELDS.items() if info.default is not None}
    return defaults | dict(conf)


def for_topologies(conf: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a storm.yaml that are not about its own host's daemons."""
    return {key: value for key, value in conf.items() if not key.startswith(DAEMON_PREFIXES)}


def without_secrets(conf: Mapping[str, Any]) -> dict[str, Any]:
    """A Storm file may have passwords in it, which are no client's business."""
    private = re.compile(r"(password|secret|token|payload|credential)s?(?![a-z])", re.IGNORECASE)
    return {key: value for key, value in conf.items() if not private.search(key)}


def hide_secrets(conf: Mapping[Any, Any]) -> dict[str, Any]:
    """Plain values of a bounded size, to be shown to people."""
    shown = sorted(islice(conf.items(), _SHOWN_ITEMS), key=lambda item: str(item[0]))
    return {
        _shown(str(key)): _HIDDEN if is_private(str(key)) else _shown(value) for key, value in shown
    }


def is_private(key: str) -> bool:
    """Whether a setting's name suggests that its value must not be shown."""
    return bool(_PRIVATE_KEY.search(key))


def _shown(value: Any, nested: bool = False) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        number = int(value) if isinstance(value, int) else float(value)
        return number if abs(number) < 1 << 63 else f"{Decimal(number):.3g}"
    if isinstance(value, list | tuple) and not nested:
        return [_shown(each, nested=True) for each in value[:_SHOWN_ITEMS]]
    if not isinstance(value, str | os.PathLike | Secret):
        return f"<{type(value).__name__}>"
    text = redact(str(value))[: 10 * _SHOWN_CHARS]
    text = _PRIVATE_TEXT.sub(lambda found: (found[1] or found[2]) + _HIDDEN, text)
    return text[:_SHOWN_CHARS].encode(errors="replace").decode()


def read_config_file(given: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """The given file, or else the user's storm.yaml if there is one."""
    usual = [home() / "storm.yaml", Path("~/.storm/storm.yaml").expanduser()]
    path = Path(given) if given else next((path for path in usual if path.exists()), None)
    if path is None:
        return {}
    from ruamel.yaml import YAML
    from ruamel.yaml.constructor import SafeConstructor

    class LastKeyWins(SafeConstructor):
        """As in Storm, where a line added at the end is the usual way to change a setting."""

        def check_mapping_key(self, *arguments: Any, **named: Any) -> bool:
            return True

    yaml = YAML(typ="safe")
    yaml.Constructor = LastKeyWins
    try:
        loaded = yaml.load(path)
    except OSError as error:
        raise PystormError(f"{path} cannot be read: {error.strerror}.") from None
    except Exception as error:  # For a bad date, number or tag, it is no YAMLError.
        raise PystormError(f"{path} is not valid YAML: {error}") from None
    config = check_config(loaded, str(path))
    for key, value in config.items():
        if isinstance(value, Mapping) and any(known.startswith(f"{key}.") for known in _FIELDS):
            raise PystormError(
                f"{path} nests settings under {key!r}. Write each key in full, with its dots, as "
                "in `storm.zookeeper.port: 2181`."
            )
    return config


def _convert(key: str, value: Any, where: str, shown: bool = True) -> Any:
    info = _FIELDS[key]
    if value is None:
        return info.default
    plain = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(info.default, tuple) and not isinstance(value, list | tuple):
        plain = str(value).replace(",", " ").split()
    try:
        converted = msgspec.convert(plain, info.type, strict=False)
    except msgspec.ValidationError:
        annotated = info.type.__args__[0] if info.default is None else info.type
        expected = annotated.__metadata__[0].description
        given = f", not {value!r}" if shown else ""
        raise InvalidTopology(f"Setting {key!r} in {where} must be {expected}{given}.") from None
    if key == "storm.state.url" and not local_path(converted):
        try:
            remote_scheme(converted)
        except OSError as error:
            raise InvalidTopology(f"Setting {key!r} in {where} cannot be used. {error}") from None
    return plain if type(plain) is int and type(converted) is float else converted


@cache
def _notice_unused(keys: tuple[str, ...]) -> None:
    logging.getLogger("pystorm").warning("These settings have no effect: %s", ", ".join(keys))
