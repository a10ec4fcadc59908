"""The result of training."""

import dataclasses
import itertools
from collections.abc import Mapping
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
    grid: dict[str, list[Any]]
    seeds: list[int]
    metrics: "xr.Dataset"
    timing: Timing
    _points: list[Point]
    _groups: list[list[int]]  # the points whose models have one shape
    _models: list[Model]  # for each group, `[points × seeds, ...]`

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
        place = np.unravel_index(np.nanargmax(scores), scores.shape)
        return {name: values[i] for (name, values), i in zip(self.grid.items(), place, strict=True)}

    def member(self, seed: int | None = None, **settings: Any) -> tuple[Agent, Task, Model]:
        """The agent, environment and final model of one seed at one point of the grid."""
        *place, seed_index = self._place(seed, settings)
        point = int(np.ravel_multi_index(place, [*map(len, self.grid.values())])) if place else 0
        group = next(i for i, points in enumerate(self._groups) if point in points)
        member = self._groups[group].index(point) * len(self.seeds) + seed_index
        return *self._points[point], jax.tree.map(np.array, take(self._models[group], member))

    def policy(self, seed: int | None = None, **settings: Any) -> Policy:
        """The final policy of one seed. Name a value for each setting in the grid."""
        policy = Policy.of(*self.member(seed, **settings))
        has_diverged = self.metrics["diverged"][(*self._place(seed, settings), -1)]
        return dataclasses.replace(policy, diverged=True) if has_diverged else policy

    def _place(self, seed: int | None, settings: Mapping[str, Any]) -> list[int]:
        for name in settings:
            checks.known("setting of the grid", name, self.grid)
        axes, chosen = {**self.grid, "seed": self.seeds}, {**settings, "seed": seed}
        return [_index(name, chosen.get(name), values) for name, values in axes.items()]


def grid_points(grid: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    """Every combination of the grid's values, the last setting varying fastest."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _index(name: str, value: Any, values: list[Any]) -> int:
    if value is None and len(values) == 1:
        return 0
    if value not in values:
        problem = f"say which {name}" if value is None else f"this run has no {name}={value}"
        raise InputError(f"{problem}: it holds {checks.short(values, 200)}")
    return values.index(value)
