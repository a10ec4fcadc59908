"""Critics: what they predict, what they are regressed on, and what they tell the actor."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_envs.checks import InputError
from fiac_jax.agents.features import Feature, Window
from fiac_jax.agents.future_network import FutureNetwork
from fiac_jax.agents.networks import StateNetwork, Table
from fiac_jax.core.returns import targets
from fiac_jax.core.trajectory import Trajectory

if TYPE_CHECKING:
    from fiac_jax.agents.agent import Agent


class Prediction(NamedTuple):
    """A critic's outputs: `[T, N]`, or `[B]` for a minibatch. None where it has no such output."""

    value: Array | None  # V(s)
    next_value: Array | None  # V(s′), which no loss differentiates; anything where the task ended
    action_value: Array | None = None  # Q(s, a) or F(s, a, z)


class Assessment(NamedTuple):
    """What a critic makes of a trajectory. Each is `[T, N]`, and constant in both gradients."""

    target: Array  # y, which the critic is regressed on
    q: Array  # q̂, the estimate that weights the score
    baseline: Array | None  # subtracted from q̂ if the agent's `baseline` is on


class Critic(struct.PyTreeNode):
    """The base of all critics. Numbers are pytree leaves; mark other fields `pytree_node=False`."""

    @property
    def td_safe(self) -> bool:
        """Whether bootstrapping finds the true value. If not, `lam` defaults to 1."""
        return True

    def init(self, key: Array, agent: Agent, trajectory: Trajectory) -> Any:
        """Return the parameters, with any other state. `trajectory` gives shapes only."""
        raise InputError(f"{type(self).__name__} must implement init")

    def predict(
        self, params: Any, agent: Agent, trajectory: Trajectory, rows: Array | None = None
    ) -> Prediction:
        """Predict for every step, or for the `[B]` steps `rows`, numbered `t * N + n`."""
        raise InputError(f"{type(self).__name__} must implement predict")

    def assess(self, prediction: Prediction, agent: Agent, trajectory: Trajectory) -> Assessment:
        """Turn the predictions for every step into targets and the actor's estimates."""
        raise InputError(f"{type(self).__name__} must implement assess")

    def loss(self, prediction: Prediction, target: Array) -> Array:
        """The loss of each step: ½(y − estimate)², summed over the critic's estimates."""
        estimates = (prediction.value, prediction.action_value)
        return jnp.asarray(sum(0.5 * (target - x) ** 2 for x in estimates if x is not None))

    def refresh(self, params: Any) -> Any:
        """Update, after each rollout, any state that gradients do not: a target network, say."""
        return params


class StateCritic(Critic):
    """V(s), regressed on λ-returns.

    Attributes:
        one_step: q̂ is `r + γV(s′)` if true, and the λ-return if false.
        bootstrap_offset: a deliberate fault, added to every nonterminal next value.
    """

    one_step: bool = struct.field(pytree_node=False, default=False)
    bootstrap_offset: float = 0.0

    def init(self, key: Array, agent: Agent, trajectory: Trajectory) -> Any:
        return self._network(agent, trajectory).init(key, trajectory.obs[0])

    def predict(
        self, params: Any, agent: Agent, trajectory: Trajectory, rows: Array | None = None
    ) -> Prediction:
        network: Any = self._network(agent, trajectory)

        def value_at(params: Any, obs: Array) -> Array:
            return network.apply(params, obs).ravel()

        value, next_value = trajectory.evaluate(functools.partial(value_at, params), rows)
        if rows is None and len(value) > 1 and not trajectory.has_few_states(value.size):
            frozen_params, frozen = jax.lax.stop_gradient((params, value))
            next_value = trajectory.shifted(frozen, functools.partial(value_at, frozen_params))
        return Prediction(value, next_value)

    def assess(self, prediction: Prediction, agent: Agent, trajectory: Trajectory) -> Assessment:
        next_t = jnp.asarray(prediction.next_value) + self.bootstrap_offset
        target = targets(trajectory, next_t, agent.gamma, agent.lam)
        q = targets(trajectory, next_t, agent.gamma, 0.0) if self.one_step else target
        return Assessment(target, q, prediction.value)

    def _network(self, agent: Agent, trajectory: Trajectory) -> nn.Module:
        return StateNetwork(agent.network, trajectory.observation_space, 1)


class FutureCritic(Critic):
    """F(s, a, z), learned by SARSA(λ). With no feature it is Q(s, a).

    A separate V(s), regressed on the same targets, is the baseline, and the bootstrap where
    collection stops. It never sees z, which would bias the gradient.

    Attributes:
        feature: a `Window`, a `FinalReward`, None, or a function of the `Trajectory`.
        embed: the width of the embeddings, and of each slot of a window.
    """

    feature: Feature = struct.field(pytree_node=False, default=Window(states=20, actions=20))
    embed: int = struct.field(pytree_node=False, default=8)

    @property
    def td_safe(self) -> bool:
        return self.feature is None or getattr(self.feature, "td_safe", False)

    def init(self, key: Array, agent: Agent, trajectory: Trajectory) -> Any:
        if isinstance(agent.network, Table):
            raise InputError("a Table holds V(s) only: give this critic a network such as MLP()")
        future_key, value_key = jax.random.split(key)
        params = {"future": self._network(agent).init(future_key, trajectory, None)}
        # The paper's algorithm has no V: it subtracts no baseline, and never bootstraps at a stop.
        if agent.baseline or not agent.episodic:
            params["value"] = StateCritic().init(value_key, agent, trajectory)
        return params

    def predict(
        self, params: Any, agent: Agent, trajectory: Trajectory, rows: Array | None = None
    ) -> Prediction:
        f_t: Any = self._network(agent).apply(params["future"], trajectory, rows)
        if "value" not in params:
            return Prediction(None, None, f_t)
        of_state = StateCritic().predict(params["value"], agent, trajectory, rows)
        return of_state._replace(action_value=f_t)

    def assess(self, prediction: Prediction, agent: Agent, trajectory: Trajectory) -> Assessment:
        f_t = jnp.asarray(prediction.action_value)
        v_tp1 = 0.0 if prediction.next_value is None else prediction.next_value
        next_t = jnp.where(trajectory.stops, v_tp1, jnp.roll(f_t, -1, axis=0))
        return Assessment(
            targets(trajectory, next_t, agent.gamma, agent.lam), f_t, prediction.value
        )

    def _network(self, agent: Agent) -> nn.Module:
        return FutureNetwork(agent.network, self.feature, self.embed)
