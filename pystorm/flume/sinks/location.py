"""Where a sink's path is: in a local folder, or on HDFS."""

import getpass
import os
import re

from pystorm.flume.sinks.escapes import check_escapes, split_root
from pystorm.storage.hadoop import default_fs


def locate(path: str) -> tuple[str, str]:
    """The root, as an absolute path or an `hdfs://` URL, and the pattern of folders below it."""
    check_escapes(path)
    if not re.match(r"[a-zA-Z][\w+.-]*:/", path) and (default := default_fs()):
        user = os.environ.get("HADOOP_USER_NAME") or getpass.getuser()
        path = default + (path if path.startswith("/") else f"/user/{user}/{path}")
    url = re.fullmatch(r"([a-zA-Z][\w+.-]*):(?://([^/]*)|(?=/))(.*)", path, re.DOTALL)
    scheme, address, path = (url[1].lower(), url[2] or "", url[3]) if url else ("file", "", path)
    root, pattern = split_root(path)
    if ".." in pattern.split("/"):
        raise ValueError("has .. after an escape. Write the path without it.")
    if scheme == "file":
        if address not in ("", "localhost"):
            raise ValueError(f"needs three slashes, as in file:///{address}{path}.")
        return os.path.abspath(os.path.expanduser(root)), pattern
    if scheme in ("webhdfs", "swebhdfs"):
        raise ValueError("is for WebHDFS. Use hdfs:// and the NameNode's RPC port, often 8020.")
    if scheme != "hdfs":
        raise ValueError(f"is on {scheme}:, which is not supported. Give a folder or hdfs://.")
    if not address and not (address := (default_fs() or "").removeprefix("hdfs://")):
        raise ValueError("names no NameNode. Write hdfs://HOST:8020/..., or set HADOOP_CONF_DIR.")
    if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?", address):
        raise ValueError("must start with hdfs://HOST:PORT/. HADOOP_USER_NAME sets the user.")
    folder = os.path.normpath(f"/{root.lstrip('/')}").replace(":", "_")
    return f"hdfs://{address}{folder}", pattern
