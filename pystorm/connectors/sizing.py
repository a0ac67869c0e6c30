"""How many rows a spout of Arrow batches emits at a time."""

from pystorm.topology.components import Spout

_KEEPING_UP = 2048
_MOST_ROWS = 16_384


def arrow_rows(spout: Spout, checkpointed: bool) -> int:
    """The demand is sized for tuples. While it shows that the bolts keep up, Arrow's rows cost so
    little that the calls for each batch would outweigh them."""
    demand = spout.demand()
    return _MOST_ROWS if checkpointed and demand >= _KEEPING_UP else demand
