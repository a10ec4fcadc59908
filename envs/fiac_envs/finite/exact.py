"""Dynamic programming on finite MDPs, in float64 on the host."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.finite import chains
from fiac_envs.finite.mdp import FiniteMDP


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
    if the environment has a time limit, unless that is part of the task (`ends_at_limit`).
    """
    mdp = require_finite(env, "evaluate_exact")
    gamma = checks.number("gamma", gamma, 0, 1)
    shape = (mdp.num_states, mdp.num_actions)
    if checks.finite_array("probs", probs).shape != shape:
        raise InputError(
            f"probs must have shape [states, actions] = {shape}, not {np.shape(probs)}"
        )
    probs = checks.distribution("probs", probs)
    for state, action in np.argwhere((probs > 0) & ~mdp.allowed)[:1]:
        raise InputError(f"probs gives action {action} a chance in state {state}, which masks it")
    if horizon is not None:
        horizon = min(checks.integer("horizon", horizon), mdp.horizon or horizon)
    horizon = horizon or mdp.horizon
    action_values = backup(
        mdp, state_values(mdp, probs[None], gamma, horizon and horizon - 1)[0], gamma
    )
    if horizon is None:
        visits = chains.visits_before_ending(mdp, probs)
    else:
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


def state_values(
    mdp: FiniteMDP, probs: np.ndarray, gamma: Any, horizon: int | None = None
) -> np.ndarray:
    """The values `[policies, states]` of `[policies, states, actions]`. Each may have its own γ."""
    mean_reward = np.einsum("sao,sao->sa", mdp.outcomes.prob, mdp.outcomes.reward)
    rewards = np.einsum("psa,sa->ps", probs, mean_reward)
    return chains.discounted_sums(mdp, probs, gamma, rewards, horizon)


def start_values(mdp: FiniteMDP, probs: np.ndarray, gamma: Any) -> np.ndarray:
    """The discounted return of each of `[policies, states, actions]`, over the task's horizon."""
    return state_values(mdp, probs, gamma, mdp.horizon) @ mdp.start


def visitation(mdp: FiniteMDP, probs: np.ndarray, gamma: float) -> np.ndarray:
    """The expected discounted number of visits to each state, with no horizon."""
    return chains.discounted_sums(mdp, probs[None], gamma, mdp.start[None], forward=True)[0]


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
    onward = chains.onward(mdp, probs[None]).T
    occupancy = [mdp.start]
    for _ in range(horizon - 1):
        occupancy.append(onward @ occupancy[-1])
    return np.stack(occupancy)


def optimal_policy(mdp: FiniteMDP, gamma: float) -> np.ndarray:
    """An optimal policy `[states, actions]` with no horizon, by policy iteration."""
    probs = uniform_policy(mdp)
    while True:
        values = state_values(mdp, probs[None], gamma)[0]
        action_values = np.where(mdp.allowed, backup(mdp, values, gamma), -np.inf)
        improves = action_values.max(axis=-1) > values + 1e-9 * np.abs(values).max()
        if not improves.any():
            return probs
        probs[improves] = np.eye(mdp.num_actions)[action_values.argmax(axis=-1)][improves]


def optimal_return(mdp: FiniteMDP, gamma: float) -> float:
    """The best discounted return. Within a horizon, the best policy may depend on the time."""
    if mdp.horizon is None:
        return float(start_values(mdp, optimal_policy(mdp, gamma)[None], gamma)[0])
    values = np.zeros(mdp.num_states)
    for _ in range(mdp.horizon):
        values = np.where(mdp.allowed, backup(mdp, values, gamma), -np.inf).max(axis=-1)
    return float(values @ mdp.start)


def uniform_policy(mdp: FiniteMDP) -> np.ndarray:
    """The policy that gives every allowed action the same chance."""
    return mdp.allowed / mdp.allowed.sum(axis=-1, keepdims=True)


def uniform_return(mdp: FiniteMDP, gamma: float) -> float:
    return float(start_values(mdp, uniform_policy(mdp)[None], gamma)[0])


def share_of_optimum(mdp: FiniteMDP, discounted_return: Any, gamma: float) -> Any:
    """`(J − J_uniform) / (J* − J_uniform)`: 0 for the uniform policy, 1 for an optimal one."""
    uniform, optimal = uniform_return(mdp, gamma), optimal_return(mdp, gamma)
    return (discounted_return - uniform) / (optimal - uniform if optimal > uniform else np.nan)
