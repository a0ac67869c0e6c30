"""How many tuples a spout task may have in flight, when the user has not said."""

MAX_TUPLES = 1 << 20
_GROW_BELOW = 0.1
_SHRINK_ABOVE = 0.25
_PATIENCE_PER_TUPLE_SECS = 0.0005


class Window:
    """Starts small, doubles while acks return well inside the timeout, and halves when not."""

    def __init__(self, first: int, timeout_secs: float, fixed: int | None = None) -> None:
        self.size = fixed or first
        self._fixed = fixed is not None
        self._timeout_secs = timeout_secs
        self._full_at = self._shrunk_at = self._changed_at = float("-inf")

    def filled(self, now: float) -> None:
        if self._full_at < self._changed_at or self._changed_at == float("-inf"):
            self._changed_at = now
        self._full_at = now

    def acked(self, count: int, sent_at: float, now: float) -> None:
        self._changed_at = now
        share = (now - sent_at) / self._timeout_secs
        if share > _SHRINK_ABOVE:
            self.overloaded(sent_at, now)
        elif share < _GROW_BELOW and self._full_at >= sent_at:
            self._resize(self.size + count)

    def overloaded(self, sent_at: float, now: float) -> None:
        """Tuples sent before the last cut say nothing about the size since."""
        if sent_at > self._shrunk_at:
            self._shrunk_at = now
            self._resize(self.size // 2)

    def starved(self, now: float) -> None:
        """The window is full and bolts hold all of it: they may be waiting for more tuples.

        The pause before doubling grows with the size, because they may also be at work on them.
        """
        patience = min(self.size * _PATIENCE_PER_TUPLE_SECS, self._timeout_secs / 30)
        if now - self._changed_at >= patience:
            self._changed_at = now
            self._resize(self.size * 2)

    def _resize(self, size: int) -> None:
        if not self._fixed:
            self.size = min(max(size, 1), MAX_TUPLES)
