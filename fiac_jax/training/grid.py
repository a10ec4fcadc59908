"""A grid of settings times a list of seeds, sorted into groups that share a compilation."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.host.task import HostTask
from fiac_envs.make import COMMON_SETTINGS, build
from fiac_envs.task import Task
from fiac_jax.algorithms.agent import SYNONYMS, Agent
from fiac_jax.algorithms.presets import declared
from fiac_jax.algorithms.state import check
from fiac_jax.results.points import GridSpec, axes_of, grid_points, values_in
from fiac_jax.results.run import Point

MAX_MEMBERS = 10_000_000


class Grid:
    """What `train` trains. A member is one seed at one point of the grid.

    Every point reports its returns with the discount `score_gamma`, that of the agent as given.
    """

    def __init__(self, agent: Agent, env: Task, seeds: Any, spec: Any) -> None:
        check(agent, env)
        self.agent, self.env = agent.replace(), env
        self.seeds, self.spec = _seeds(seeds), _spec(spec)
        self.values = values_in(self.spec)
        self.shape = (*map(len, axes_of(self.spec).values()), len(self.seeds))
        checks.integer("seeds × grid points", np.prod(self.shape, dtype=float), high=MAX_MEMBERS)
        self._for_env = env_settings(self.values, [agent], env)
        self._envs: dict[tuple, Task] = {(): env}
        self.score_by(float(agent.reported_gamma))
        by_program = collections.defaultdict(list)
        for index, point in enumerate(self.points):
            leaves, structure = jax.tree.flatten(point)
            by_program[structure, *map(np.shape, leaves)].append(index)
        self.groups = list(by_program.values())
        for group in self.groups:
            check(*self.points[group[0]])
        self.batches = {self.points[i].agent.batch_in(self.points[i].env) for i, *_ in self.groups}

    def score_by(self, gamma: float | None) -> None:
        """Set the discount of reported returns. With None, each point has its own."""
        self.score_gamma = gamma
        self.points = [self._point(settings) for settings in grid_points(self.spec)]

    def check_effects(self) -> None:
        """Refuse a setting whose values would all give the same result, or a misleading one."""
        if "score_gamma" in self.values:
            raise InputError("score_gamma cannot be in a grid: its scores could not be compared")
        if len(self.values.get("lam", ())) > 1 and all(
            a.rollout_in(e) == 1 for a, e in self.points
        ):
            raise InputError(
                "lam has no effect with rollout=1, so a grid over it would show nothing"
            )
        if "critic_rate_ratio" in self.values and "critic_learning_rate" in self.values:
            raise InputError("critic_rate_ratio has no effect unless critic_learning_rate is None")
        for env in self._envs.values():
            env.check_time_limit()
        if self._for_env:
            self.points[0].env.check_code()
        for name in self._for_env:
            if self._has_no_effect(name):
                raise InputError(f"{name} has no effect on {self.env.name} with these settings")

    def arrange(self, by_group: list[np.ndarray]) -> np.ndarray:
        """Join each group's `[members]` into `[*grid, seed]`."""
        order = np.argsort(np.concatenate(self.groups))
        return np.concatenate(by_group).reshape(len(self.points), -1)[order].reshape(self.shape)

    def _has_no_effect(self, name: str) -> bool:
        """Whether some points differ in one setting alone, and all such have equal tasks."""
        rows: dict[frozenset, dict[Any, Task]] = collections.defaultdict(dict)
        for settings, point in zip(grid_points(self.spec), self.points, strict=True):
            value = settings.pop(name, None)
            rows[frozenset(settings.items())][value] = point.env
        envs = [[*row.values()] for row in rows.values() if len(row) > 1 and None not in row]
        return bool(envs) and all(_are_equal(row[0], env) for row in envs for env in row[1:])

    def _point(self, settings: dict[str, Any]) -> Point:
        for_env = {
            own: settings.pop(name) for name, own in self._for_env.items() if name in settings
        }
        key = tuple(for_env.items())
        if key not in self._envs:
            self._envs[key] = build(self.env, **for_env).replace(version=self.env.version)
        gamma = settings.get("gamma") if self.score_gamma is None else self.score_gamma
        return Point(self.agent.replace(**settings | {"score_gamma": gamma}), self._envs[key])


def env_settings(names: Iterable[str], agents: Sequence[Agent], env: Task) -> dict[str, str]:
    """Which of `names` are the environment's, and what it calls each. The rest are the agents'."""
    of_env = {*COMMON_SETTINGS, *env.settings}
    of_agents = {word: path for agent in agents for word, path in agent.keywords.items()}
    built_in = {"window", *(name for agent in agents for name in declared(agent))}
    owners = " or ".join([*(agent.preset for agent in agents), env.name])
    found = {}
    for name in names:
        valid = [*of_agents, *of_env, *(f"env.{word}" for word in of_env)]
        valid = [word for word in valid if ("." in word) == ("." in str(name))]
        checks.known(f"setting of {owners}", name, valid, SYNONYMS)
        if name not in of_agents:
            found[name] = name.removeprefix("env.")
        elif name in of_env and name not in built_in:
            path = ".".join(of_agents[name])
            raise InputError(f"{name} is ambiguous: say {path} or env.{name}")
    return found


def _are_equal(first: Task, second: Task) -> bool:
    (ours, structure), (theirs, other) = jax.tree.flatten(first), jax.tree.flatten(second)
    if isinstance(first, HostTask) and first.maker != getattr(second, "maker", None):
        return False
    return len({structure, other}) == 1 and all(map(np.array_equal, ours, theirs))


def _seeds(seeds: Any) -> list[int]:
    if isinstance(seeds, str) or np.ndim(seeds) == 0:
        return list(range(checks.integer("seeds", seeds, high=MAX_MEMBERS)))
    return _distinct("seeds", [int(checks.seed("a seed", seed)) for seed in seeds])


def _spec(grid: Any) -> GridSpec:
    if isinstance(grid, Mapping | None):
        return {
            name: _distinct(f"grid[{name!r}]", _values(name, x)) for name, x in (grid or {}).items()
        }
    points = list(grid) if isinstance(grid, Iterable) else []
    if not (points and all(isinstance(point, Mapping) for point in points)):
        raise InputError(
            "grid must be a dict from a setting to its values, or a list of dicts of settings, "
            f"not {checks.short(grid)}"
        )
    return [{name: _values(name, [x])[0] for name, x in point.items()} for point in points]


def _values(name: str, values: Any) -> list[Any]:
    if name in ("seed", "step", "point"):
        raise InputError(f"{name} is a dimension of a run: for the environment's, say env.{name}")
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"grid[{name!r}] must be a list of values, not {checks.short(values)}")
    plain = [x.item() if getattr(x, "size", 0) == 1 else x for x in values]
    if not all(isinstance(value, int | float | str) for value in plain):
        raise InputError(f"grid[{name!r}] may hold only numbers, booleans and names")
    return plain


def _distinct(name: str, values: list[Any]) -> list[Any]:
    if not values:
        raise InputError(f"{name} is empty")
    if len(set(values)) < len(values):
        repeated = next(value for value in values if values.count(value) > 1)
        raise InputError(f"{name} repeats {repeated!r}")
    return values
