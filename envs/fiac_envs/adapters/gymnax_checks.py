"""What a gymnax environment does not say about itself, and the ways in which one can be misread."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from fiac_envs.adapters.foreign import probe_key
from fiac_envs.checks import InputError
from fiac_envs.probes import Probe, differ, seeded

# These show the agent the time, and their episodes end at the limit and nowhere else.
_ENDS_AT_LIMIT = ("DiscountingChain", "BernoulliBandit", "GaussianBandit", "PointRobot", "MetaMaze")
_STEPS_TO_REWARD = {
    "UmbrellaChain": lambda env, params: params.chain_length,
    "MemoryChain": lambda env, params: params.memory_length + 1,
    "DeepSea": lambda env, params: env.size,
    "Catch": lambda env, params: env.rows - 1,
    "DiscountingChain": lambda env, params: max(params.reward_timestep[: env.n_actions].tolist()),
}


def ends_at_limit(env: Any) -> bool:
    return _built_in_name(env) in _ENDS_AT_LIMIT


def with_derived(params: Any, given: Collection[str]) -> Any:
    """Work out again the fields of CartPole that follow from others, unless they were given."""
    for name, (sources, value) in _derived(params).items():
        if name not in given and any(source in given for source in sources):
            params = dataclasses.replace(params, **{name: value})
    return params


def steps_to_reward(env: Any, params: Any) -> int:
    return _STEPS_TO_REWARD.get(_built_in_name(env), lambda *_: 0)(env, params)


def check_read(task: Any, names: Collection[str]) -> None:
    """Refuse a parameter on which neither the action space nor any step depends."""
    # Whoever gives a derived field has taken over the job of applying its sources.
    by_hand = {
        x for name, (sources, _) in _derived(task.params).items() if name in names for x in sources
    }
    traced = [name for name in sorted(names) if _is_leaf(task.params, name) and name not in by_hand]
    if not traced:
        return

    def first_step(*values: Any) -> Any:
        params = dataclasses.replace(task.params, **dict(zip(traced, values, strict=True)))
        changed, key = task.replace(params=with_derived(params, names)), probe_key()
        state, action = changed.reset(key), jnp.asarray(task.action_space.zeros())
        return state, changed.transition(changed.draw(key, ()), state, action, 0)

    jaxpr = jax.make_jaxpr(first_step)(*(getattr(task.params, name) for name in traced)).jaxpr
    _, is_read = dce_jaxpr(jaxpr, True)
    env = task.source.value
    for name in (name for name, read in zip(traced, is_read, strict=True) if not read):
        value = getattr(task.params, name)
        spaces = (
            [repr(space(params)) for space in (env.action_space, env.observation_space)]
            for params in (task.params, dataclasses.replace(task.params, **{name: value + 1}))
        )
        if next(spaces) == next(spaces):
            raise InputError(f"{task.name} never reads {name}, so setting it would have no effect")


def check_final_observation(name: str, obs: Any, final: Any) -> None:
    """Raise if `final`, a step's `final_observation`, does not have the shapes of its `obs`."""
    if [x.shape for x in jax.tree.leaves(obs)] != [x.shape for x in jax.tree.leaves(final)]:
        raise _final_observation_error(name)


def check_episode_ends(task: Any) -> None:
    """Run a few steps of a user's environment, to see that it reports how episodes end."""
    found = Probe(_ends, task, seeded(8, 8, task.action_space.size)).outputs
    goes_on = found["goes_on"]
    if differ(found["onward"][goes_on], found["final"][goes_on]):
        raise _final_observation_error(task.name)
    if found["limit_terminates"].any() and not task.ends_at_limit:
        raise InputError(
            f"{task.name} folds max_steps_in_episode into `terminated`, so the time limit would be "
            "learned as an end. Leave the limit out of step_env, as gymnax 1.1 does; or, if it is "
            "part of the task, pass ends_at_limit=True"
        )


def _final_observation_error(name: str) -> InputError:
    return InputError(
        f"in the middle of an episode, {name} gives an info['final_observation'] that is not "
        "its observation: a wrapper that changes observations must change that one too"
    )


def _ends(task: Any, leanings: Array) -> dict[str, Array]:
    flatten = task.observation_space.flatten

    def step(state: Any, inputs: Any) -> tuple[Any, dict[str, Array]]:
        draws, action = inputs
        onward, outcome = task.advance(draws, state, action, 0)
        moved = task.transition(draws, state, action, 0)
        found = {
            "goes_on": ~(outcome.terminated | outcome.truncated),
            "final": flatten(moved.state.obs),
            "onward": flatten((moved.state if task.has_plain_step else moved.restart).obs),
        }
        return onward, found

    def episode(key: Array, leanings: Array) -> dict[str, Array]:
        actions, draws = task.action_space.pick(leanings), task.draw(key, (len(leanings),))

        def terminates_at_once(limit: int) -> Array:
            params = dataclasses.replace(task.params, max_steps_in_episode=limit)
            other = task.replace(params=params)
            moved = other.transition(other.draw(key, ()), other.reset(key), actions[0], 0)
            return jnp.bool_(moved.terminated)

        is_folded = jnp.bool_(False)
        if task.time_limit is not None:
            is_folded = terminates_at_once(1) & ~terminates_at_once(task.time_limit + 1)
        found = jax.lax.scan(step, task.reset(key), (draws, actions))[1]
        return found | {"limit_terminates": is_folded}

    return jax.vmap(episode)(jax.random.split(probe_key(), len(leanings)), leanings)


def _derived(params: Any) -> dict[str, tuple[tuple[str, ...], Any]]:
    """Each field that follows from others: their names, and the value that it should have."""
    if not any(kind.__module__.endswith("control.cartpole") for kind in type(params).__mro__):
        return {}
    return {
        "total_mass": (("masscart", "masspole"), params.masscart + params.masspole),
        "polemass_length": (("masspole", "length"), params.masspole * params.length),
    }


def _is_leaf(params: Any, name: str) -> bool:
    field = next(field for field in dataclasses.fields(params) if field.name == name)
    is_number = isinstance(getattr(params, name), int | float | np.ndarray | Array)
    return is_number and field.metadata.get("pytree_node", True)


def _built_in_name(env: Any) -> str:
    """The class of gymnax's own that `env` is, wraps or inherits from."""
    while "_env" in getattr(env, "__dict__", {}):
        env = env._env
    built_in = (k for k in type(env).__mro__ if k.__module__.startswith("gymnax.environments."))
    return next((kind.__name__ for kind in built_in), "")
