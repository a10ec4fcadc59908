"""Fine-tuning: what each member takes over from an earlier run, or from a policy."""

import functools
from typing import Any

import jax
import numpy as np

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.algorithms.model import Model
from fiac_jax.results import storage
from fiac_jax.results.points import grid_points, places
from fiac_jax.results.policy import Policy
from fiac_jax.results.run import Point, Run

Carried = dict[str, np.ndarray]  # some of a model's arrays, by their paths

_ACTING = {"the actor": "params.actor", "the observations' normaliser": "normalizer"}
# The critic's outputs are in the units that the scales hold, so the two go together.
_LEARNING = {
    "the critic": "params.critic",
    "normalize_returns": "scales.mean_squares",
    "the returns' normaliser": "scales.steps",
}


def carried(start: Any, points: list[Point], seeds: list[int], shapes: Model) -> Carried:
    """The arrays `[members, ...]` that replace those of fresh models of these `shapes`."""
    if not isinstance(start, Run | Policy):
        raise InputError(
            f"start must be a Run or a Policy, not {checks.short(start)}: "
            "open a saved one with load_run or load_policy"
        )
    models = [_source(start, point, seed) for point in points for seed in seeds]
    parts = _ACTING if isinstance(start, Policy) else _ACTING | _LEARNING
    members = [_fitting(model, shapes, parts) for model in models]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *members)


def with_carried(model: Model, arrays: Carried) -> Model:
    return jax.tree.map_with_path(
        lambda path, x: arrays.get(storage.name_of("model", path), x), model
    )


def _source(start: Run | Policy, point: Point, seed: int) -> Model:
    if isinstance(start, Policy):
        has_diverged, model = start.diverged, start.model
    else:
        if len(start.seeds) > 1 and seed not in start.seeds:
            raise InputError(
                f"start has no seed {seed}, only {checks.short(start.seeds)}: use those seeds, "
                "or start every seed from one of its policies"
            )
        place = {"seed": seed if seed in start.seeds else start.seeds[0]} | _place(start, point)
        has_diverged = bool(start.metrics["diverged"].sel(place)[-1])
        model = start.member(**place)[2]
    if has_diverged:
        raise InputError(f"seed {seed} would start from a policy that has diverged")
    return model


def _place(start: Run, point: Point) -> dict[str, Any]:
    """The point of the earlier grid that has the values that `point` has."""

    def value(name: str) -> Any:
        if path := point.agent.keywords.get(name):
            found = functools.reduce(getattr, path, point.agent)
            return getattr(found, "states", None) if name == "window" else found
        own = name.removeprefix("env.")
        return getattr(
            point.env, own, (point.env.recipe.params if point.env.recipe else {}).get(own)
        )

    candidates = grid_points(start.grid)
    for settings, place in zip(candidates, places(start.grid), strict=True):
        if len(candidates) == 1 or all(value(name) == x for name, x in settings.items()):
            return place
    wanted = {name: value(name) for name in candidates[0]}
    raise InputError(
        f"start was trained over a grid, which has no point {wanted}: give the agent the "
        "settings of one, as in ppo(**start.best()), or start from one of its policies"
    )


def _fitting(model: Model, shapes: Model, parts: dict[str, str]) -> Carried:
    for name, pick in {"normalize_actions": "action_space", "normalize_obs": "normalizer"}.items():
        kinds = [type(getattr(x, pick)).__name__ for x in (model, shapes)]
        if kinds[0] != kinds[1]:
            raise InputError(
                f"start's {pick.replace('_', ' ')} is a {kinds[0]}, and this agent's a {kinds[1]}: "
                f"they need the same {name}, and the same kinds of space and network"
            )
    had, arrays = storage.flatten("model", model), {}
    wanted = {
        storage.name_of("model", k): x for k, x in jax.tree.leaves_with_path(shapes) if x.size
    }
    for part, path in parts.items():
        for name in sorted(x for x in had | wanted if f"{x}.".startswith(f"model.{path}.")):
            there, here = (x[name].shape if name in x else "absent" for x in (had, wanted))
            if there != here:
                hint = ". To carry only the actor, start from a policy" * (part in _LEARNING)
                raise InputError(
                    f"{part} does not fit: {name.removeprefix('model.')} is {there} in start and "
                    f"{here} here{hint}"
                )
            arrays[name] = had[name]
    return arrays
