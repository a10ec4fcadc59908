"""What stands between raw observations and the networks. It is saved with the policy."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_envs.spaces import Discrete, Space, Value
from fiac_jax.core.arrays import take
from fiac_jax.core.trajectory import Trajectory

_CLIP = 10  # A rare one-hot or an outlier reads no more than this.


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
    """Standardises each entry by its mean and variance over every live observation so far.

    No constant in it has a unit, so the networks see the same numbers in any units.
    """

    total: Array  # []: the number of observations
    mean: Array  # [size]
    variance: Array  # [size]

    @classmethod
    def of(cls, space: Space) -> Self:
        zeros = jnp.zeros(space.size, jnp.float32)
        return cls(space, jnp.float32(0), zeros, zeros)

    @property
    def space(self) -> Space:
        return self.raw_space.as_floats()

    def __call__(self, obs: Value) -> Value:
        x, varies = self.raw_space.flatten(obs), self.variance != 0
        factor = jnp.where(varies, jax.lax.rsqrt(jnp.where(varies, self.variance, 1)), 0)
        mean, factor = (jnp.broadcast_to(y, x.shape) for y in (self.mean, factor))
        # An entry that has never varied reads 0. If none has, they read 1, because an input of
        # zeros stalls a ReLU and blows up the gradient of a LayerNorm.
        return self.space.unflatten(jnp.clip((x - mean) * factor, -_CLIP, _CLIP) + ~varies.any())

    def updated(self, raw: Trajectory) -> Self:
        # Deviations from a value that was seen stay exact for a constant, and small for an offset.
        first = self._pooled(self.raw_space.flatten(take(raw.obs, (0, 0))))
        origin = jnp.where(self.total > 0, self.mean, first)

        def sums(obs: Value, counts: Array) -> tuple[Array, Array, Array]:
            x = jnp.where(counts[..., None], self.raw_space.flatten(obs) - origin[None, None], 0)
            return counts.sum(dtype=jnp.float32), x.sum(axis=(0, 1)), (x**2).sum(axis=(0, 1))

        # Final observations count too, because some entries vary nowhere else.
        finals = sums(raw.next_obs, raw.live & (raw.terminated | raw.truncated))
        added, deviations, squares = map(jnp.add, sums(raw.obs, raw.live), finals)
        total = self.total + added
        shift = self._pooled(deviations) / total
        squares = self.total * self.variance + self._pooled(squares)
        variance = jnp.maximum(squares / total - shift**2, 0)
        return self.replace(total=total, mean=origin + shift, variance=variance)

    def _pooled(self, by_entry: Array) -> Array:
        """The mean over the entries that share their statistics."""
        return by_entry


class ImageStandardizer(Standardizer):
    """The pixels of a channel share their statistics, so a convolution sees every place alike."""

    def _pooled(self, by_entry: Array) -> Array:
        def pooled(part: Array) -> Array:
            if part.ndim not in (2, 3):
                return part
            corner = part[:1, :1]  # Taking it out first keeps a constant exact.
            mean = corner + (part - corner).mean(axis=(0, 1), keepdims=True)
            return jnp.broadcast_to(mean, part.shape)

        return self.space.flatten(jax.tree.map(pooled, self.space.unflatten(by_entry)))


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
