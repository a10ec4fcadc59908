"""Update rules: how one trajectory becomes optimiser steps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_envs.checks import InputError
from fiac_jax.agents.agent import Agent, Heads
from fiac_jax.agents.objective import Losses, gradients, signal_of
from fiac_jax.agents.optimizers import descend
from fiac_jax.core.shuffle import shuffles
from fiac_jax.core.trajectory import Trajectory, select


class Result(NamedTuple):
    params: Heads
    opt_state: Heads
    losses: Losses
    grad_norm: Array  # []: the actor's, before clipping


class Rule(struct.PyTreeNode):
    """One optimiser step for each rollout."""

    def check(self, batch: int) -> None:
        """Raise if rollouts of `batch` steps do not suit this rule."""

    def apply(
        self,
        agent: Agent,
        params: Heads,
        opt_state: Heads,
        trajectory: Trajectory,
        key: Array,
        steps: Array,
    ) -> Result:
        grads, losses = gradients(agent, params, trajectory)
        params, opt_state, norm = descend(agent, params, opt_state, grads, steps)
        return Result(params, opt_state, losses, norm)


class Clipped(Rule):
    """PPO's rule: epochs of shuffled minibatches on a clipped ratio, with w normalised in each."""

    epochs: int = struct.field(pytree_node=False, default=4)
    minibatches: int = struct.field(pytree_node=False, default=4)
    clip: float = 0.2

    def check(self, batch: int) -> None:
        if batch % self.minibatches or batch < 2 * self.minibatches:
            raise InputError(
                f"minibatches={self.minibatches} must split rollout × num_envs = {batch} "
                "into equal parts of at least 2 steps"
            )

    def apply(
        self,
        agent: Agent,
        params: Heads,
        opt_state: Heads,
        trajectory: Trajectory,
        key: Array,
        steps: Array,
    ) -> Result:
        prediction = agent.critic.predict(params.critic, agent, trajectory)
        per_step = (signal_of(agent, prediction, trajectory), trajectory.log_prob, trajectory.live)

        def minibatch(carry: tuple[Heads, Heads], rows: Array) -> tuple[Any, Any]:
            signal, old_log_prob, live = select(per_step, rows)

            def surrogate(log_prob: Array, weight: Array) -> Array:
                ratio = jnp.exp(log_prob - old_log_prob)
                clipped = jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
                return jnp.minimum(ratio * weight, clipped * weight)

            signal = signal._replace(weight=_standardized(signal.weight, live))
            grads, losses = gradients(agent, carry[0], trajectory, rows, signal, surrogate)
            params, opt_state, norm = descend(agent, *carry, grads, steps)
            return (params, opt_state), (losses, norm)

        order = shuffles(key, self.epochs, trajectory.reward.size)
        rows = order.reshape(self.epochs * self.minibatches, -1)
        (params, opt_state), measured = jax.lax.scan(minibatch, (params, opt_state), rows)
        return Result(params, opt_state, *jax.tree.map(jnp.mean, measured))


def _standardized(weight: Array, live: Array) -> Array:
    count = jnp.maximum(live.sum(dtype=jnp.float32), 1)
    centred = jnp.where(live, weight - jnp.where(live, weight, 0).sum() / count, 0)
    return centred / (jnp.sqrt((centred**2).sum() / count) + 1e-8)
