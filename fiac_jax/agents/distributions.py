"""Action distributions. Sampling takes noise, not a key, so a rollout can draw it all at once."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fiac_envs.spaces import Discrete, Space


class Categorical(NamedTuple):
    """A softmax policy. Derived values are fields, so a finite MDP computes them once a state."""

    log_probs: Array  # [..., actions]
    cumulative: Array  # [..., actions]: of the probabilities
    entropy: Array  # [...]

    @classmethod
    def of(cls, logits: Array) -> "Categorical":
        log_probs = jax.nn.log_softmax(logits)
        probs = jnp.exp(log_probs)
        return cls(log_probs, jnp.cumsum(probs, axis=-1), -(probs * log_probs).sum(axis=-1))

    def sample(self, noise: Array, greedy: bool = False) -> Array:
        if greedy:
            return jnp.argmax(self.log_probs, axis=-1).astype(jnp.int32)
        passed = self.cumulative[..., :-1] <= noise[..., None] * self.cumulative[..., -1:]
        return passed.sum(axis=-1, dtype=jnp.int32)

    def log_prob(self, action: Array) -> Array:
        chosen = action[..., None] == jax.lax.broadcasted_iota(
            jnp.int32, self.log_probs.shape, action.ndim
        )
        return jnp.where(chosen, self.log_probs, 0).sum(axis=-1)


class Gaussian(NamedTuple):
    """A diagonal normal policy. The environment clips the action to its bounds."""

    mean: Array  # [..., dimensions]
    log_std: Array  # [..., dimensions]

    @property
    def entropy(self) -> Array:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(axis=-1)

    def sample(self, noise: Array, greedy: bool = False) -> Array:
        spread = 0 if greedy else jnp.exp(self.log_std) * noise.reshape(self.mean.shape)
        return (self.mean + spread).reshape(noise.shape)

    def log_prob(self, action: Array) -> Array:
        z = (action.reshape(self.mean.shape) - self.mean) * jnp.exp(-self.log_std)
        return (-0.5 * z**2 - self.log_std - 0.5 * math.log(2 * math.pi)).sum(axis=-1)


Distribution = Categorical | Gaussian


def action_noise(key: Array, space: Space, shape: tuple[int, ...]) -> Array:
    """The noise that `sample` turns into `shape` actions."""
    if isinstance(space, Discrete):
        return jax.random.uniform(key, shape, jnp.float32)
    return jax.random.normal(key, (*shape, *space.shape), jnp.float32)
