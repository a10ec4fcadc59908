"""The tables of a finite MDP, from the two forms in which users give them."""

from typing import Any, NamedTuple

import numpy as np

from fiac_envs import checks
from fiac_envs.checks import InputError


class Outcomes(NamedTuple):
    """What can follow each state and action: `[states, actions, outcomes]`, padded with prob 0."""

    prob: np.ndarray
    next_state: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


def shaped(name: str, value: Any, *shapes: tuple[int, ...]) -> np.ndarray:
    array = checks.finite_array(name, value)
    if array.shape not in shapes:
        raise InputError(
            f"{name} must have shape {' or '.join(map(str, shapes))}, not {array.shape}"
        )
    return array


def from_dense(transitions: Any, rewards: Any, terminal: Any) -> Outcomes:
    prob = checks.finite_array("transitions", transitions)
    if prob.ndim != 3 or prob.shape[0] != prob.shape[2] or not prob.size:
        raise InputError(f"transitions must have shape [states, actions, states], not {prob.shape}")
    states = len(prob)
    reward = np.atleast_3d(shaped("rewards", rewards, prob.shape[:2], prob.shape))
    if np.asarray(terminal).dtype == bool:
        ends = shaped("terminal", terminal, (states,)).astype(bool)
    else:
        listed = [checks.integer("terminal", s, 0, states - 1) for s in np.ravel(terminal)]
        if len(set(listed)) < len(listed):
            raise InputError("terminal repeats a state; a mask must hold booleans, not 0 and 1")
        ends = np.isin(np.arange(states), listed)
    prob[ends] = np.eye(states)[ends, None]
    prob = checks.distribution("transitions", prob)
    reward = np.broadcast_to(np.where(ends[:, None, None], 0.0, reward), prob.shape)
    possible_first = np.argsort(prob == 0, axis=-1, kind="stable")
    successor = possible_first[..., : (prob > 0).sum(axis=-1).max()].astype(np.int32)
    prob, reward = (np.take_along_axis(table, successor, axis=-1) for table in (prob, reward))
    return Outcomes(prob, successor, reward, ends[successor])


def from_lists(table: Any) -> Outcomes:
    try:
        rows = [[table[s][a] for a in range(len(table[s]))] for s in range(len(table))]
        width = max(len(listed) for row in rows for listed in row)
        padded = np.array(
            [[[*listed, *[(0, 0, 0, 0)] * (width - len(listed))] for listed in row] for row in rows]
        )
        prob, successor, reward, terminated = np.moveaxis(padded.astype(np.float64), 3, 0)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            "table[s][a] must list (prob, next_state, reward, terminated) for every s and a"
        ) from error
    for state in (successor.min(), successor.max(), *successor[successor % 1 != 0][:1]):
        checks.integer("next_state", state, 0, len(rows) - 1)
    prob, reward = checks.distribution("table", prob), checks.finite_array("reward", reward)
    return Outcomes(prob, successor.astype(np.int32), reward, terminated.astype(bool))


def thresholds(prob: np.ndarray) -> np.ndarray:
    """Cumulative probabilities that end at exactly 1, so rounding never picks a padded outcome."""
    cumulative = np.cumsum(prob, axis=-1, dtype=np.float32)
    return np.where(cumulative >= cumulative[..., -1:], np.float32(1), cumulative)


def action_mask(mask: Any, outcomes: Outcomes, start: np.ndarray) -> np.ndarray:
    """`[states, actions]` booleans. A state in which no agent ever acts may allow nothing."""
    given = shaped("action_mask", mask, outcomes.prob.shape[:2])
    allowed = given == 1
    if (given != allowed).any():
        raise InputError("action_mask must hold booleans, True where an action is allowed")
    acted_in = start > 0
    acted_in[
        outcomes.next_state[allowed[..., None] & (outcomes.prob > 0) & ~outcomes.terminated]
    ] = True
    is_stuck = allowed.sum(axis=-1) == 0
    if (acted_in & is_stuck).any():
        raise InputError(f"action_mask allows no action in state {np.argmax(acted_in & is_stuck)}")
    return allowed | is_stuck[:, None]
