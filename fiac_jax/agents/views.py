"""What stands between raw observations and the networks."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_envs.spaces import Discrete, Space
from fiac_jax.core.trajectory import Trajectory


class View(struct.PyTreeNode):
    """Shows observations as they are. A view is saved with its policy."""

    def __call__(self, obs: Array) -> Array:
        return obs

    def space(self, raw: Space) -> Space:
        """The space that the networks see."""
        return raw

    def updated(self, raw: Trajectory) -> Self:
        return self

    def show(self, raw: Trajectory) -> Trajectory:
        return raw.replace(
            obs=self(raw.obs),
            next_obs=self(raw.next_obs),
            all_obs=None if raw.all_obs is None else self(raw.all_obs),
            observation_space=self.space(raw.observation_space),
        )


class Standardized(View):
    """Standardises by the mean and variance of every live observation so far."""

    total: Array  # []: the number of observations
    mean: Array  # [*observation shape]
    variance: Array  # [*observation shape]

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> Self:
        return cls(jnp.float32(0), jnp.zeros(shape, jnp.float32), jnp.ones(shape, jnp.float32))

    def __call__(self, obs: Array) -> Array:
        mean, variance = (jnp.broadcast_to(x, obs.shape) for x in (self.mean, self.variance))
        return jnp.clip((obs - mean) / jnp.sqrt(variance + 1e-8), -10, 10)

    def updated(self, raw: Trajectory) -> Self:
        live = raw.live.astype(jnp.float32)
        total = self.total + live.sum()
        deviation = raw.obs - self.mean[None, None]
        shift = jnp.tensordot(live, deviation, 2) / total
        squares = self.total * self.variance + jnp.tensordot(live, deviation**2, 2)
        variance = jnp.maximum(squares / total - shift**2, 0)
        return self.replace(total=total, mean=self.mean + shift, variance=variance)


class StateIndex(View):
    """Turns a finite MDP's features back into an index, for a table. Look-alikes share a row."""

    features: Array  # [states, *observation shape]

    def __call__(self, obs: Array) -> Array:
        features = self.features.reshape(len(self.features), -1)
        batch = obs.shape[: obs.ndim - self.features.ndim + 1]
        gaps = obs.reshape(-1, 1, features.shape[1]) - features[None]
        return jnp.argmin(jnp.abs(gaps).sum(axis=-1), axis=-1).astype(jnp.int32).reshape(batch)

    def space(self, raw: Space) -> Space:
        return Discrete(len(self.features))
