"""Mean rewards for continuous observations: a sparse linear fit to all the data ever seen."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_jax.core.arrays import flatten_steps
from fiac_jax.core.trajectory import Trajectory

_RANDOM_FEATURES = 32
_MAX_DIRECT = 16  # Longer observations and actions enter through random projections.
_MAX_TERMS = 16
_EVIDENCE = 20.0  # The z² with which a feature enters the fit.
_OUTLIER = 5.0  # A residual this many deviations from zero is a reward that the fit missed.
_LEAST_KEPT = 0.1  # Some of every residual is kept, so that no reward is ever invisible.


class RewardRegression(struct.PyTreeNode):
    """Sufficient statistics over `D` fixed features of (s, a, s′, terminated), and residuals."""

    projection: Array  # [inputs + 1, _RANDOM_FEATURES]
    centre: Array  # [inputs]: fixed by the first rollout
    scale: Array  # [inputs]: fixed by the first rollout in which the input varies, and 0 until then
    steps: Array  # []
    moments: Array  # [D + 1, D + 1]: mean products of the features and, last, the reward
    weights: Array  # [D]
    residuals: Array  # [2, 4]: for other steps and terminal ones, sums of 1, |e|, e², e_t · e_{t+1}

    @classmethod
    def of(cls, key: Array, trajectory: Trajectory) -> Self:
        inputs = sum(part.shape[-1] for part in _inputs(trajectory))
        # A range of bandwidths, because nothing says how fast the reward varies.
        bandwidth = jnp.geomspace(0.1, 2, _RANDOM_FEATURES, dtype=jnp.float32) / inputs**0.5
        normal = jax.random.normal(key, (inputs + 1, _RANDOM_FEATURES), jnp.float32)
        projection = (normal * bandwidth[None]).at[-1].set(normal[-1])
        zero, zeros = jnp.float32(0), jnp.zeros(inputs, jnp.float32)
        blank = cls(projection, zeros, zeros, zero, zero, zero, jnp.zeros((2, 4), jnp.float32))
        size = jax.eval_shape(blank._features, trajectory).shape[-1]
        return blank.replace(
            moments=jnp.zeros((size + 1, size + 1), jnp.float32),
            weights=jnp.zeros(size, jnp.float32),
        )

    def predict(self, trajectory: Trajectory) -> Array:
        """r̄, plus the share of each residual that looks like misfit and not like noise."""
        residual = self._scaled_for(trajectory)._residual(trajectory)
        _, size, variance, covariance = (self.residuals / jnp.maximum(self.residuals[:, :1], 1)).T
        # Noise is white, and as large at a termination as elsewhere. Misfit need not be.
        kept = jnp.where(
            trajectory.terminated,
            1 - variance[0] / (variance[1] + 1e-30),
            covariance[0] / (variance[0] + 1e-30),
        )
        # Where residuals are small beside the rewards' spread, smoothing could only do harm.
        spread = jnp.maximum(self.moments[-1, -1] - self.moments[0, -1] ** 2, 0)
        kept = jnp.maximum(kept, 1.5 - 5 * (variance[0] + 1e-30) / spread)
        is_outlier = jnp.abs(residual) > _OUTLIER * (jnp.pi / 2) ** 0.5 * size[0]
        kept = jnp.where(is_outlier, 1, jnp.clip(kept, _LEAST_KEPT, 1))
        return trajectory.reward - (1 - kept) * residual

    def updated(self, trajectory: Trajectory) -> Self:
        scaled = self._scaled_for(trajectory)
        live = trajectory.live.astype(jnp.float32)
        data = jnp.concatenate([scaled._features(trajectory), trajectory.reward.reshape(-1, 1)], 1)
        data *= live.reshape(-1, 1)
        steps = self.steps + live.sum()
        moments = self.moments + (data.T @ data - live.sum() * self.moments) / steps

        error = live * scaled._residual(trajectory)
        onward = jnp.where(trajectory.stops, 0, jnp.roll(error, -1, axis=0))
        terms = jnp.stack([live, jnp.abs(error), error**2, error * onward], axis=-1)
        kinds = jax.nn.one_hot(jnp.int32(trajectory.terminated), 2, dtype=jnp.float32)
        # Old residuals belong to an older fit, so they fade as the data double.
        residuals = self.residuals * (self.steps / steps) ** 2 + jnp.tensordot(
            kinds, terms, ((0, 1),) * 2
        )
        weights = _forward_selection(moments, steps)
        return scaled.replace(steps=steps, moments=moments, weights=weights, residuals=residuals)

    def _residual(self, trajectory: Trajectory) -> Array:
        fit = self._features(trajectory) @ self.weights
        return trajectory.reward - fit.reshape(trajectory.reward.shape)

    def _scaled_for(self, trajectory: Trajectory) -> Self:
        inputs = jnp.concatenate(_inputs(trajectory), axis=-1)
        deviations = inputs - inputs[:1]  # These are exactly 0 for a constant.
        centre = jnp.where(self.steps > 0, self.centre, inputs[0] + deviations.mean(axis=0))
        spread = jnp.sqrt(((inputs - centre[None]) ** 2).mean(axis=0))
        spread = jnp.where(spread > 1e-5 * jnp.abs(centre), spread, 0)  # Less is only rounding.
        return self.replace(centre=centre, scale=jnp.where(self.scale > 0, self.scale, spread))

    def _features(self, trajectory: Trajectory) -> Array:
        """`[T * N, D]`: 1, terminated, short inputs with their squares, and random features."""
        parts = _inputs(trajectory)
        scale = jnp.where(self.scale > 0, self.scale, 1)
        x = (jnp.concatenate(parts, axis=-1) - self.centre[None]) / scale[None]
        pieces = jnp.split(
            x, [parts[0].shape[-1], parts[0].shape[-1] + parts[1].shape[-1]], axis=-1
        )
        direct = [piece for piece in pieces if piece.shape[-1] <= _MAX_DIRECT]
        terminated = trajectory.terminated.reshape(-1, 1).astype(jnp.float32)
        random = jnp.tanh(x @ self.projection[:-1] + self.projection[-1:])
        columns = [jnp.ones_like(terminated), terminated, *direct, *(d**2 for d in direct), random]
        return jnp.concatenate(columns, axis=-1)


def _inputs(trajectory: Trajectory) -> list[Array]:
    observations, actions = trajectory.observation_space, trajectory.action_space
    return [
        observations.flatten(flatten_steps(trajectory.obs)),
        actions.flatten(flatten_steps(trajectory.action)),
        observations.flatten(flatten_steps(trajectory.next_obs)),
    ]


def _forward_selection(moments: Array, steps: Array) -> Array:
    """Least squares on the features that are clearly needed, taken in the order of their use.

    Each round sweeps one feature out of the moments, as stepwise regression does. This needs no
    LAPACK call, which could deadlock under `vmap`.
    """
    size = len(moments) - 1
    # Float32 cannot resolve a feature that the chosen ones almost span, nor a tiny residual.
    resolution = 1e-4 * jnp.diagonal(moments) + 1e-30
    is_simple = jnp.arange(size) < 2

    def best(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        swept, chosen = carry
        spread = jnp.diagonal(swept)[:-1]
        gain = jnp.where(~chosen & (spread > resolution[:-1]), swept[:-1, -1] ** 2 / spread, 0)
        noise = jnp.maximum(swept[-1, -1] - gain, 0) / jnp.maximum(steps - chosen.sum() - 1, 1e-3)
        is_clear = gain > jnp.maximum(_EVIDENCE * noise, 1e-2 * resolution[-1])
        # A constant or a termination extrapolates safely, so it goes before a look-alike.
        rank = jnp.where(is_clear, gain * jnp.where(is_simple, 4, 1), 0)
        return jnp.argmax(rank), is_clear.any() & (
            chosen.sum() < jnp.minimum(_MAX_TERMS, steps / 8)
        )

    def sweep(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        swept, chosen = carry
        k, _ = best(carry)
        row = swept[k] / swept[k, k]
        return (swept - jnp.outer(swept[:, k], row)).at[k].set(row), chosen.at[k].set(True)

    swept, chosen = jax.lax.while_loop(
        lambda c: best(c)[1], sweep, (moments, jnp.zeros(size, bool))
    )
    return jnp.where(chosen, swept[:-1, -1], 0)
