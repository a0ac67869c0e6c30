"""The options that commands share."""

import functools
import json
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from pystorm.topology.errors import PystormError
from pystorm.topology.settings import check_config, home
from pystorm.worker.logs import log_to


class Config(dict[str, Any]):
    """The settings in force. Those of `-c`, the `overrides`, also beat a topology's own."""

    overrides: dict[str, Any]


def with_config(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `--config` and `-c`, and passes the result as `config`."""

    @click.option(
        "--config", "config_file", metavar="FILE", help="Read this instead of storm.yaml."
    )
    @click.option("-c", "pairs", multiple=True, metavar="KEY=VALUE", help="Override one setting.")
    @functools.wraps(command)
    def wrapper(*args: Any, config_file: str | None, pairs: Iterable[str], **kwargs: Any) -> Any:
        log_to(logging.StreamHandler(), "info")
        overrides = check_config(dict(map(_parse_pair, pairs)), "-c")
        config = Config(_read_file(config_file) | overrides)
        config.overrides = overrides
        return command(*args, config=config, **kwargs)

    return wrapper


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


def _parse_pair(pair: str) -> tuple[str, Any]:
    key, equals, text = pair.partition("=")
    if not equals:
        raise PystormError(f"-c takes KEY=VALUE, as in -c topology.workers=2, not {pair!r}.")
    try:
        return key.strip(), json.loads(text)
    except ValueError:
        return key.strip(), text


def _read_file(given: str | None) -> dict[str, Any]:
    usual = [home() / "storm.yaml", Path("~/.storm/storm.yaml").expanduser()]
    path = Path(given) if given else next((path for path in usual if path.exists()), None)
    if path is None:
        return {}
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        return check_config(YAML(typ="safe").load(path), str(path))
    except OSError as error:
        raise PystormError(f"{path} cannot be read: {error.strerror}.") from None
    except YAMLError as error:
        raise PystormError(f"{path} is not valid YAML: {error}") from None
