"""Fine-tuning: what each member takes over from an earlier run, or from a policy."""

import functools
from typing import Any

import jax
import numpy as np

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.task import Task
from fiac_jax.algorithms.agent import Agent
from fiac_jax.algorithms.model import Model
from fiac_jax.results import storage
from fiac_jax.results.points import places, values_in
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
    sources = [start if isinstance(start, Policy) else _matching(start, x) for x in points]
    models = [_model(source, seed) for source in sources for seed in seeds]
    parts = _ACTING if isinstance(start, Policy) else _ACTING | _LEARNING
    members = [_fitting(model, shapes, parts) for model in models]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *members)


def with_carried(model: Model, arrays: Carried) -> Model:
    return jax.tree.map_with_path(
        lambda path, x: arrays.get(storage.name_of("model", path), x), model
    )


def _model(start: Run | Policy, seed: int) -> Model:
    if isinstance(start, Policy):
        has_diverged, model = start.diverged, start.model
    elif seed in start.seeds or len(start.seeds) == 1:
        own = seed if seed in start.seeds else start.seeds[0]
        has_diverged, model = (
            bool(start.metrics["diverged"].sel(seed=own)[-1]),
            start.member(own)[2],
        )
    else:
        raise InputError(
            f"start has no seed {seed}, only {checks.short(start.seeds)}: use those seeds, "
            "or start every seed from one of its policies"
        )
    if has_diverged:
        raise InputError(f"seed {seed} would start from a policy that has diverged")
    return model


def _matching(start: Run, point: Point) -> Run:
    """The point of the earlier grid that has the values that `point` has."""

    def values(agent: Agent, env: Task) -> dict[str, Any]:
        return {name: _value(name, agent, env) for name in values_in(start.grid)}

    choices = places(start.grid)
    for place in choices:
        if len(choices) == 1 or values(*start.member(start.seeds[0], **place)[:2]) == values(
            *point
        ):
            return start.sel(**place)
    raise InputError(
        f"start was trained over a grid, which has no point {values(*point)}: "
        "choose one, as in start=run.sel(**run.best())"
    )


def _value(name: str, agent: Agent, env: Task) -> Any:
    if path := agent.keywords.get(name):
        return functools.reduce(getattr, path, agent)
    own, given = name.removeprefix("env."), env.recipe.params if env.recipe else {}
    return getattr(env, own, given.get(own, getattr(getattr(env, "params", None), own, None)))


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
