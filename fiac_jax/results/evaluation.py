"""Running a frozen policy: for one step of any batch, or for fresh episodes."""

import functools
import math
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fiac_envs.checks import InputError
from fiac_envs.spaces import Box, Dict, Space, Value
from fiac_envs.task import Task
from fiac_jax.algorithms.model import Model, acting, fresh_memory, step_policy
from fiac_jax.core.arrays import Memory, take
from fiac_jax.core.rollout import Episodes, invalid_steps, rollout, start
from fiac_jax.networks import normalizers
from fiac_jax.networks.distributions import Distribution, action_noise
from fiac_jax.results.metrics import INFO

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
    sums = episodes._asdict()
    sums |= {INFO + name: x for name, x in sums.pop("info").items()}
    played = xr.Dataset({name: ("episode", np.ravel(x)) for name, x in sums.items()})
    played["discounted_return"].attrs["gamma"] = gamma
    return played


def fitted_to(env: Task, model: Model, spaces: tuple[Space, Space]) -> Model:
    """`model` for the observations of `env`. One trained on vectors reads a dict flattened."""
    (observations, actions), found = spaces, env.observation_space
    if isinstance(found, Dict) and isinstance(observations, Box):
        model = model.replace(normalizer=normalizers.Flattener(found, model.normalizer))
        found = Box(shape=(found.size,))

    def form(space: Space) -> Any:
        return type(space), space.shape, space.as_floats()

    bounds = [(getattr(x, "low", x), getattr(x, "high", x)) for x in (env.action_space, actions)]
    if (form(found), form(env.action_space), bounds[0]) != (
        form(observations),
        form(actions),
        bounds[1],
    ):
        raise InputError(f"the policy maps {observations} to {actions}, which does not fit {env!r}")
    return model


@functools.partial(jax.jit, static_argnums=0)
def step(
    network: nn.Module,
    model: Model,
    key: Any,
    obs: Value,
    memory: Memory,
    mask: Any,
) -> tuple[Array, Memory, Distribution, Array]:
    """Actions (greedy with no key), the memory, the distribution, and whether that is NaN."""
    actions, batch = model.action_space, model.normalizer.raw_space.batch_shape(obs)

    def as_rows(x: Array, shape: tuple[int, ...]) -> Array:
        if x.shape not in (shape, (*batch, *shape)):
            raise InputError(f"a memory or a mask of shape {x.shape} does not fit a batch {batch}")
        return jnp.broadcast_to(x, (*batch, *shape)).reshape((math.prod(batch), *shape))

    def of_rows(memory: Memory, obs: Value, mask: Any) -> Any:
        goes_on = jnp.zeros(jax.tree.leaves(obs)[0].shape[0], bool)
        return step_policy(network, model)(memory, obs, goes_on, mask)

    one_mask = None if mask is None else np.zeros(actions.size)
    one = (take(fresh_memory(network, model, 1), 0), model.normalizer.raw_space.zeros(), one_mask)
    rows = jax.tree.map(lambda x, like: as_rows(x, np.shape(like)), (memory, obs, mask), one)
    if any(map(jax.export.is_symbolic_dim, batch)):  # A user's network may need a known size.
        result = jax.vmap(lambda row: take(of_rows(*take(row, None)), 0))(rows)
    else:
        result = of_rows(*rows)
    memory, policy = jax.tree.map(lambda x: x.reshape((*batch, *x.shape[1:])), result)
    noise = action_noise(jax.random.key(0) if key is None else key, actions, batch)
    action = policy.sample(noise, greedy=key is None)
    return actions.clip(action), memory, policy, jnp.isnan(policy.log_prob(action)).any()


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
    act = acting(network, model, length * len(keys), greedy)

    def episode(key: Array) -> tuple[Episodes, Array, Array]:
        start_key, action_key, env_key = jax.random.split(key, 3)
        noise = action_noise(action_key, env.action_space, (length, 1))
        running = start(env, start_key, 1, fresh_memory(network, model, 1))
        _, steps, ended = rollout(env, act, noise, running, env_key, gamma, episodic=True)
        return ended, invalid_steps(steps), ~jnp.isnan(steps.log_prob).any(where=steps.live)

    return jax.lax.map(episode, keys, batch_size=max(1, _STEPS_AT_ONCE // length))
