"""Tells an outage from bad tuples: in an outage, everything fails."""

FAILING_AFTER = 16
"""Failures in a row from which a task counts as failing, and its tuples as blameless."""
RENEW_AFTER_SECS = 1.0
HOPELESS_AFTER_SECS = 3.0
MAX_BAD_IN_A_ROW = 1000
_FIRST_PAUSE_SECS = 0.05
_LONGEST_PAUSE_SECS = 5.0


class Streak:
    def __init__(self) -> None:
        self.succeeded()

    def succeeded(self) -> None:
        self.length = 0
        self._inputs: set[str] = set()
        self._outage = False
        self._began_at = self._renewed_at = self._last_at = 0.0
        self._broken_at: float | None = None
        self._pause_secs = _FIRST_PAUSE_SECS / 2
        self._hopeless = False
        self._tuples = self._most_blamed = 0

    def failed(
        self, now: float, values: str, *, is_retry: bool, outage: bool, raised: bool
    ) -> None:
        """A retry that fails again is no news: bad tuples alone are left once the good are done."""
        if is_retry and not outage and not self.failing:
            return
        if not self.length:
            self._began_at = self._renewed_at = now
        self.length += 1
        self._tuples += not is_retry
        self._last_at = now
        self._outage |= outage
        if len(self._inputs) < FAILING_AFTER // 2:
            self._inputs.add(values)
        if outage or not raised:
            self._broken_at, self._most_blamed = None, 0
        elif self._broken_at is None:
            self._broken_at = now
        self._hopeless = (
            self._broken_at is not None and now - self._broken_at >= HOPELESS_AFTER_SECS
        )

    @property
    def failing(self) -> bool:
        return self.length >= FAILING_AFTER and not self.blames_tuples

    @property
    def blames_tuples(self) -> bool:
        return 0 < self._tuples <= self._most_blamed

    def blame_tuples(self, successes: int) -> None:
        """Code that has worked for more tuples than these has probably met a run of bad ones.

        That holds until more of them fail than that, or one fails as in an outage.
        """
        self._most_blamed = min(successes, MAX_BAD_IN_A_ROW)

    @property
    def hopeless(self) -> bool:
        """It keeps raising what no outage would: a mistake in the code."""
        return self.failing and self._hopeless

    def unexplained_for(self, secs: float) -> bool:
        """It has failed everything for this long, with no sign of an outage."""
        return self.failing and not self._outage and self._last_at - self._began_at >= secs

    def next_pause(self) -> float:
        self._pause_secs = min(self._pause_secs * 2, _LONGEST_PAUSE_SECS)
        # A mistake is reported soon, so it is not waited for as long as an outage.
        return self._pause_secs if self._broken_at is None else min(self._pause_secs, 1.0)

    def take_renewal(self, now: float) -> bool:
        """Whether to initialize the task afresh now. One bad tuple, over and over, is no reason."""
        varied = self._outage or len(self._inputs) >= FAILING_AFTER // 2
        if self.failing and varied and self._last_at - self._renewed_at >= RENEW_AFTER_SECS:
            self._renewed_at = now
            return True
        return False
