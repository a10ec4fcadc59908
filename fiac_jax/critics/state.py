"""The critic of the state, V(s)."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fiac_envs import checks
from fiac_jax.core.arrays import Memory, Params, Scalar, Tree, over_steps, take
from fiac_jax.core.returns import targets
from fiac_jax.core.settings import setting
from fiac_jax.core.trajectory import Trajectory
from fiac_jax.critics.critic import Assessment, Critic, Prediction
from fiac_jax.networks.network import Bound, Network, bind, is_looked_up


class StateCritic(Critic):
    """V(s), regressed on λ-returns. With memory, s is the history of observations."""

    one_step: bool = setting(
        False, checks.flag, "The advantage is the one-step TD error, and not GAE.", static=True
    )

    @property
    def needs_sequences(self) -> bool:
        return False

    def init(self, key: Array, network: nn.Module, trajectory: Trajectory) -> Params:
        first_step = take((trajectory.obs, trajectory.first), slice(1))
        return Network(network, trajectory.observation_space, 1).init(key, None, *first_step)

    def predict(
        self, params: Params, network: nn.Module, trajectory: Trajectory, memory: Memory = None
    ) -> Prediction:
        module, steps = Network(network, trajectory.observation_space, 1), trajectory.reward.size
        v = bind(module, params, steps)
        memories, value = v(memory, trajectory.obs, trajectory.first)
        value = value[..., 0]
        # A successor is seen with the memory of the step before it, even at a time limit.
        successors = (memories, trajectory.next_obs)
        if len(value) == 1 or is_looked_up(module, steps):
            next_value = over_steps(_one_step_of(v), successors)
        else:
            params, successors, known = jax.lax.stop_gradient((params, successors, value))
            next_value = next_values(
                _one_step_of(bind(module, params, steps)), trajectory, successors, known
            )
        scale = trajectory.value_scale
        return Prediction(scale * value, scale * next_value, memory=take(memories, -1))

    def assess(
        self, prediction: Prediction, trajectory: Trajectory, gamma: Scalar, lam: Scalar
    ) -> Assessment:
        next_t = jnp.asarray(prediction.next_value)
        target = targets(trajectory, next_t, gamma, lam)
        q = targets(trajectory, next_t, gamma, 0.0) if self.one_step else target
        return Assessment(target, q, prediction.value)


class OffsetCritic(StateCritic):
    """The lesson's faulty critic: it adds a constant to every value that it bootstraps on."""

    bootstrap_offset: float = setting(
        0.0, checks.number, "A deliberate fault, added to every nonterminal next value."
    )

    def assess(
        self, prediction: Prediction, trajectory: Trajectory, gamma: Scalar, lam: Scalar
    ) -> Assessment:
        faulty = jnp.asarray(prediction.next_value) + self.bootstrap_offset
        return super().assess(prediction._replace(next_value=faulty), trajectory, gamma, lam)


def next_values(
    v: Callable[[Tree], Array], trajectory: Trajectory, successors: Tree, value: Array
) -> Array:
    """`v` at `[T, N]` successors, given its `value` at each step, except after a termination.

    A successor is usually the next step, so only those where collection stops need evaluating.
    """
    time, env = jnp.arange(len(value))[:, None], jnp.arange(value.shape[1])

    def fill_first_gap(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        values, gaps = carry
        first = jnp.argmax(gaps, axis=0)
        filled = gaps & (time == first[None])
        return jnp.where(filled, v(take(successors, (first, env)))[None], values), gaps ^ filled

    start = (jnp.roll(value, -1, axis=0), trajectory.stops & ~trajectory.terminated)
    return jax.lax.while_loop(lambda carry: carry[1].any(), fill_first_gap, start)[0]


def _one_step_of(v: Bound) -> Callable[[Tree], Array]:
    def at(successors: tuple[Memory, Any]) -> Array:
        memory, obs = successors
        goes_on = jnp.zeros((1, len(jax.tree.leaves(obs)[0])), bool)
        return v(memory, take(obs, None), goes_on)[1].ravel()

    return at
