"""The sizes of a task's rewards and returns, which are the units that the networks learn in."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_jax.core.arrays import Scalar
from fiac_jax.core.trajectory import Trajectory


class Scales(struct.PyTreeNode):
    """The mean squares of the reward `r_t` and of the discounted return `G_t`, over live steps.

    Step n of a run counts in proportion to n, so they follow the policy, ever more smoothly.

    They need no critic and wait for no episode to end. A reward adds `γᵏ r` to the return k steps
    before it, and so `r² Σ γ²ᵏ + 2 r Σ γᵏ G` to `Σ G²`. Those two sums are kept as traces.
    """

    steps: Array  # []
    mean_squares: Array  # [2]: of rewards and of returns; 0 until a reward has come
    traces: Array  # [2, N]: for the episode that is running in each environment

    @classmethod
    def of(cls, num_envs: int) -> Self:
        zeros = jnp.zeros((2, num_envs), jnp.float32)
        return cls(jnp.float32(0), zeros[:, 0], zeros)

    def attached_to(self, trajectory: Trajectory) -> Trajectory:
        of_rewards, of_returns = jnp.sqrt(jax.lax.stop_gradient(self.mean_squares))
        # A critic must span the returns and yet resolve one reward, so its unit lies between.
        of_values = 2 * jnp.sqrt(of_rewards * of_returns)
        return trajectory.replace(
            reward_scale=jnp.full_like(trajectory.reward, jnp.where(of_rewards > 0, of_rewards, 1)),
            value_scale=jnp.full_like(trajectory.reward, of_values),
        )

    def updated(self, trajectory: Trajectory, gamma: Scalar) -> Self:
        def forward(traces: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            reward, discount = step
            weight, before = 1 + discount**2 * traces[0], discount * traces[1]
            after = before + weight * reward
            return jnp.stack([weight, after]), reward * (before + after)

        reward = jnp.where(trajectory.live, trajectory.reward, 0)
        discount = jnp.where(trajectory.first, 0, gamma)
        traces, growth = jax.lax.scan(forward, self.traces, (reward, discount))
        added = trajectory.live.sum(dtype=jnp.float32)
        steps, latest = self.steps + added, jnp.stack([(reward**2).sum(), growth.sum()]) / added
        share = added / steps * (2 - added / steps)
        of_rewards, of_returns = self.mean_squares + share * (latest - self.mean_squares)
        # Rewards that cancel earlier ones take back more than those added, when they weighed less.
        mean_squares = jnp.stack([of_rewards, jnp.maximum(of_returns, of_rewards / 4)])
        return self.replace(steps=steps, mean_squares=mean_squares, traces=traces)
