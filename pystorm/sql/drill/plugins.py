"""Storage plugins: named JSON documents that say where a schema's brokers are."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec

from pystorm.storage.folder import Folder, make_folder
from pystorm.topology.errors import PystormError, did_you_mean
from pystorm.topology.secret import Secret
from pystorm.topology.settings import home, is_private

if TYPE_CHECKING:
    from pystorm.connectors.kafka.config import ClientConfig

HIDDEN = "[hidden]"
_SERVERS = "bootstrap.servers"
_PROPERTIES = "kafkaConsumerProps"
_NAME = re.compile(r"[a-z0-9_][a-z0-9_-]{0,99}")
_FIRST, _FIRST_DELETED = "kafka", ".kafka-deleted"
_FIRST_CONFIG = {"type": "kafka", _PROPERTIES: {_SERVERS: "localhost:9092", "group.id": "drill"}}
_VERSION = 1
# A scan reads few partitions at a time, so it takes more of each.
_TUNING = {"max_partition_fetch_bytes": 4 << 20}


class NoPlugin(PystormError):
    pass


class _Document(msgspec.Struct, rename="camel"):
    type: Literal["kafka"]
    kafka_consumer_props: dict[str, str | int | float | bool]
    enabled: bool = True
    version: Annotated[int, msgspec.Meta(le=_VERSION)] = _VERSION


@dataclass(frozen=True)
class Plugin:
    name: str
    properties: Mapping[str, Any]
    enabled: bool

    @classmethod
    def parse(cls, name: str, config: Any) -> "Plugin":
        if not _NAME.fullmatch(name.lower()):
            raise PystormError(
                f"A plugin's name has up to 100 letters, digits, '_' and '-', unlike {name!r}."
            )
        try:
            document = msgspec.convert(config, _Document)
        except msgspec.ValidationError as error:
            raise PystormError(
                f"The plugin {name!r} is not valid: {error}. It should look like "
                f"{json.dumps(_FIRST_CONFIG)}."
            ) from None
        return cls(name.lower(), document.kafka_consumer_props, document.enabled)

    @classmethod
    def example(cls, name: str) -> "Plugin":
        return cls.parse(name, _FIRST_CONFIG)

    def client(self) -> "ClientConfig":
        from pystorm.connectors.kafka.config import ClientConfig
        from pystorm.connectors.kafka.properties import client_settings, with_secret

        try:
            if _SERVERS not in self.properties:
                raise PystormError(f"{_PROPERTIES} needs {_SERVERS!r}.")
            settings, _ = client_settings(self.properties)
            return ClientConfig(with_secret(self.properties[_SERVERS]), _TUNING | settings)
        except PystormError as error:
            raise PystormError(f"The plugin {self.name!r} is not valid: {error}") from None

    def config(self, reveal: bool = False) -> dict[str, Any]:
        properties = {
            key: HIDDEN if not reveal and _is_password(key, value) else value
            for key, value in self.properties.items()
        }
        return {"type": "kafka", _PROPERTIES: properties, "enabled": self.enabled}


class Plugins:
    """The files are read at each use, so a change on the storage page reaches open shells."""

    def __init__(self) -> None:
        self._folder = Folder(home() / "storage")

    def names(self) -> list[str]:
        return sorted(self._files().keys() | {_FIRST} - self._deleted())

    def __getitem__(self, name: str) -> Plugin:
        if name.lower() not in (names := self.names()):
            hint = did_you_mean(name, names) or f" The plugins are: {', '.join(names) or 'none'}."
            raise NoPlugin(f"There is no storage plugin {name!r}.{hint}")
        if (file := self._files().get(name.lower())) is None:
            return Plugin.example(name)
        try:
            return Plugin.parse(name, parse_json(self._folder.read(file)))
        except (PystormError, OSError) as error:
            raise PystormError(f"{self._folder.path / file}: {error}") from None

    def enabled(self, name: str) -> Plugin:
        if not (plugin := self[name]).enabled:
            raise PystormError(
                f"The storage plugin {plugin.name!r} is disabled. Enable it on the UI's storage "
                f"page, or in {self._folder.path / plugin.name}.json."
            )
        return plugin

    def save(self, plugin: Plugin) -> None:
        text = json.dumps(plugin.config(reveal=True) | {"version": _VERSION}, indent=2)
        file = self._files().get(plugin.name, f"{plugin.name}.json")
        make_folder(self._folder.path)
        # It may have been made by hand, and its files hold passwords.
        self._folder.path.chmod(0o700)
        self._folder.write(file, f"{text}\n".encode())

    def save_from_afar(self, plugin: Plugin) -> None:
        """For a caller who may not use this machine's files or secrets, nor learn a password.

        Such settings may only be carried over, with the same brokers and the same protection.
        """
        try:
            before = self[plugin.name].properties
        except PystormError:
            before = {}
        hidden = [key for key, value in plugin.properties.items() if value == HIDDEN]
        if unknown := [key for key in hidden if key not in before]:
            raise PystormError(f"Give a value in place of {HIDDEN} for {unknown[0]}.")
        properties = {**plugin.properties, **{key: before[key] for key in hidden}}
        plugin = Plugin(plugin.name, properties, plugin.enabled)
        plugin.client()
        access = _access(properties)
        if access != _access(before):
            if any(_is_local(*each) for each in access.items()):
                raise PystormError(
                    "Where a plugin uses ${env:NAME}, a file or Kerberos, its brokers and security "
                    f"settings cannot be set over HTTP. Edit storage/{plugin.name}.json in "
                    "$PYSTORM_HOME on the UI's machine."
                )
            if hidden:
                raise PystormError(
                    f"The brokers or security settings have changed, so give {hidden[0]} again."
                )
        self.save(plugin)

    def delete(self, name: str) -> None:
        if name.lower() not in self.names():
            self[name]
        if name.lower() == _FIRST:
            self._folder.write(_FIRST_DELETED, b"")
        self._folder.delete(self._files().get(name.lower(), f"{_FIRST}.json"))

    def _files(self) -> dict[str, str]:
        files = (each for each in self._folder.entries() if each.endswith(".json"))
        return {name: file for file in files if _NAME.fullmatch(name := file[:-5].lower())}

    def _deleted(self) -> set[str]:
        return {_FIRST} if _FIRST_DELETED in self._folder.entries() else set()


def parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise PystormError(f"That is not valid JSON: {error}.") from None


def _is_password(key: str, value: Any) -> bool:
    """A reference to a secret is not one."""
    private = is_private(key) or key.endswith((".key.pem", "user.info"))
    return private and not re.fullmatch(r"\$\{env:\w+\}", str(value))


def _access(properties: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that decide what is sent to whom, and who else can read it."""
    from pystorm.connectors.kafka.properties import client_settings, with_secret

    try:
        settings, _ = client_settings(properties)
        settings[_SERVERS] = with_secret(properties.get(_SERVERS))
    except PystormError:
        return {}
    guarded = (_SERVERS, "security_", "sasl_", "ssl_")
    return {
        key: value
        for key, value in settings.items()
        if key.startswith(guarded) or isinstance(value, Secret)
    }


def _is_local(key: str, value: Any) -> bool:
    return isinstance(value, Secret) or key.endswith("file") or value == "GSSAPI"
