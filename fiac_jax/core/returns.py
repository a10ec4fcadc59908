"""The one λ-return."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from fiac_jax.core.arrays import Scalar
from fiac_jax.core.trajectory import Trajectory


def lambda_returns(r_t: Array, discount_t: Array, next_t: Array, lambda_t: Array) -> Array:
    """`y_t = r_t + discount_t · ((1 − λ_t) · next_t + λ_t · y_{t+1})`, backwards over `[T, ...]`.

    `next_t` estimates the return after step t. The last step has no `y_{t+1}`: give it λ = 0.
    """
    chex.assert_equal_shape([r_t, discount_t, next_t, lambda_t])

    def backward(y_tp1: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        bootstrapped, trace = step
        y_t = bootstrapped + trace * y_tp1
        return y_t, y_t

    terms = (r_t + discount_t * (1 - lambda_t) * next_t, discount_t * lambda_t)
    return jax.lax.scan(backward, jnp.zeros_like(terms[0][0]), terms, reverse=True)[1]


def targets(trajectory: Trajectory, next_t: Array, gamma: Scalar, lam: Scalar) -> Array:
    """λ-returns `[T, N]`, where `next_t` is the critic's estimate of the return after step t.

    Nothing follows a `final` step. At a time limit or the rollout's end, there is no next step to
    take the return of, so the target bootstraps wholly on `next_t`.
    """
    discount_t = jnp.where(trajectory.final, 0, gamma)
    return lambda_returns(
        trajectory.reward, discount_t, next_t, jnp.where(trajectory.stops, 0, lam)
    )
