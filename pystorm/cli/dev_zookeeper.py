"""`pystorm dev-zookeeper`."""

import os
import shutil
from pathlib import Path

import click

from pystorm.cli.options import Config, with_config
from pystorm.topology.errors import PystormError
from pystorm.topology.settings import read_settings

# Debian's jar names the rest of its class path itself.
_DEBIAN = ["/usr/share/java/zookeeper.jar", "/usr/share/java/slf4j-simple.jar"]
_HOMEBREW = ["/opt/homebrew/opt/zookeeper/libexec", "/usr/local/opt/zookeeper/libexec"]


@click.command("dev-zookeeper")
@with_config
def dev_zookeeper(config: Config) -> None:
    """Run one ZooKeeper server on loopback, for trying Nimbus and supervisors."""
    settings = read_settings(config)
    folder = settings.local_folder / "dev-zookeeper"
    lines = {
        "dataDir": folder,
        "clientPort": settings.zookeeper_port,
        "clientPortAddress": "127.0.0.1",
        "admin.enableServer": "false",
        "tickTime": 500,
        "maxSessionTimeout": 120_000,
    }
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "zoo.cfg").write_text("".join(f"{key}={value}\n" for key, value in lines.items()))
    except OSError as error:
        raise PystormError(f"{error.filename} cannot be written: {error.strerror}.") from None
    command = zookeeper_command(folder / "zoo.cfg")
    click.echo(
        f"Starting ZooKeeper on 127.0.0.1:{settings.zookeeper_port}, with its data in {folder}."
    )
    os.execv(command[0], command)


def zookeeper_command(config_file: Path) -> list[str]:
    homes = map(Path, filter(None, [os.environ.get("ZOOKEEPER_HOME"), *_HOMEBREW]))
    jars = next(([f"{home}/*", f"{home}/lib/*"] for home in homes if home.is_dir()), None)
    jars = jars or (_DEBIAN if Path(_DEBIAN[0]).exists() else None)
    java = shutil.which("java")
    if not jars or not java:
        raise PystormError(
            "ZooKeeper, with Java, is not installed. Use `sudo apt install zookeeper` or `brew "
            "install zookeeper`, or set ZOOKEEPER_HOME to an unpacked release. "
            "`pystorm dev-cluster` needs neither."
        )
    options = ["-Xmx256m", "-XX:+UseSerialGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
    main = "org.apache.zookeeper.server.quorum.QuorumPeerMain"
    return [java, *options, "-cp", os.pathsep.join(jars), main, str(config_file)]
