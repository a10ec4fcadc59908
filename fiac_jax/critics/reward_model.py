"""The factored critic's part: an estimate of each transition's mean reward."""

from typing import Any

from flax import struct
from jax import Array

from fiac_envs.finite.mdp import FiniteMDP
from fiac_envs.task import Task
from fiac_jax.core.trajectory import Trajectory
from fiac_jax.critics.reward_regression import RewardRegression
from fiac_jax.critics.reward_table import RewardTable


class RewardModel(struct.PyTreeNode):
    """Replaces each reward with r̄(s, a, s′, terminated), as fitted before this rollout.

    It averages over all data ever seen and estimates the noise by itself. On a finite MDP it
    converges to the true means; elsewhere it is a regression, so it approximates. Learned rewards
    are due to Romoff et al. (2018), *Reward Estimation for Variance Reduction in Deep
    Reinforcement Learning*.
    """

    def init(self, key: Array, env: Task, trajectory: Trajectory) -> Any:
        """Return the statistics before any data. `trajectory` gives shapes only."""
        if isinstance(env, FiniteMDP):
            return RewardTable.of(env)
        return RewardRegression.of(key, trajectory)

    def predict(self, stats: Any, trajectory: Trajectory) -> Array:
        """The rewards to learn from, `[T, N]`."""
        return stats.predict(trajectory)

    def updated(self, stats: Any, trajectory: Trajectory) -> Any:
        """The statistics with a trajectory's live steps added."""
        return stats.updated(trajectory)
