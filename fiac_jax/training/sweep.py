"""A grid of settings times a list of seeds, sorted into groups that share a compilation."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.env import Env
from fiac_envs.make import make_env
from fiac_jax.agents.agent import Agent
from fiac_jax.agents.learner import check
from fiac_jax.agents.settings import Settings, configure, setting_names

MAX_MEMBERS = 10_000_000


class Point(NamedTuple):
    """One combination of the grid's values."""

    agent: Agent
    env: Env


class Sweep:
    """What `train` trains. A member is one seed at one point of the grid."""

    def __init__(self, agent: Agent, env: Env, seeds: Any, grid: Any) -> None:
        check(agent, env)
        self.agent, self.env = agent, env
        self.seeds, self.grid = _seeds(seeds), _grid(grid)
        self.shape = (*map(len, self.grid.values()), len(self.seeds))
        checks.integer("seeds × grid points", np.prod(self.shape, dtype=float), high=MAX_MEMBERS)
        self._envs: dict[tuple, Env] = {}
        self.points = [self._point(settings) for settings in grid_points(self.grid)]
        by_program: dict[Any, list[int]] = {}
        for index, point in enumerate(self.points):
            leaves, structure = jax.tree.flatten(point)
            by_program.setdefault((structure, *map(np.shape, leaves)), []).append(index)
        self.groups = list(by_program.values())
        for group in self.groups:
            check(*self.points[group[0]])
        if len(self.grid.get("lam", ())) > 1 and all(a.rollout_in(e) == 1 for a, e in self.points):
            raise InputError(
                "lam has no effect with rollout=1, so a grid over it would show nothing"
            )

    def locate(self, seed: int | None, settings: Mapping[str, Any]) -> tuple[Point, int, int]:
        """Find a member: its point, its group, and its place among that group's members."""
        for name in settings:
            checks.known("setting of the grid", name, self.grid)
        axes = {**self.grid, "seed": self.seeds}
        chosen = {**settings, "seed": seed}
        *place, seed_index = (_index(name, chosen.get(name), axes[name]) for name in axes)
        point = int(np.ravel_multi_index(place, self.shape[:-1])) if place else 0
        group = next(i for i, points in enumerate(self.groups) if point in points)
        member = self.groups[group].index(point) * len(self.seeds) + seed_index
        return self.points[point], group, member

    def arrange(self, by_group: list[np.ndarray]) -> np.ndarray:
        """Join each group's `[members]` into `[*grid, seed]`."""
        order = np.argsort(np.concatenate(self.groups))
        return np.concatenate(by_group).reshape(len(self.points), -1)[order].reshape(self.shape)

    def _point(self, settings: dict[str, Any]) -> Point:
        for_env = {k: v for k, v in settings.items() if k not in Settings.__annotations__}
        key = tuple(for_env.items())
        if key not in self._envs:
            self._envs[key] = env_with(self.env, for_env, self.agent)
        for_agent = {k: v for k, v in settings.items() if k not in for_env}
        return Point(configure(self.agent, **for_agent), self._envs[key])


def grid_points(grid: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    """Every combination of the grid's values, the last setting varying fastest."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def env_with(env: Any, settings: dict[str, Any], agent: Agent) -> Env:
    """`make_env` for settings that are not the agent's, though they may be misspellings of them."""
    try:
        return make_env(env, **settings)
    except InputError as error:
        misspelt = checks.nearest(settings.keys() - {"reward_noise"}, setting_names(agent))
        hint = f" (or is it the agent's {' or '.join(misspelt)}?)" if misspelt else ""
        raise InputError(f"{error}{hint}") from error


def _seeds(seeds: Any) -> list[int]:
    if isinstance(seeds, str) or np.ndim(seeds) == 0:
        return list(range(checks.integer("seeds", seeds, high=MAX_MEMBERS)))
    return _distinct("seeds", [int(checks.seed("a seed", seed)) for seed in seeds])


def _grid(grid: Any) -> dict[str, list[Any]]:
    if not isinstance(grid, Mapping | None):
        raise InputError(f"grid must be a dict from a setting to its values, not {grid!r:.60}")
    axes = {}
    for name, values in (grid or {}).items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(f"grid[{name!r}] must be a list of values, not {values!r:.60}")
        plain = [value.item() if hasattr(value, "item") else value for value in values]
        if not all(isinstance(value, int | float | str) for value in plain):
            raise InputError(f"grid[{name!r}] may hold only numbers, booleans and names")
        axes[name] = _distinct(f"grid[{name!r}]", plain)
    return axes


def _distinct(name: str, values: list[Any]) -> list[Any]:
    if not values:
        raise InputError(f"{name} is empty")
    if len(set(values)) < len(values):
        repeated = next(value for value in values if values.count(value) > 1)
        raise InputError(f"{name} repeats {repeated!r}")
    return values


def _index(name: str, value: Any, values: list[Any]) -> int:
    if value is None and len(values) == 1:
        return 0
    if value not in values:
        problem = f"say which {name}" if value is None else f"this run has no {name}={value}"
        raise InputError(f"{problem}: it holds {values!r:.200}")
    return values.index(value)
