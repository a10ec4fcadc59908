"""The two objectives, whose gradients come from one pass and from the same parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fiac_jax.agents.agent import Agent, Heads
from fiac_jax.agents.critics import Prediction
from fiac_jax.agents.distributions import Distribution
from fiac_jax.agents.networks import Actor
from fiac_jax.core.trajectory import Trajectory, select


class Signal(NamedTuple):
    """What each step teaches, held constant in both gradients."""

    target: Array  # [T, N]: y, for the critic
    weight: Array  # [T, N]: w, for the actor's score


class Losses(NamedTuple):
    """Sums over live steps, divided by the number of all steps."""

    critic_loss: Array  # []
    entropy: Array  # []


def policy_of(
    agent: Agent, params: Any, trajectory: Trajectory, rows: Array | None = None
) -> Distribution:
    """The actor's distribution at every step, or at the steps `rows`."""
    actor = Actor(agent.network, trajectory.observation_space, trajectory.action_space)
    return trajectory.evaluate(lambda obs: actor.apply(params, obs), rows)[0]


def signal_of(agent: Agent, prediction: Prediction, trajectory: Trajectory) -> Signal:
    """`w_t = (γᵗ if discount_weighting) · (q̂_t − (V(s_t) if baseline))`, and the target y_t."""
    target, weight, baseline = agent.critic.assess(
        jax.lax.stop_gradient(prediction), agent, trajectory
    )
    if agent.baseline and baseline is not None:
        weight -= baseline
    if agent.discount_weighting:
        weight *= agent.gamma ** trajectory.time.astype(jnp.float32)
    return Signal(target, weight)


def score(log_prob: Array, weight: Array) -> Array:
    """The term whose gradient is the policy gradient's estimate."""
    return weight * log_prob


def gradients(
    agent: Agent,
    params: Heads,
    trajectory: Trajectory,
    rows: Array | None = None,
    signal: Signal | None = None,
    surrogate: Callable[[Array, Array], Array] = score,
) -> tuple[Heads, Losses]:
    """The raw gradients, for descent, of the actor's and the critic's mean losses.

    By default they cover every step, and the critic's one forward pass also gives the signal. A
    minibatch passes its `rows`, their `signal`, and the `surrogate` to use in place of the score.
    """
    action, live = select((trajectory.action, trajectory.live), rows)

    def mean(per_step: Array) -> Array:
        # Dividing by the realised length of an episode would bias the gradient.
        return jnp.where(live, per_step, 0).mean()

    def loss(params: Heads) -> tuple[Array, Losses]:
        prediction = agent.critic.predict(params.critic, agent, trajectory, rows)
        target, weight = signal_of(agent, prediction, trajectory) if signal is None else signal
        policy = policy_of(agent, params.actor, trajectory, rows)
        losses = Losses(mean(agent.critic.loss(prediction, target)), mean(policy.entropy))
        gain = mean(surrogate(policy.log_prob(action), weight)) + agent.entropy * losses.entropy
        return losses.critic_loss - gain, losses

    return jax.grad(loss, has_aux=True)(params)
