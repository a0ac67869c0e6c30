"""What Hadoop's own configuration says."""

import os
from pathlib import Path
from xml.etree import ElementTree


def default_fs() -> str | None:
    """`fs.defaultFS` under `HADOOP_CONF_DIR`, unless it is the local file system."""
    if not (folder := os.environ.get("HADOOP_CONF_DIR")):
        return None
    path = Path(folder, "core-site.xml")
    try:
        properties = ElementTree.parse(path).iter("property")
    except FileNotFoundError:
        return None
    except ElementTree.ParseError as error:
        raise OSError(f"{path} is not XML: {error}.") from None
    values = {each.findtext("name", "").strip(): each.findtext("value", "") for each in properties}
    url = (values.get("fs.defaultFS") or values.get("fs.default.name") or "").strip()
    return url.removesuffix("/") if url and not url.startswith("file:") else None
