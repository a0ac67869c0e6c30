"""Queries on Kafka topics, in Apache Drill's dialect."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pystorm.sql.drill.session import DrillSession

__all__ = ["DrillSession"]


def __getattr__(name: str) -> Any:
    """The UI and the processes that help a scan import parts of this package, and no planner."""
    if name not in __all__:
        raise AttributeError(name)
    from pystorm.sql.drill.session import DrillSession

    return DrillSession
