"""A run in progress: what it trains, how far it has come, and its saved form."""

import atexit
import functools
import itertools
import time
import warnings
from concurrent.futures import Executor
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.host.task import HostTask
from fiac_envs.probes import Probe
from fiac_jax.algorithms import own_parts
from fiac_jax.algorithms.model import Model
from fiac_jax.results import behaviour, storage
from fiac_jax.results.descriptions import describe_agent, describe_env, differences
from fiac_jax.results.metrics import Log
from fiac_jax.results.run import Run, Timing
from fiac_jax.results.storage import Saved
from fiac_jax.training import placement
from fiac_jax.training.evaluations import Best
from fiac_jax.training.grid import Grid
from fiac_jax.training.group import Group
from fiac_jax.training.host_group import HostGroup
from fiac_jax.training.log_points import Budget
from fiac_jax.training.restoring import as_run, saved_best, saved_log, saved_snapshot
from fiac_jax.training.start import carried


class Trainer:
    """Building one checks the whole request. Nothing is compiled until `start`."""

    def __init__(
        self, grid: Grid, steps: Any, log_points: Any, evaluate: Any = None, start: Any = None
    ) -> None:
        started = time.perf_counter()
        grid.check_effects()
        self.grid, self.log_points = grid, checks.integer("log_points", log_points)
        self.budget = Budget.of(steps, self.log_points, max(grid.batches))
        self.episodes = (
            None if evaluate is None else checks.integer("evaluate", evaluate, low=0) or None
        )
        self.best: dict[int, Best] = {}  # by group, once there has been an evaluation
        self._played: list[tuple[dict[str, np.ndarray], Model]] = []  # by group, at this log point
        self.done = 0  # the part of the budget that is spent
        self.log = Log()
        self.is_on_host = isinstance(grid.env, HostTask)
        kind = HostGroup if self.is_on_host else Group
        self.groups = [kind(x, grid.seeds, self.budget.intervals) for x in self._points_by_group()]
        self._start = None
        if start is not None:
            for group, points in zip(self.groups, self._points_by_group(), strict=True):
                group.carried = carried(start, points, grid.seeds, group.state_shapes.model)
            arrays = storage.flatten("start", [group.carried for group in self.groups])
            self._start = f"weights with checksum {storage.checksum_of({}, arrays)}"
        with placement.together():
            placement.check_fits([g.footprint for g in self.groups], [g.size for g in self.groups])
        self.timing = Timing(compile_s=time.perf_counter() - started, train_s=0.0)  # Tracing.

    @property
    def label(self) -> str:
        return f"{self.grid.agent.preset} on {self.grid.env.name}"

    def start(self, saved: Saved | None) -> list[int]:
        """Take over from `saved` if given, compile, and return the log points to come."""
        if saved:
            self._take_over(saved)
        for index, (group, points) in enumerate(
            zip(self.groups, self._points_by_group(), strict=True)
        ):
            group.lay_out(points, len(self.groups))
            if saved:
                group.restore(*saved_snapshot(saved, index, group), self.done)
                self.best |= saved_best(saved, index, group.state_shapes.model, group.size)
        if marks := self.budget.marks_after(self._last_mark, max(self.grid.batches)):
            self._compile()
        return marks

    def advance_to(self, stops: list[int], are_log_points: bool, pool: Executor) -> None:
        """Train up to each of `stops` in one call of each block, and evaluate at a log point."""
        solves = self._solves(stops if are_log_points else [])
        work = [g.advance_to(stops, x, pool) for g, x in zip(self.groups, solves, strict=True)]
        for task in (task for tasks in work for task in tasks):
            task.result()
        if self.episodes and are_log_points:
            self._played = [group.evaluate(self.episodes, pool) for group in self.groups]
        self.done = stops[-1]

    def log_at(self, marks: list[int], pool: Executor) -> None:
        """Record the metrics of the log points that the last `advance_to` reached."""
        solves = self._solves(marks)
        for row, (since, mark) in enumerate(itertools.pairwise([self._last_mark, *marks])):
            by_group = [
                group.metrics(row, mark // group.batch - since // group.batch, solved[row], pool)
                for group, solved in zip(self.groups, solves, strict=True)
            ]
            if self.episodes:
                by_group = [x | self._keep_best(i, x["diverged"]) for i, x in enumerate(by_group)]
            self.log.append(mark, self._joined(by_group))

    def saved(self) -> Saved:
        settings, arrays = behaviour.record(self._probes)
        arrays |= {f"metrics.{name}": np.stack(rows) for name, rows in self.log.rows.items()}
        for index, best in self.best.items():
            arrays |= storage.flatten(f"best{index}", best)
        for index, group in enumerate(self.groups):
            state, totals = group.snapshot()
            arrays |= storage.flatten(f"group{index}", state) | storage.flatten(
                f"totals{index}", totals
            )
        settings |= {
            "job": self._description,
            "budget": self.budget._asdict(),
            "done": self.done,
            "groups": self.grid.groups,
            "marks": self.log.marks,
            "metrics": list(self.log.rows),
            "mixes_discounts": self.grid.score_gamma is None,
            "timing": self.timing._asdict(),
        }
        return Saved("run", settings, arrays)

    def finish(self) -> Run:
        return as_run(
            self.grid, self.log, self.timing, [x.finish() for x in self.groups], self.best
        )

    def so_far(self) -> Run:
        return as_run(
            self.grid, self.log, self.timing, [x.models() for x in self.groups], self.best
        )

    def close(self) -> None:
        for group in self.groups:
            group.close()

    def _keep_best(self, index: int, diverged: np.ndarray) -> dict[str, np.ndarray]:
        metrics, models = self._played[index]
        score = np.where(diverged, np.nan, metrics["eval_return"])
        earlier = self.best.get(index) or Best(np.full(len(score), -np.inf, np.float32), models)
        self.best[index] = earlier.updated(score, models)
        return metrics

    def _solves(self, marks: list[int]) -> list[list[bool]]:
        intervals = list(itertools.pairwise([self._last_mark, *marks]))
        return [
            [group.solves_at(since, mark, mark == self.budget.steps) for since, mark in intervals]
            for group in self.groups
        ]

    @property
    def _last_mark(self) -> int:
        return self.log.marks[-1] if self.log.marks else 0

    @functools.cached_property
    def _probes(self) -> dict[str, Probe]:
        agent, env = self.grid.agent, self.grid.env
        return own_parts.probes(agent, env) | behaviour.env_probes(env)

    @functools.cached_property
    def _description(self) -> dict[str, Any]:
        spec = self.grid.spec
        return {
            "agent": describe_agent(self.grid.agent),
            "env": describe_env(self.grid.env),
            "seeds": self.grid.seeds,
            # Pairs keep their order in JSON.
            "grid": [[*pair] for pair in spec.items()] if isinstance(spec, dict) else [],
            "points": spec if isinstance(spec, list) else None,
            "evaluate": self.episodes,
            "start": self._start,
            "log_points": self.log_points,
        }

    def _points_by_group(self) -> list[list[Any]]:
        return [[self.grid.points[i] for i in group] for group in self.grid.groups]

    def _take_over(self, saved: Saved) -> None:
        budget = Budget(**saved.settings["budget"])
        changed = differences(saved.settings["job"], self._description)
        changed = changed or behaviour.changes(saved, self._probes, to_train=True)
        if self.budget.steps < budget.steps:
            changed.append(
                f"steps was {budget.steps} and is now {self.budget.steps}; it can only grow"
            )
        if changed:
            raise InputError(
                f"the checkpoint holds a different run: {'; '.join(changed)}. "
                "Use another folder, or the saved settings"
            )
        if unchecked := self._probes.keys() - saved.settings["probes"].keys():
            parts = " and ".join(sorted(unchecked))
            message = f"this save is too old to tell whether the code of your {parts} has changed"
            warnings.warn(message, stacklevel=4)
        self.budget = budget._replace(steps=self.budget.steps)
        self.done, self.timing = saved.settings["done"], Timing(**saved.settings["timing"])
        self.log = saved_log(self.grid, saved)

    def _compile(self) -> None:
        started = time.perf_counter()
        # XLA cannot be interrupted. Unlike an executor, this pool lets Ctrl-C pass without waiting.
        with ThreadPool(len(placement.threads())) as pool:
            atexit.register(pool.join)  # Python would abort if it shut down under a compilation.
            for task in [x for group in self.groups for x in group.compile(pool, self.done == 0)]:
                while not task.ready():
                    task.wait(0.1)  # A signal that reaches another thread wakes no endless wait.
                task.get()
            atexit.unregister(pool.join)
        spent = self.timing.compile_s + time.perf_counter() - started
        self.timing = self.timing._replace(compile_s=spent)

    def _joined(self, by_group: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """A part's own metric is NaN at the points of the grid that do not log it."""
        absent = [np.full(group.size, np.nan) for group in self.groups]
        return {
            name: self.grid.arrange([x.get(name, y) for x, y in zip(by_group, absent, strict=True)])
            for name in dict.fromkeys(name for metrics in by_group for name in metrics)
        }
