"""A run in progress: what it trains, how far it has come, and its saved form."""

import time
from typing import Any, NamedTuple

import numpy as np

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.training import placement, storage
from fiac_jax.training.budget import Budget
from fiac_jax.training.cohort import Cohort
from fiac_jax.training.descriptions import describe_agent, describe_env, differences
from fiac_jax.training.metrics import DESCRIPTIONS, Log
from fiac_jax.training.storage import Saved
from fiac_jax.training.sweep import Sweep


class Timing(NamedTuple):
    """Wall-clock seconds, summed over every call that worked on the run."""

    compile_s: float
    train_s: float


class Job:
    def __init__(self, sweep: Sweep, steps: Any, log_points: Any) -> None:
        self.sweep = sweep
        self.log_points = checks.integer("log_points", log_points)
        self.largest_batch = max(agent.batch_in(env) for agent, env in sweep.points)
        self.budget = Budget.of(steps, self.log_points, self.largest_batch)
        self.done = 0  # the part of the budget that is spent
        self.log = Log(sweep)
        started = time.perf_counter()
        self.cohorts = [Cohort([sweep.points[i] for i in g], sweep.seeds) for g in sweep.groups]
        with placement.together():
            placement.check_fits(
                [c.footprint for c in self.cohorts], [c.size for c in self.cohorts]
            )
        for cohort in self.cohorts:
            cohort.lay_out(len(self.cohorts))
        self.timing = Timing(compile_s=time.perf_counter() - started, train_s=0.0)  # Tracing.

    @property
    def label(self) -> str:
        return f"{self.sweep.agent.preset} on {self.sweep.env.name}"

    def marks_to_come(self) -> list[int]:
        return self.budget.marks_after(self.last_mark, self.largest_batch)

    def saved(self) -> Saved:
        arrays = {f"metrics.{name}": np.stack(rows) for name, rows in self.log.rows.items()}
        for group, cohort in enumerate(self.cohorts):
            state, tally = cohort.snapshot()
            arrays |= storage.flatten(f"group{group}", state) | {f"tally{group}": tally}
        progress = {
            "budget": self.budget._asdict(),
            "done": self.done,
            "marks": self.log.marks,
            "timing": self.timing._asdict(),
        }
        return Saved("run", {"job": self._description(), **progress}, arrays)

    def resume(self, saved: Saved) -> None:
        """Take over a saved run's progress, if it is this job."""
        budget = Budget(**saved.settings["budget"])
        changed = differences(saved.settings["job"], self._description())
        if self.budget.steps < budget.steps:
            changed.append(
                f"steps was {budget.steps} and is now {self.budget.steps}; it can only grow"
            )
        if changed:
            raise InputError(
                f"the checkpoint holds a different run: {'; '.join(changed)}. "
                "Use another folder, or the saved settings"
            )
        self.budget = budget._replace(steps=self.budget.steps)
        self.done, self.timing = saved.settings["done"], Timing(**saved.settings["timing"])
        self.log = saved_log(self.sweep, saved)
        for group, cohort in enumerate(self.cohorts):
            state = storage.unflatten(f"group{group}", cohort.state_shapes, saved, (cohort.size,))
            cohort.restore((state, saved.arrays[f"tally{group}"]), self.done)

    @property
    def last_mark(self) -> int:
        return self.log.marks[-1] if self.log.marks else 0

    def _description(self) -> dict[str, Any]:
        return {
            "agent": describe_agent(self.sweep.agent),
            "env": describe_env(self.sweep.env),
            "seeds": self.sweep.seeds,
            "grid": [[name, values] for name, values in self.sweep.grid.items()],
            "log_points": self.log_points,
        }


def saved_log(sweep: Sweep, saved: Saved) -> Log:
    log = Log(sweep)
    log.marks = saved.settings["marks"]
    stored = {name: saved.arrays.get(f"metrics.{name}") for name in DESCRIPTIONS}
    log.rows = {name: list(rows) for name, rows in stored.items() if rows is not None}
    return log
