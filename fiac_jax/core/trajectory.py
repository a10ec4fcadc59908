"""What one rollout records, and what the losses see of it."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_envs.spaces import Space, Value


class Trajectory(struct.PyTreeNode):
    """`T` steps in each of `N` environments. Step t goes from `obs` to `next_obs` by `action`."""

    obs: Value  # [T, N, ...]
    action: Array  # [T, N, ...]
    reward: Array  # [T, N]: with the environment's reward noise
    next_obs: Value  # [T, N, ...]: the true successor, never the observation after a reset
    terminated: Array  # [T, N] bool: the task ended
    truncated: Array  # [T, N] bool: time ran out
    final: Array  # [T, N] bool: the return ends: a termination, or with `episodic` any end
    live: Array  # [T, N] bool: the step counts; with `episodic`, those after the episode do not
    time: Array  # [T, N] int32: steps since the episode began
    log_prob: Array  # [T, N]: of the action, under the policy that chose it
    distribution: Any  # [T, N]: that policy's whole distribution
    action_mask: Array | None  # [T, N, actions] bool: True where an action was allowed
    state_id: Array | None  # [T, N] int32, on a finite MDP
    next_state_id: Array | None  # [T, N] int32, on a finite MDP
    # With `normalize_returns`, the units that networks learn in, alike at all steps. Otherwise 1.
    reward_scale: Array  # [T, N]: of rewards and advantages; 1 until a reward has come
    value_scale: Array  # [T, N]: of a critic's outputs; 0 until a reward has come
    observation_space: Space = struct.field(pytree_node=False)
    action_space: Space = struct.field(pytree_node=False)

    @property
    def first(self) -> Array:
        """`[T, N]`: whether step t is the first of its episode."""
        return self.time == 0

    @property
    def stops(self) -> Array:
        """`[T, N]`: whether the episode or the rollout stops at t, so no step t + 1 follows."""
        return (self.terminated | self.truncated).at[-1].set(True)


class Batch(Trajectory):
    """A trajectory, or a minibatch of it, with what the critic made of it before the update.

    A minibatch of shuffled steps has `T = 1`: each step is a sequence of its own.
    """

    returns: Array  # [T, N]: the λ-return, which the critic is regressed on
    advantage: Array  # [T, N]: the weight of the action's log-probability, over `reward_scale`
    weight: Array  # [T, N]: how much the step counts in a mean; 0 if it is not live
    value: Any = None  # [T, N]: V(s) before the update, or Q or F if there is no V

    def mean(self, per_step: Array) -> Array:
        """The mean of `[T, N]` values in which steps that are not live count as zero.

        Dividing by the number of live steps, which depends on the policy, would bias the gradient.
        """
        return jnp.where(self.live, self.weight * per_step, 0).mean()
