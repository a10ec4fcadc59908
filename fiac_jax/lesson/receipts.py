"""One transition of the tabular learner laid open, using the training code's own functions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fiac_envs.finite.mdp import FiniteMDP
from fiac_jax.algorithms.agent import Agent
from fiac_jax.algorithms.model import ActorCritic, acting
from fiac_jax.algorithms.state import RunnerState
from fiac_jax.algorithms.update import as_float32, collect, gradients, learn, with_advantages
from fiac_jax.core.rollout import rollout
from fiac_jax.core.trajectory import Trajectory

CHUNK = 256


class Receipt(NamedTuple):
    """One transition, with every quantity as it was before the update."""

    t: Any  # moves since the episode began
    cell: Any
    action: Any  # 0 up, 1 right, 2 down, 3 left
    reward: Any
    next_cell: Any
    terminal: Any  # it reached the goal or the hazard
    cut_off: Any  # it reached the move limit, and the target still bootstraps
    logits: Any  # [actions], at `cell`
    probs: Any  # [actions], at `cell`
    value: Any  # V(cell)
    next_value: Any  # the stored V(next_cell), before any offset
    target: Any  # y
    delta: Any  # y − V(cell)
    weight: Any  # γᵗ δ
    actor_ascent: Any  # [cells, actions]: ∇ of weight · log π, which the actor follows
    critic_gradient: Any  # [cells]: ∇ of ½(V − y)², which the critic goes against


class GradientCheck(NamedTuple):
    """Central differences of each objective, and their largest gap from the receipt's gradient."""

    actor: np.ndarray  # [cells, actions]
    critic: np.ndarray  # [cells]
    actor_error: float
    critic_error: float


def tables(params: ActorCritic) -> tuple[Any, Any]:
    """The logits `[cells, actions]` and the values `[cells]`."""
    logits, values = jax.tree.leaves(params)
    return logits, values[:, 0]


@jax.jit
def take_steps(
    agent: Agent, mdp: FiniteMDP, state: RunnerState, count: Array
) -> tuple[RunnerState, Receipt]:
    """Up to `CHUNK` updates. One program serves every count, so a count never changes a result."""

    def step(state: RunnerState) -> tuple[RunnerState, Receipt]:
        collected, trajectory, ended = collect(agent, mdp, state)
        receipt = _receipt(agent, state.model.params, trajectory)
        return learn(agent, collected, trajectory, ended)[0], receipt

    def record(i: Array, carry: tuple[RunnerState, Receipt]) -> tuple[RunnerState, Receipt]:
        state, receipt = step(carry[0])
        return state, jax.tree.map(lambda rows, row: rows.at[i].set(row), carry[1], receipt)

    shapes = jax.eval_shape(step, state)[1]
    blank = jax.tree.map(lambda leaf: jnp.zeros((CHUNK, *leaf.shape), leaf.dtype), shapes)
    return jax.lax.fori_loop(0, count, record, (state, blank))


@jax.jit
def imagine(
    agent: Agent, mdp: FiniteMDP, state: RunnerState, cell: Array, action: Array, t: Array
) -> Receipt:
    """The receipt that taking `action` in `cell` at move `t` would give."""
    cell, action, t = (jnp.full(1, x, jnp.int32) for x in (cell, action, t))
    running = state.running._replace(env_state=cell, time=t)
    act = acting(agent.network, state.model, steps=1)

    def forced(*inputs: Any) -> tuple[None, Array, Any]:
        return None, action, act(*inputs)[2]

    noise, key = jnp.zeros((1, 1), jnp.float32), jax.random.key(0)
    trajectory = rollout(mdp, forced, noise, running, key, 1.0, None)[1]
    return _receipt(agent, state.model.params, trajectory)


def finite_differences(receipt: Receipt, step: float = 1e-5) -> GradientCheck:
    """Differentiate the two objectives separately in float64, with target and weight frozen."""

    def actor_objective(change: np.ndarray) -> float:
        logits = receipt.logits + change[receipt.cell]
        return receipt.weight * (logits[receipt.action] - np.logaddexp.reduce(logits))

    def critic_loss(change: np.ndarray) -> float:
        return 0.5 * (receipt.value + change[receipt.cell] - receipt.target) ** 2

    def slopes(objective: Any, like: np.ndarray) -> np.ndarray:
        nudges = step * np.eye(like.size).reshape(-1, *like.shape)
        return np.reshape([objective(x) - objective(-x) for x in nudges], like.shape) / (2 * step)

    actor = slopes(actor_objective, receipt.actor_ascent)
    critic = slopes(critic_loss, receipt.critic_gradient)
    gaps = (actor - receipt.actor_ascent, critic - receipt.critic_gradient)
    return GradientCheck(actor, critic, *(float(np.abs(gap).max()) for gap in gaps))


def _receipt(agent: Agent, params: ActorCritic, trajectory: Trajectory) -> Receipt:
    agent = as_float32(agent)
    prediction = agent.critic.predict(params.critic, agent.network, trajectory)
    batch = with_advantages(agent, prediction, trajectory)
    target, weight = batch.returns[0, 0], batch.advantage[0, 0]
    actor_descent, critic_gradient = tables(
        gradients(agent, params, batch, ActorCritic(None, None))[0]
    )
    logits, values = tables(params)
    cell, next_cell = trajectory.obs[0, 0], trajectory.next_obs[0, 0]
    return Receipt(
        t=trajectory.time[0, 0],
        cell=cell,
        action=trajectory.action[0, 0],
        reward=trajectory.reward[0, 0],
        next_cell=next_cell,
        terminal=trajectory.terminated[0, 0],
        cut_off=trajectory.truncated[0, 0] & ~trajectory.terminated[0, 0],
        logits=logits[cell],
        probs=jax.nn.softmax(logits[cell]),
        value=values[cell],
        next_value=values[next_cell],
        target=target,
        delta=target - values[cell],
        weight=weight,
        actor_ascent=0 - actor_descent,
        critic_gradient=critic_gradient,
    )
