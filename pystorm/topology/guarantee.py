"""Which of the two modes a topology runs in, and what it can promise there."""

from pystorm.topology.components import BATCH_HOOKS, Bolt, Component, Spout, StatefulBolt
from pystorm.topology.hooks import defines
from pystorm.topology.plan import Plan

EXACTLY_ONCE = "exactly-once"
AT_LEAST_ONCE = "at-least-once"


def need_of_checkpoints(template: Component, timed: bool) -> str | None:
    if isinstance(template, StatefulBolt):
        return "has state"
    if isinstance(template, Bolt) and defines(template, "commit"):
        return None if template.works_without_checkpoints else "commits"
    return "has event time" if timed else None


def weakness(template: Component) -> str:
    """Why checkpoints cannot make this component exact, if they cannot."""
    if isinstance(template, Spout):
        return "" if defines(template, "snapshot") else "has no snapshot and restore to rewind it"
    assert isinstance(template, Bolt)
    holds = template.acks_later or not template.auto_ack
    if holds and not any(defines(template, hook) for hook in BATCH_HOOKS):
        return "holds tuples, which are processed again after a crash"
    if isinstance(template, StatefulBolt) or defines(template, "commit"):
        return ""
    hooks = [hook for hook in ("process_tick", "end_of_input") if defines(template, hook)]
    return (
        f"defines {hooks[0]} and is no StatefulBolt, so a crash takes its memory" if hooks else ""
    )


def guarantee(plan: Plan) -> tuple[str, str]:
    """The guarantee, and the reason for it."""
    if not plan.checkpointed:
        return AT_LEAST_ONCE, (
            "It has no state, so failed tuples are replayed. For checkpoints, set "
            "topology.guarantee to exactly-once."
        )
    components = [plan.components[id] for id in plan.flow_order if id not in plan.transient]
    if weak := [f"{each.id!r} {each.weakness}." for each in components if each.weakness]:
        return AT_LEAST_ONCE, " ".join(weak)
    reason = "Every spout rewinds to the checkpoint that state and commits return to."
    last = [each for each in components if not each.is_spout and not plan.subscribers(each.id)]
    if plain := [repr(each.id) for each in last if not each.commits]:
        reason += f" What {', '.join(plain)} may do outside the topology can be repeated."
    return EXACTLY_ONCE, reason
