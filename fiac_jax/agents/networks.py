"""Torsos, and the input encodings and heads that the library puts around them."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.spaces import Box, Discrete, Space
from fiac_jax.agents.distributions import Categorical, Distribution, Gaussian
from fiac_jax.agents.products import product

STATE_EMBEDDING = 32


class MLP(nn.Module):
    """A tanh torso with orthogonal weights: `[batch, ...]` → `[batch, widths[-1]]`.

    The paper's is `MLP((256, 256, 256), layer_norm=True)`.
    """

    widths: tuple[int, ...] = (64, 64)
    layer_norm: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.widths, tuple | list):
            raise InputError(f"widths must be a tuple such as (64, 64), not {self.widths!r}")
        self.widths = tuple(checks.integer("a layer's width", width) for width in self.widths)
        self.layer_norm = checks.flag("layer_norm", self.layer_norm)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = x.reshape(len(x), -1)
        for width in self.widths:
            x = dense(width, math.sqrt(2))(x)
            x = jnp.tanh(nn.LayerNorm()(x) if self.layer_norm else x)
        return x


class Table(nn.Module):
    """In place of a torso on a finite MDP: a coefficient for each state and output, from zero."""


class StateNetwork(nn.Module):
    """Encoding, torso and a linear head: observations `[batch, ...]` → `[batch, outputs]`."""

    torso: nn.Module
    space: Space
    outputs: int

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        if isinstance(self.torso, Table) and isinstance(self.space, Discrete):
            shape = (self.space.n, self.outputs)
            return jnp.asarray(self.param("table", nn.initializers.zeros, shape, jnp.float32))[obs]
        hidden = self.torso(encode(self.space, obs, STATE_EMBEDDING, "embedding"))
        return head(hidden, self.outputs)


class Actor(nn.Module):
    """The policy: observations `[batch, ...]` → a distribution over actions."""

    torso: nn.Module
    observation_space: Space
    action_space: Space

    @nn.compact
    def __call__(self, obs: Array) -> Distribution:
        actions = self.action_space
        size = actions.n if isinstance(actions, Discrete) else math.prod(actions.shape)
        output = StateNetwork(self.torso, self.observation_space, size, name="output")(obs)
        if isinstance(actions, Box):
            log_std = self.param("log_std", nn.initializers.zeros, (size,), jnp.float32)
            return Gaussian(output, jnp.broadcast_to(log_std, output.shape))
        return Categorical.of(output)


def dense(width: int, scale: float = 1.0, name: str | None = None) -> nn.Dense:
    init = nn.initializers.orthogonal(scale)
    return nn.Dense(width, kernel_init=init, dot_general=product, name=name)


def head(hidden: Array, outputs: int) -> Array:
    """The last layer. It starts small: the policy near uniform, and values below any signal."""
    return dense(outputs, 0.01, name="head")(jnp.float32(hidden).reshape(len(hidden), -1))


def encode(space: Space, x: Array, width: int, name: str) -> Array:
    """Embed an index, so that it is never read as a quantity. Arrays pass unchanged."""
    if not isinstance(space, Discrete):
        return x
    # This gain gives entries of unit size, like a standardised observation, for any table.
    init = nn.initializers.orthogonal(math.sqrt(max(space.n, width)))
    return nn.Embed(space.n, width, embedding_init=init, name=name)(x)


def as_vector(space: Space, x: Array) -> Array:
    """`[batch, ...]` → `[batch, size]`, one-hot for an index."""
    if isinstance(space, Discrete):
        return jax.nn.one_hot(x, space.n, dtype=jnp.float32)
    return x.reshape(len(x), -1)
