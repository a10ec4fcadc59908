"""Running a frozen policy: for one step of any batch, and fitting it to a task."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fiac_envs.checks import InputError
from fiac_envs.spaces import Box, Dict, Space, Value
from fiac_envs.task import Task
from fiac_jax.algorithms.model import Model, fresh_memory, step_policy
from fiac_jax.core.arrays import Memory, take
from fiac_jax.networks import normalizers
from fiac_jax.networks.distributions import Distribution, action_noise

DIVERGED = "this policy has diverged: its training met a NaN or an infinity, so it cannot be used"


def fitted_to(env: Task, model: Model, spaces: tuple[Space, Space]) -> Model:
    """`model` for the observations of `env`. One trained on vectors reads a dict flattened."""
    (observations, actions), found = spaces, env.observation_space
    if isinstance(found, Dict) and isinstance(observations, Box):
        model = model.replace(normalizer=normalizers.Flattener(found, model.normalizer))
        found = Box(shape=(found.size,))

    def form(space: Space) -> Any:
        return type(space), space.shape, space.as_floats(), getattr(space, "start", None)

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
    return actions.for_env(action), memory, policy, jnp.isnan(policy.log_prob(action)).any()


def invalid_error(env: Task) -> InputError:
    masks = ", or an action mask that allows no action" * env.is_masked
    return InputError(f"{env.name} gave an observation outside {env.observation_space}{masks}")
