"""Says in a few words how a topology or the cluster is doing, and what to do about it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pystorm.cluster.views import ClusterView, State, TopologySummary
from pystorm.ui.display import duration, plural

RECENT_SECS = 300
_TONES = ("bad", "warn", "plain", "good")
"""The worst first."""


@dataclass(frozen=True)
class Verdict:
    tone: str
    sign: str
    """It says what the colour says, for those who see none."""
    title: str
    advice: str = ""
    cause: str = ""

    @property
    def needs_attention(self) -> bool:
        return self.tone in ("bad", "warn")


STATES = {
    State.BUSY: Verdict("busy", "●", "busy"),
    State.IDLE: Verdict("good", "○", "idle"),
    State.BACKPRESSURED: Verdict("warn", "▲", "backpressured"),
    State.STALLED: Verdict("bad", "■", "stalled"),
    State.FAILING: Verdict("bad", "✕", "failing"),
    State.UNKNOWN: Verdict("plain", "?", "no report"),
}
_HEALTHS = {
    "ok": Verdict("good", "✓", "Healthy"),
    "backpressured": Verdict("warn", "▲", "Backpressured"),
    "failing": Verdict(
        "bad",
        "✕",
        "Failing",
        "Fix the cause. It recovers by itself, or ship new code with pystorm jar --replace.",
    ),
    "stalled": Verdict(
        "bad", "■", "Stalled", "It goes on by itself once what it waits for is there."
    ),
    "crash-looping": Verdict(
        "bad",
        "✕",
        "Crash-looping",
        "Read the workers' logs, and ship a fix with pystorm jar --replace.",
    ),
    "halted": Verdict(
        "bad", "■", "Halted", "Its state is kept. Fix the cause, and then activate it."
    ),
    "unknown": Verdict(
        "warn",
        "?",
        "No report",
        "Its workers are starting, or down. Check them and their supervisors.",
    ),
}
_STATUSES = {
    "INACTIVE": Verdict("plain", "‖", "Paused", "Its spouts emit nothing until it is activated."),
    "REBALANCING": Verdict("plain", "↻", "Rebalancing", "It drains, and then starts again."),
    "REPLACING": Verdict("plain", "↻", "Upgrading", "It hands its state over to a new version."),
    "KILLED": Verdict("plain", "■", "Stopping", "It has been killed, and drains."),
    "FINISHED": Verdict("good", "✓", "Finished", "It has reached the end of its input."),
}
_SILENT = Verdict(
    "warn",
    "?",
    "Worker down",
    "The figures of a worker that does not report are old. Check it and its supervisor.",
)
_ERRORS = Verdict(
    "warn", "!", "Raising errors", "Tuples that fail are retried, and then kept as dead letters."
)
_LETTERS = Verdict("warn", "!", "Leaving dead letters", "Each one says why it was set aside.")


def of_summary(summary: TopologySummary, now: float) -> Verdict:
    error = summary.last_error
    verdict = replace(_HEALTHS.get(summary.health, _HEALTHS["unknown"]), cause=summary.cause)
    if verdict.tone == "bad":
        return verdict
    if summary.status in _STATUSES:
        return _STATUSES[summary.status]
    if summary.old and summary.health != "unknown":
        return replace(_SILENT, cause=summary.cause)
    if summary.health == "ok" and error and now - error.last_at < RECENT_SECS:
        ago = duration(round(max(now - error.last_at, 1)))
        return replace(_ERRORS, cause=f"{error.component!r}, {ago} ago: {error.error}")
    if summary.health == "ok" and summary.recent_letters:
        letters = plural(summary.recent_letters, "dead letter")
        return replace(_LETTERS, cause=f"{letters} in the last ten minutes.")
    return verdict


def of_cluster(cluster: ClusterView, topologies: Sequence[Verdict]) -> Verdict:
    if not cluster.supervisors:
        return Verdict("bad", "✕", "No supervisor is running", "Start one: pystorm supervisor")
    if not topologies:
        return Verdict(
            "plain", "○", "Ready, with no topologies", "Start one: pystorm jar FILE NAME"
        )
    if troubled := sorted((each for each in topologies if each.needs_attention), key=rank):
        of_all = plural(len(topologies), "topology", "topologies")
        title = f"{len(troubled)} of {of_all} need{'s' * (len(troubled) == 1)} attention"
        return Verdict(troubled[0].tone, troubled[0].sign, title)
    return Verdict("good", "✓", "All is well")


def rank(verdict: Verdict) -> int:
    return _TONES.index(verdict.tone)
