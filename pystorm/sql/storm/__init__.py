"""Storm SQL: a script of tables and INSERTs becomes a topology."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pystorm.sql.storm.script import compile_script

__all__ = ["compile_script"]


def __getattr__(name: str) -> Any:
    """Workers import this package too, and need no parser."""
    if name not in __all__:
        raise AttributeError(name)
    from pystorm.sql.storm.script import compile_script

    return compile_script
