"""What a critic is: what it predicts, what it is regressed on, and what it tells the actor."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_envs.checks import InputError
from fiac_jax.core.arrays import Memory, Params, Scalar
from fiac_jax.core.trajectory import Trajectory


class Prediction(NamedTuple):
    """A critic's outputs, each `[T, N]`. None where it has no such output."""

    value: Array | None  # V(s)
    next_value: Array | None  # V(s′), which no loss differentiates; anything where the task ended
    action_value: Array | None = None  # Q(s, a) or F(s, a, z)
    memory: Memory = None  # [N, ...]: after the last step, if the network has memory


class Assessment(NamedTuple):
    """What a critic makes of a trajectory. Each is `[T, N]`, and constant in both gradients."""

    target: Array  # the λ-return, which the critic is regressed on
    q: Array  # its estimate of the return after the action that was taken
    baseline: Array | None  # the advantage is `q − baseline`, if the agent's `baseline` is on


class Critic(struct.PyTreeNode):
    """The base of all critics. Numbers are pytree leaves; mark other fields `pytree_node=False`.

    `network` is the agent's torso, of which each of the critic's networks makes its own copy.
    """

    @property
    def td_safe(self) -> bool:
        """Whether bootstrapping finds the true value. If not, `lam` defaults to 1."""
        return True

    @property
    def needs_sequences(self) -> bool:
        """Whether an estimate depends on other steps, so that minibatches must keep their order."""
        return True

    def init(self, key: Array, network: nn.Module, trajectory: Trajectory) -> Params:
        """Return the parameters, with any other state. `trajectory` gives shapes only."""
        raise InputError(f"{type(self).__name__} must implement init")

    def predict(
        self, params: Params, network: nn.Module, trajectory: Trajectory, memory: Memory = None
    ) -> Prediction:
        """Predict for every step. `memory` is that of the prediction for the rollout before."""
        raise InputError(f"{type(self).__name__} must implement predict")

    def assess(
        self, prediction: Prediction, trajectory: Trajectory, gamma: Scalar, lam: Scalar
    ) -> Assessment:
        """Turn the predictions for a whole rollout into targets, and into the actor's estimates."""
        raise InputError(f"{type(self).__name__} must implement assess")

    def loss(self, prediction: Prediction, target: Array) -> Any:
        """The loss of each step: ½(target − estimate)², summed over the critic's estimates.

        It may also return `(loss, metrics)`, where `metrics` is a dict of values to log.
        """
        estimates = (prediction.value, prediction.action_value)
        return jnp.asarray(sum(0.5 * (target - x) ** 2 for x in estimates if x is not None))

    def refresh(self, params: Params) -> Params:
        """Update, after each rollout, any state that gradients do not: a target network, say."""
        return params

    def for_agent(self, baseline: bool, episodic: bool) -> "Critic":
        """This critic, without any network that an agent with these two settings never reads."""
        return self
