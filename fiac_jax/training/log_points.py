"""Where a budget of steps puts its log points."""

from typing import Any, NamedTuple

from fiac_envs import checks
from fiac_envs.checks import InputError

MAX_STEPS = 2**62
# An extension keeps the saved interval up to this many log points in all, and then widens it.
_MOST_WHEN_EXTENDED = 1000


class Budget(NamedTuple):
    """`steps` for each seed, with `intervals` log points in every `span` steps."""

    steps: int
    span: int
    intervals: int

    @classmethod
    def of(cls, steps: Any, log_points: int, batch: int) -> "Budget":
        """Spread `log_points` over `steps`, at most one for each update of `batch` steps."""
        steps = checks.integer("steps", steps, high=MAX_STEPS)
        if steps < batch:
            raise InputError(
                f"steps={steps:,} is less than one update of rollout × num_envs = {batch:,}"
            )
        return cls(steps, steps, min(log_points, steps // batch))

    def marks_after(self, last: int, batch: int) -> list[int]:
        """The log points after `last`, each at least one update of `batch` after the one before."""
        count = self.steps * self.intervals // self.span
        every = -(-count // max(_MOST_WHEN_EXTENDED, 10 * self.intervals))
        marks = [last]
        regular = (i * self.span // self.intervals for i in range(every, count + 1, every))
        for mark in (*regular, self.steps):
            if mark // batch > marks[-1] // batch:
                marks.append(mark)
        # A grid's smaller batches may still fit updates into what is left of the budget.
        return [*marks[1:-1], self.steps] if len(marks) > 1 else []
