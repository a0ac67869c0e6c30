"""How many rows a spout of Arrow batches emits at a time."""

from pystorm.topology.components import Spout

_MOST_ROWS = 32_768


class ArrowSpout(Spout):
    cheap_rows = False
    """What follows pays for each batch, and next to nothing for each row. Then a batch that is
    small because the bolts are behind would only put them further behind."""

    def rows_wanted(self, checkpointed: bool) -> int:
        """Without checkpoints the demand is also the limit of what may be tracked."""
        return _MOST_ROWS if checkpointed and self.cheap_rows else self.demand()
