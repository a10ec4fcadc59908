"""Tests of a prediction on data that it was not fitted to."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_jax.core.trajectory import Trajectory

_CLEAR = 4.0  # deviations
_FEATURES = 64
_LONGEST_DELAY = 200


class Evidence(struct.PyTreeNode):
    """Whether `x` predicts `y`, where x is fixed before y is seen.

    If it does not, the sum of `x y` is a martingale, which the sum of its squared terms scales.
    That holds for noise of any shape, and of any size in any state.
    """

    sums: Array  # [3]: of x y, of x², and of (x y)²
    strength: Array  # []: the first of them in deviations, at its height

    @classmethod
    def empty(cls) -> Self:
        return cls(jnp.zeros(3, jnp.float32), jnp.float32(0))

    @property
    def belief(self) -> Array:
        """0 until the evidence is clear, and 1 once it is half as strong again."""
        return jnp.clip(2 * (self.strength / _CLEAR - 1), 0, 1)

    @property
    def slope(self) -> Array:
        return self.sums[0] / (self.sums[1] + 1e-30)

    def updated(self, x: Array, y: Array, fade: Array) -> Self:
        added = jnp.stack([(x * y).sum(), (x**2).sum(), ((x * y) ** 2).sum()])
        sums = self.sums * jnp.stack([fade, fade, fade**2]) + added
        # The height is kept, because an agent that acts on the evidence leaves little more of it.
        strength = jnp.maximum(sums[0] * jax.lax.rsqrt(sums[2] + 1e-30), self.strength)
        return self.replace(sums=sums, strength=strength)


class Credit(struct.PyTreeNode):
    """Whether residuals depend on earlier actions, and so hold a policy gradient.

    This is the gradient of a policy that is linear in random features of the observation. Each
    feature's eligibility trace fades at its own rate, to find short delays and long ones.
    """

    weights: Array  # [observation size + action size + 1, features]: random, and fixed
    traces: Array  # [N, features]
    gradient: Array  # [2, features]: the sums of trace · residual and of trace²
    evidence: Evidence

    @classmethod
    def of(cls, key: Array, obs_size: int, trajectory: Trajectory) -> Self:
        rows = obs_size + trajectory.action_space.size + 1
        weights = jax.random.normal(key, (rows, _FEATURES), jnp.float32)
        traces = jnp.zeros((trajectory.reward.shape[1], _FEATURES), jnp.float32)
        gradient = jnp.zeros((2, _FEATURES), jnp.float32)
        return cls(weights, traces, gradient, Evidence.empty())

    def updated(self, trajectory: Trajectory, obs: Array, residual: Array, fade: Array) -> Self:
        """`obs` is `[T, N, size]`, and `residual` is 0 where a step is not live."""
        of_obs, of_action, phase = jnp.split(self.weights, [obs.shape[-1], len(self.weights) - 1])
        bandwidth = jnp.tile(jnp.geomspace(0.25, 2, 4, dtype=jnp.float32), _FEATURES // 4)
        score = trajectory.distribution.score(trajectory.action) @ of_action
        features = score * _wave(obs @ (of_obs * bandwidth[None]) + phase[None])
        retained = 1 - 1 / jnp.geomspace(1.5, _LONGEST_DELAY, _FEATURES, dtype=jnp.float32)[None]

        def forward(traces: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            feature, is_first = step
            return (jnp.where(is_first[:, None], 0, retained * traces) + feature,) * 2

        last, traces = jax.lax.scan(forward, self.traces, (features, trajectory.first))
        direction = self.gradient[0] * jax.lax.rsqrt(self.gradient[1] + 1e-30)
        size = jax.lax.rsqrt((self.gradient[1] + 1e-30) / (self.gradient[1].mean() + 1e-30))
        traces -= features  # What depends on a step's own action is the model's to explain.
        # Early evidence fades, for it may be of a misfit that the model has since removed.
        evidence = self.evidence.replace(strength=self.evidence.strength * jnp.sqrt(fade))
        evidence = evidence.updated(traces @ (direction * size), residual, fade)
        terms = (traces * residual[..., None], traces**2 * trajectory.live[..., None])
        return self.replace(
            traces=last,
            gradient=fade * self.gradient + jnp.stack([x.sum(axis=(0, 1)) for x in terms]),
            evidence=evidence,
        )


def _wave(x: Array) -> Array:
    """A triangle wave, which costs far less than a cosine."""
    return jnp.abs(x - 4 * jnp.round(x / 4)) - 1
