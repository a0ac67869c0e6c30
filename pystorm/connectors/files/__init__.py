"""Reading and writing files."""

from pystorm.connectors.files.sink import FileSink
from pystorm.connectors.files.spout import FileSpout

__all__ = ["FileSink", "FileSpout"]
