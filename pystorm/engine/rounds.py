"""When one generation's checkpoints start, and when each is complete. One runs at a time."""

from math import inf

from pystorm.engine.checkpoints import Kept, Part
from pystorm.topology.plan import Plan


class Rounds:
    def __init__(self, plan: Plan, generation: int, interval_secs: float) -> None:
        self._plan = plan
        self._interval_secs = interval_secs
        self._parts: dict[int, Part] | None = None
        self._next_at = -inf
        self._ended_rounds = 0
        self.generation = self.number = generation
        self.began_at = 0.0
        self.caught_up = False
        """Every bootstrap input has caught up, and all that it brought is processed."""

    @property
    def finished(self) -> bool:
        """The second checkpoint after the end shows that the output of the first is committed."""
        return self._ended_rounds >= 2

    @property
    def due_at(self) -> float:
        return self._next_at if self._parts is None and not self.finished else inf

    def hurry(self) -> None:
        self._next_at = -inf

    def begin(self, now: float) -> int:
        self._parts, self.began_at, self._next_at = {}, now, now + self._interval_secs
        self.number += 1
        return self.number

    def saved(self, task: int, part: Part) -> dict[str, Kept] | None:
        """Returns the checkpoint once it has every task's part."""
        plan, parts = self._plan, self._parts
        assert parts is not None
        parts[task] = part
        if len(parts) < len(plan.owners):
            return None
        self._parts = None
        if all(part.ended for part in parts.values()):
            self._ended_rounds += 1
            self.hurry()
        first = (task for id in plan.bootstrap_spouts for task in plan.components[id].tasks)
        self.caught_up |= all(parts[task].caught_up or parts[task].ended for task in first)
        return {
            id: Kept(each.keyed_by, [parts[task] for task in each.tasks], each.likeness)
            for id, each in plan.components.items()
        }
