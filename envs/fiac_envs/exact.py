"""Dynamic programming on finite MDPs, in float64 on the host."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.finite import FiniteMDP

# Stands in for γ = 1, where a state that never ends would make the system singular.
_ALMOST_ONE = 1 - 1e-13
_MAX_DENSE_STATES = 100


@dataclass(frozen=True)
class Evaluation:
    """The exact value of a policy, for one discount and horizon."""

    discounted_return: float  # expected, from the start distribution
    values: np.ndarray  # [states]
    action_values: np.ndarray  # [states, actions]
    end_probs: np.ndarray  # [states]: the chance that an episode terminates in each state
    unfinished: float  # the chance that it does not terminate within the horizon


def evaluate_exact(
    env: Any, probs: Any, gamma: float = 0.99, horizon: int | None = None
) -> Evaluation:
    """Evaluate the policy `probs`, `[states, actions]`, by dynamic programming in float64.

    Rewards after `horizon` steps count for nothing. With `horizon=None` there is no cut-off, even
    if the environment has a time limit.
    """
    mdp = require_finite(env, "evaluate_exact")
    gamma = checks.number("gamma", gamma, 0, 1)
    shape = (mdp.num_states, mdp.num_actions)
    if checks.finite_array("probs", probs).shape != shape:
        raise InputError(
            f"probs must have shape [states, actions] = {shape}, not {np.shape(probs)}"
        )
    probs = checks.distribution("probs", probs)
    if horizon is None:
        action_values = backup(mdp, state_values(mdp, probs[None], np.array([gamma]))[0], gamma)
        visits = visitation(mdp, probs, 1.0)
    else:
        horizon = checks.integer("horizon", horizon)
        action_values = action_values_by_time(mdp, probs, gamma, horizon)[0]
        visits = occupancy_by_time(mdp, probs, horizon).sum(axis=0)
    prob, successor, _, terminated = mdp.outcomes
    ending = visits[:, None, None] * probs[..., None] * prob * terminated
    end_probs = np.bincount(successor.ravel(), ending.ravel(), mdp.num_states)
    unfinished = max(0.0, 1 - float(end_probs.sum()))
    if gamma == 1 and horizon is None and unfinished > 1e-6:
        raise InputError("with gamma=1 this policy needs a horizon: some episodes never end")
    values = (probs * action_values).sum(axis=-1)
    return Evaluation(float(mdp.start @ values), values, action_values, end_probs, unfinished)


def require_finite(env: Any, purpose: str) -> FiniteMDP:
    """Return `env` if it has tables to compute with."""
    if not isinstance(env, FiniteMDP):
        name = getattr(env, "name", repr(env))
        raise InputError(f"{purpose} needs a finite MDP (one with tables), and {name} is not one")
    return env


def backup(mdp: FiniteMDP, values: np.ndarray, gamma: float) -> np.ndarray:
    """One Bellman step, from `[states]` values to `[states, actions]` values."""
    prob, successor, reward, terminated = mdp.outcomes
    return (prob * (reward + gamma * ~terminated * values[successor])).sum(axis=-1)


def state_values(mdp: FiniteMDP, probs: np.ndarray, gamma: np.ndarray) -> np.ndarray:
    """The values `[policies, states]` of `[policies, states, actions]`, each with its own γ."""
    mean_reward = (probs * backup(mdp, np.zeros(mdp.num_states), 0.0)).sum(axis=-1)
    return _solve(mdp, probs, gamma, mean_reward)


def visitation(mdp: FiniteMDP, probs: np.ndarray, gamma: float) -> np.ndarray:
    """The expected discounted number of visits to each state, with no horizon."""
    return _solve(mdp, probs[None], np.array([gamma]), mdp.start[None], forward=True)[0]


def action_values_by_time(
    mdp: FiniteMDP, probs: np.ndarray, gamma: float, horizon: int
) -> np.ndarray:
    """`[horizon, states, actions]`: the value at step t of the rewards before the horizon."""
    action_values = np.zeros((horizon + 1, *probs.shape))
    for t in reversed(range(horizon)):
        action_values[t] = backup(mdp, (probs * action_values[t + 1]).sum(axis=-1), gamma)
    return action_values[:-1]


def occupancy_by_time(mdp: FiniteMDP, probs: np.ndarray, horizon: int) -> np.ndarray:
    """`[horizon, states]`: the chance of being in each state, still running, at step t."""
    chance, (source, target) = _moves(mdp, probs[None])
    onward = sparse.csr_array((chance, (target, source)), shape=(mdp.num_states,) * 2)
    occupancy = [mdp.start]
    for _ in range(horizon - 1):
        occupancy.append(onward @ occupancy[-1])
    return np.stack(occupancy)


def optimal_policy(mdp: FiniteMDP, gamma: float) -> np.ndarray:
    """An optimal policy `[states, actions]`, by policy iteration."""
    probs = uniform_policy(mdp)
    while True:
        values = state_values(mdp, probs[None], np.array([gamma]))[0]
        action_values = backup(mdp, values, gamma)
        improves = action_values.max(axis=-1) > values + 1e-11 * np.abs(values).max()
        if not improves.any():
            return probs
        probs[improves] = np.eye(mdp.num_actions)[action_values.argmax(axis=-1)][improves]


def uniform_policy(mdp: FiniteMDP) -> np.ndarray:
    return np.full((mdp.num_states, mdp.num_actions), 1 / mdp.num_actions)


def share_of_optimum(mdp: FiniteMDP, discounted_return: Any, gamma: float) -> Any:
    """`(J − J_uniform) / (J* − J_uniform)`: 0 for the uniform policy, 1 for an optimal one."""
    policies = np.stack([uniform_policy(mdp), optimal_policy(mdp, gamma)])
    uniform, optimal = state_values(mdp, policies, np.full(2, gamma)) @ mdp.start
    return (discounted_return - uniform) / (optimal - uniform if optimal > uniform else np.nan)


def _moves(mdp: FiniteMDP, probs: np.ndarray) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """The chance, source and target of each non-terminating move, numbering states by policy."""
    prob, successor, _, terminated = mdp.outcomes
    state, action, _ = moves = np.nonzero(prob * ~terminated)
    offset = mdp.num_states * np.arange(len(probs))[:, None]
    chance = probs[:, state, action] * prob[moves]
    return chance.ravel(), ((offset + state).ravel(), (offset + successor[moves]).ravel())


def _solve(
    mdp: FiniteMDP, probs: np.ndarray, gamma: np.ndarray, known: np.ndarray, forward: bool = False
) -> np.ndarray:
    """Solve `x = known + γPx` for each policy, or with `forward`, `x = known + γPᵀx`."""
    chance, ends = _moves(mdp, probs * np.minimum(gamma, _ALMOST_ONE)[:, None, None])
    (rows, columns), states = ends[::-1] if forward else ends, mdp.num_states
    if states <= _MAX_DENSE_STATES:
        blocks = np.bincount(rows * states + columns % states, chance, known.size * states)
        systems = np.eye(states) - blocks.reshape(-1, states, states)
        return np.linalg.solve(systems, known[..., None])[..., 0]
    onward = sparse.csc_array((chance, (rows, columns)), shape=(known.size, known.size))
    system = sparse.eye_array(known.size, format="csc") - onward
    # A few entries a column leave nothing for SuperLU's dense panels to gain.
    return splu(system, relax=1, panel_size=1).solve(known.ravel()).reshape(known.shape)
