"""The result of training."""

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.task import Task
from fiac_jax.algorithms.agent import Agent
from fiac_jax.algorithms.model import Model
from fiac_jax.core.arrays import take
from fiac_jax.networks.network import has_memory
from fiac_jax.results.metrics import DISCOUNTED, LOWER_IS_BETTER, is_of_episodes
from fiac_jax.results.points import GridSpec, grid_points, index_of, places, position
from fiac_jax.results.policy import Policy

if TYPE_CHECKING:
    import xarray as xr

FINAL_SHARE = 0.05


class Timing(NamedTuple):
    """Wall-clock seconds, summed over every call that worked on the run."""

    compile_s: float
    train_s: float


class Point(NamedTuple):
    """One combination of a grid's values."""

    agent: Agent
    env: Task


@dataclasses.dataclass(repr=False, eq=False)
class Run:
    """What `train` returns. A member is one seed at one point of the grid.

    Attributes:
        agent, env, grid, seeds: what was trained.
        metrics: an `xarray.Dataset` over `(*grid, seed, step)`.
        timing: `compile_s` and `train_s`.
    """

    agent: Agent
    env: Task
    grid: GridSpec
    seeds: list[int]
    metrics: "xr.Dataset"
    timing: Timing
    _points: list[Point]
    _groups: list[list[int]]  # the points whose models have one shape
    _models: list[Model]  # for each group, `[points × seeds, ...]`
    _best: list[Any]  # likewise a score and a model, or nothing without `evaluate`

    def __repr__(self) -> str:
        return f"<Run of {self.agent.preset} on {self.env.name}: {dict(self.metrics.sizes)}>"

    @property
    def steps_per_second(self) -> float:
        """Simulated steps of all members together, for each second of training."""
        members = len(self._points) * len(self.seeds)
        return members * float(self.metrics["step"][-1]) / self.timing.train_s

    @property
    def score_gamma(self) -> float | None:
        """The one discount of every reported return. None for a grid over γ saved in format 1."""
        return self.metrics["discounted_return"].attrs.get("gamma")

    def metric(self, name: str | None = None) -> "xr.DataArray":
        """One metric: by default `exact_return` where there is one, and else `episode_return`."""
        if name is None:
            name = "exact_return" if "exact_return" in self.metrics else "episode_return"
        if name == "exact_return" and name not in self.metrics:
            if has_memory(self.agent.network):
                raise InputError("exact_return needs a policy of the state, and this has memory")
            raise InputError(f"exact_return needs a finite MDP, and {self.env.name} is not one")
        return self.metrics[checks.known("metric", name, list(map(str, self.metrics)))]

    def final(self, metric: str | None = None) -> "xr.DataArray":
        """Each member's mean over the log points in the last 5% of the run: `[*grid, seed]`.

        For a metric of episodes, it is the mean over all the episodes that ended there.
        """
        values = self.metric(metric)
        is_late = values["step"] > (1 - FINAL_SHARE) * values["step"][-1]
        late = values.isel(step=is_late)
        mean = late.mean("step", keep_attrs=True)
        if not is_of_episodes(str(values.name)) or "episodes" not in self.metrics:
            return mean
        episodes = self.metrics["episodes"].isel(step=is_late)
        pooled = (late * episodes).sum("step") / episodes.where(late.notnull()).sum("step")
        # A diverged seed stays infinite, and a save of format 1 has no counts to pool by.
        return mean.copy(
            data=pooled.where(np.isfinite(mean) & episodes.notnull().all("step"), mean)
        )

    def ranking(self, metric: str | None = None) -> "xr.DataArray":
        """The final IQM at each point of the grid, negated for a loss, so that higher is better."""
        from fiac_jax.results.statistics import iqm

        if self.score_gamma is None:
            if metric in DISCOUNTED:
                raise InputError(f"each point's {metric} has its own discount: use episode_return")
            metric = metric or "episode_return"
        final = self.final(metric).astype(float)
        return iqm(-final if metric in LOWER_IS_BETTER else final)["iqm"].rename(final.name)

    def best(self, metric: str | None = None) -> dict[str, Any]:
        """The point of the grid with the best final IQM: lowest for a loss, otherwise highest.

        Its score is flattered by having been picked, so confirm it on fresh seeds.
        """
        scores = self.ranking(metric)
        if not np.isfinite(scores).any():
            raise InputError(
                f"no setting has a final {scores.name}: all diverged, or no episode ended"
            )
        return grid_points(self.grid)[np.nanargmax(scores)]

    def sel(self, **settings: Any) -> "Run":
        """One point of the grid, as a run with no grid: `run.sel(**run.best())`."""
        point, seeds = index_of(self.grid, settings), np.arange(len(self.seeds))
        metrics = self.metrics.sel(places(self.grid)[point], drop=True)
        if "policy_entropy" in metrics:
            metrics = metrics.rename(policy_entropy="entropy")
        models, best = (
            [self._pick(x, point, seeds)] if x else [] for x in (self._models, self._best)
        )
        chosen = self._points[point]
        return Run(*chosen, {}, self.seeds, metrics, self.timing, [chosen], [[0]], models, best)

    def member(self, seed: int | None = None, **settings: Any) -> tuple[Agent, Task, Model]:
        """The agent, environment and final model of one seed at one point of the grid."""
        point, index = index_of(self.grid, settings), position("seed", seed, self.seeds)
        return *self._points[point], self._pick(self._models, point, index)

    def policy(self, seed: int | None = None, *, at: str = "final", **settings: Any) -> Policy:
        """The policy of one seed.

        Args:
            seed: which seed, if there are several.
            at: `"final"`, or `"best"` for the log point with the highest `eval_return`.
            **settings: a value for each setting in the grid. For a list, `point=` will do.
        """
        point, index = index_of(self.grid, settings), position("seed", seed, self.seeds)
        if checks.known("moment", at, ("final", "best")) == "final":
            model = self._pick(self._models, point, index)
            has_diverged = self.metrics["diverged"].values[..., index, -1].ravel()[point]
        elif self._best:
            score, model = self._pick(self._best, point, index)
            has_diverged = not np.isfinite(score)
        else:
            raise InputError('at="best" needs a run that was trained with evaluate=')
        policy = Policy.of(*self._points[point], model)
        return dataclasses.replace(policy, diverged=True) if has_diverged else policy

    def _pick(self, by_group: list[Any], point: int, seed_index: Any) -> Any:
        group = next(i for i, points in enumerate(self._groups) if point in points)
        member = self._groups[group].index(point) * len(self.seeds) + seed_index
        return jax.tree.map(np.array, take(by_group[group], member))


def shared_metric(runs: Collection[Run], metric: str | None) -> str:
    """`metric`, or the default one, as long as these runs can be compared by it."""
    discounts = {run.score_gamma for run in runs}
    are_alike = len(discounts) == 1 and None not in discounts
    if metric in DISCOUNTED and not are_alike:
        raise InputError(
            f"these runs report {metric} with different discounts, so they cannot be compared: "
            'use "episode_return", or give the agents the same score_gamma'
        )
    are_exact = are_alike and all("exact_return" in run.metrics for run in runs)
    return metric or ("exact_return" if are_exact else "episode_return")
