"""What stands between raw observations and the networks. It is saved with the policy."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_envs.spaces import Discrete, Space, Value
from fiac_jax.core.trajectory import Trajectory


class Normalizer(struct.PyTreeNode):
    """Leaves observations of `raw_space` as they are."""

    raw_space: Space = struct.field(pytree_node=False)

    @property
    def space(self) -> Space:
        """The space that the networks see."""
        return self.raw_space

    def __call__(self, obs: Value) -> Value:
        return obs

    def updated(self, raw: Trajectory) -> Self:
        return self


class Standardizer(Normalizer):
    """Standardises each entry by its mean and variance over every live observation so far."""

    total: Array  # []: the number of observations
    mean: Array  # [size]
    variance: Array  # [size]

    @classmethod
    def of(cls, space: Space) -> Self:
        ones = jnp.ones(space.size, jnp.float32)
        return cls(space, jnp.float32(0), 0 * ones, ones)

    @property
    def space(self) -> Space:
        return self.raw_space.as_floats()

    def __call__(self, obs: Value) -> Value:
        x = self.raw_space.flatten(obs)
        mean, variance = (jnp.broadcast_to(y, x.shape) for y in (self.mean, self.variance))
        return self.space.unflatten(jnp.clip((x - mean) / jnp.sqrt(variance + 1e-8), -10, 10))

    def updated(self, raw: Trajectory) -> Self:
        live = raw.live.astype(jnp.float32)
        total = self.total + live.sum()
        deviation = self.raw_space.flatten(raw.obs) - self.mean[None, None]
        shift = jnp.tensordot(live, deviation, 2) / total
        squares = self.total * self.variance + jnp.tensordot(live, deviation**2, 2)
        variance = jnp.maximum(squares / total - shift**2, 0)
        return self.replace(total=total, mean=self.mean + shift, variance=variance)


class StateIndex(Normalizer):
    """Turns a finite MDP's features back into an index, for a table. Look-alikes share a row."""

    features: Array  # [states, *observation shape]

    @property
    def space(self) -> Space:
        return Discrete(len(self.features))

    def __call__(self, obs: Array) -> Array:
        x, features = self.raw_space.flatten(obs), self.raw_space.flatten(self.features)
        gaps = x[..., None, :] - jnp.expand_dims(features, range(x.ndim - 1))
        return jnp.argmin(jnp.abs(gaps).sum(axis=-1), axis=-1).astype(jnp.int32)


class Flattener(Normalizer):
    """Joins the parts of an observation into one vector, for a policy that was trained on such."""

    then: Normalizer

    @property
    def space(self) -> Space:
        return self.then.space

    def __call__(self, obs: Value) -> Value:
        return self.then(self.raw_space.flatten(obs))
