"""The reward model's two predictions, and how much of what they leave is passed on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_envs.finite.mdp import FiniteMDP
from fiac_envs.spaces import Discrete
from fiac_envs.task import Task
from fiac_jax.core.trajectory import Trajectory
from fiac_jax.critics.rewards.evidence import Credit, Evidence
from fiac_jax.critics.rewards.inputs import Hasher, Kinds, Scaler, vector
from fiac_jax.critics.rewards.network import Network
from fiac_jax.critics.rewards.table import Table

_ROWS = 2**14
_FAMILIAR = 200  # After this many visits, a transition's own mean counts as much as the network.
# A residual is kept if it alone would make its transition's mean clear, in typical residuals. The
# bar starts as if after some visits, so that the tails of noise stay under it.
_OUTLIER, _LEAST_VISITS = 8.0, 40


class Smooth(NamedTuple):
    """The network, with what it needs. Indices alone leave it nothing to generalise from."""

    scaler: Scaler
    network: Network
    evidence: Evidence


class Moments(NamedTuple):
    """Recent means, over live steps."""

    root: Array  # of √|residual|, whose square is a typical size that outliers hardly move
    residual: Array  # of its square
    target: Array  # of the square of what the network is fitted to
    mean: Array  # of r̄
    variance: Array  # of r̄


class RewardStats(NamedTuple):
    steps: Array  # []: live ones
    moments: Moments
    hasher: Hasher
    table: Table
    smooth: Smooth | None
    credit: Credit


class _Fit(NamedTuple):
    """`[T, N]` each."""

    mean: Array  # r̄
    tabled: Array  # the table's part of it
    pooled: Array  # the part of that which all transitions of a kind share
    proposed: Array  # what the network would add to the table's, if it were wholly trusted
    visits: Array  # to the very same transition


class RewardModel(struct.PyTreeNode):
    """Replaces each reward with r̄(o, a, o′, terminated), as fitted before this rollout.

    It sees what the agent sees. Where transitions repeat, a table converges to their mean rewards.
    Elsewhere a network generalises, as far as it has predicted rewards that it had not yet seen.
    What neither explains is passed on where it may be more than noise. Learned rewards are due to
    Romoff et al. (2018), *Reward Estimation for Variance Reduction in Deep Reinforcement Learning*.
    """

    def init(self, key: Array, env: Task, trajectory: Trajectory) -> Any:
        """Return the statistics before any data. `trajectory` gives shapes only."""
        space, kinds = trajectory.observation_space, Kinds.of(trajectory)
        network_key, credit_key = jax.random.split(key)
        smooth = None
        if not kinds.is_indexed:
            size = jax.eval_shape(vector, trajectory).shape[-1]
            smooth = Smooth(Scaler.of(size), Network.of(network_key, size), Evidence.empty())
        return RewardStats(
            jnp.float32(0),
            Moments(*jnp.zeros(len(Moments._fields), jnp.float32)),
            Hasher.of(trajectory, isinstance(env, FiniteMDP)),
            Table.of(_rows(env), kinds),
            smooth,
            Credit.of(credit_key, space.size if smooth else 1, trajectory),
        )

    def predict(self, stats: Any, trajectory: Trajectory) -> Array:
        """The rewards to learn from, `[T, N]`."""
        fit = _fit(stats, trajectory)
        residual, moments = trajectory.reward - fit.mean, _moments(stats, trajectory, fit)
        kept = stats.credit.evidence.belief
        if stats.smooth:
            # The network errs a little everywhere. With no noise left, the policy would chase that.
            as_large_as_the_means = jnp.sqrt(_ratio(moments.variance, moments.residual))
            kept = jnp.clip(stats.smooth.evidence.belief * as_large_as_the_means, kept, 1)
        bar = _OUTLIER * moments.root**2 * jnp.sqrt(_LEAST_VISITS + fit.visits)
        return fit.mean + jnp.where(jnp.abs(residual) > bar, 1, kept) * residual

    def updated(self, stats: Any, trajectory: Trajectory) -> Any:
        """The statistics with a trajectory's live steps added."""
        fit, live, reward = _fit(stats, trajectory), trajectory.live, trajectory.reward
        moments, fade = _moments(stats, trajectory, fit), _fade(stats, trajectory)

        def standardized(x: Array, mean_square: Array = moments.target) -> Array:
            return jnp.where(live, _ratio(x, jnp.sqrt(mean_square)), 0)

        if smooth := stats.smooth:
            scaler = smooth.scaler.updated(vector(trajectory), live, 1 - jnp.sqrt(fade))
            x = scaler(vector(trajectory))
            network = smooth.network.updated(x, standardized(reward - fit.pooled), live)
            tested = map(standardized, (fit.proposed, reward - fit.tabled))
            smooth = Smooth(scaler, network, smooth.evidence.updated(*tested, fade))
            obs = x[..., : trajectory.observation_space.size]
        else:  # So far apart, neighbouring indices get unrelated features.
            obs = 16 * jnp.float32(trajectory.obs)[..., None]
        hasher = stats.hasher.updated(trajectory, stats.steps)
        residual = standardized(reward - fit.mean, moments.residual)
        return RewardStats(
            stats.steps + live.sum(dtype=jnp.float32),
            moments,
            hasher,
            stats.table.updated(hasher.cells(trajectory), reward, live),
            smooth,
            stats.credit.updated(trajectory, obs, residual, fade),
        )


def _rows(env: Task) -> int:
    """Room for every transition of a finite MDP, and for a few from each index and action."""
    if isinstance(env, FiniteMDP):
        return 3 * env.outcomes.prob.size
    if isinstance(env.observation_space, Discrete):
        return max(_ROWS, 8 * env.observation_space.n * env.action_space.size)
    return _ROWS


def _fit(stats: RewardStats, trajectory: Trajectory) -> _Fit:
    tabled, pooled, visits = stats.table.predict(stats.hasher.cells(trajectory))
    visits *= stats.hasher.is_complete(trajectory)
    if stats.smooth is None:
        return _Fit(tabled, tabled, pooled, jnp.zeros_like(tabled), visits)
    scaler, network, evidence = stats.smooth
    output = jnp.sqrt(stats.moments.target) * network.predict(scaler(vector(trajectory)))
    proposed = (pooled + output - tabled) / (1 + visits / _FAMILIAR)
    trust = evidence.belief * jnp.clip(evidence.slope, 0, 1)
    return _Fit(tabled + trust * proposed, tabled, pooled, proposed, visits)


def _moments(stats: RewardStats, trajectory: Trajectory, fit: _Fit) -> Moments:
    """With this rollout taken in."""
    share, live = 1 - _fade(stats, trajectory), trajectory.live

    def blended(earlier: Array, per_step: Array) -> Array:
        return earlier + share * (per_step.mean(where=live) - earlier)

    residual, before = trajectory.reward - fit.mean, stats.moments
    mean = blended(before.mean, fit.mean)
    return Moments(
        root=blended(before.root, jnp.sqrt(jnp.abs(residual))),
        residual=blended(before.residual, residual**2),
        target=blended(before.target, (trajectory.reward - fit.pooled) ** 2),
        mean=mean,
        variance=blended(before.variance, (fit.mean - mean) ** 2),
    )


def _fade(stats: RewardStats, trajectory: Trajectory) -> Array:
    """The weight left to earlier steps, so that step n counts in proportion to n."""
    return (stats.steps / (stats.steps + trajectory.live.sum(dtype=jnp.float32))) ** 2


def _ratio(x: Array, y: Array) -> Array:
    return jnp.where(y > 0, x / jnp.where(y > 0, y, 1), 0)
