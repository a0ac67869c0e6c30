"""Every function and operator that a query may use. Nothing else reaches DuckDB."""

from pystorm.sql.functions import conditions, nested, numbers, patterns, text, times
from pystorm.sql.functions.registry import FUNCTIONS, Function, apply

GET_TIME = FUNCTIONS.pop("GET_TIME")[0]

__all__ = [
    "FUNCTIONS",
    "GET_TIME",
    "Function",
    "apply",
    "conditions",
    "nested",
    "numbers",
    "patterns",
    "text",
    "times",
]
