"""Building environments by name."""

import inspect
from collections.abc import Callable
from typing import Any

from fiac_envs import checks, tasks
from fiac_envs.env import Env, Recipe
from fiac_envs.finite import FiniteMDP

_OWN_TASKS: dict[str, Callable[..., FiniteMDP]] = {
    "HazardGrid": tasks.hazard_grid,
    "Umbrella": tasks.umbrella,
}
_FINITE_TASKS = (*_OWN_TASKS, *tasks.TOY_TEXT)


def make_env(name_or_env: Any, reward_noise: float | None = None, **params: Any) -> Env:
    """Build an environment, or change the settings of one.

    Args:
        name_or_env: `"HazardGrid"`, `"Umbrella"`, a Gymnasium toy-text id, a gymnax id, your own
            gymnax environment, or an environment that this library built.
        reward_noise: the standard deviation of Gaussian noise added to every reward that an agent
            learns from (0 unless given). Metrics are free of it.
        **params: `time_limit`, and the task's own keywords: `length` for Umbrella, those of
            `gymnasium.make`, or those of a gymnax environment's constructor and params.
    """
    if isinstance(name_or_env, Env):
        env = name_or_env
        reward_noise = env.reward_noise if reward_noise is None else reward_noise
        if params:
            source, earlier = env.recipe or (env, {})
            env = _build(source, earlier | params)
    else:
        env = _build(name_or_env, params)
    noise = checks.number("reward_noise", 0.0 if reward_noise is None else reward_noise, low=0)
    return env.replace(reward_noise=noise)


def _build(source: Any, params: dict[str, Any]) -> Env:
    recipe = Recipe(source, params)
    if isinstance(source, Env) or (isinstance(source, str) and source in _FINITE_TASKS):
        return _finite(source, **params).replace(recipe=recipe)

    from fiac_envs import gymnax_adapter  # Slow to import, and it starts JAX's backend.

    if isinstance(source, str):
        checks.known("environment", source, [*_FINITE_TASKS, *gymnax_adapter.NAMES])
    renamed = {"max_steps_in_episode" if k == "time_limit" else k: v for k, v in params.items()}
    return gymnax_adapter.GymnaxEnv(source, **renamed).replace(recipe=recipe)


def _finite(source: str | Env, **params: Any) -> Env:
    if "time_limit" in params:
        limit = params.pop("time_limit")
        limit = None if limit is None else checks.integer("time_limit", limit)
        return _finite(source, **params).replace(time_limit=limit)
    if source in tasks.TOY_TEXT:
        return tasks.toy_text(str(source), **params).replace(name=source)
    build = (lambda: source) if isinstance(source, Env) else _OWN_TASKS[source]
    name = source.name if isinstance(source, Env) else source
    accepted = [*inspect.signature(build).parameters, "reward_noise", "time_limit"]
    for keyword in params:
        checks.known(f"setting of {name}", keyword, accepted)
    return build(**params).replace(name=name)
