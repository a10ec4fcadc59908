"""Playing fresh episodes with a frozen policy."""

import functools
from typing import TYPE_CHECKING

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fiac_envs.checks import InputError
from fiac_envs.task import Task
from fiac_jax.algorithms.model import Model, acting, fresh_memory
from fiac_jax.core.rollout import Episodes, invalid_steps, rollout, start
from fiac_jax.networks.distributions import action_noise

if TYPE_CHECKING:
    import xarray as xr

DIVERGED = "this policy has diverged: its training met a NaN or an infinity, so it cannot be used"
_STEPS_AT_ONCE = 2**16


def play(
    network: nn.Module,
    model: Model,
    env: Task,
    keys: Array,
    length: int,
    greedy: bool,
    gamma: float,
) -> "xr.Dataset":
    """One episode of at most `length` steps for each key."""
    import xarray as xr

    episodes, invalid, is_finite = _play(network, length, greedy, model, env, keys, gamma)
    if invalid.any():
        raise invalid_error(env)
    if not is_finite.all():
        raise InputError(f"{DIVERGED}, or else {env.name} gave it a NaN")
    played = xr.Dataset({name: ("episode", np.ravel(x)) for name, x in episodes._asdict().items()})
    played["discounted_return"].attrs["gamma"] = gamma
    return played


def invalid_error(env: Task) -> InputError:
    masks = ", or an action mask that allows no action" * env.is_masked
    return InputError(f"{env.name} gave an observation outside {env.observation_space}{masks}")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _play(
    network: nn.Module,
    length: int,
    greedy: bool,
    model: Model,
    env: Task,
    keys: Array,
    gamma: float,
) -> tuple[Episodes, Array, Array]:
    act = acting(network, env.action_space, model, length * len(keys), greedy)

    def episode(key: Array) -> tuple[Episodes, Array, Array]:
        start_key, action_key, env_key = jax.random.split(key, 3)
        noise = action_noise(action_key, env.action_space, (length, 1))
        running = start(env, start_key, 1, fresh_memory(network, model, 1))
        _, steps, ended = rollout(env, act, noise, running, env_key, gamma, episodic=True)
        return ended, invalid_steps(steps), ~jnp.isnan(steps.log_prob).any(where=steps.live)

    return jax.lax.map(episode, keys, batch_size=max(1, _STEPS_AT_ONCE // length))
