"""Finite MDPs, given as tables."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.env import Env, Observation, Outcome
from fiac_envs.spaces import Box, Discrete


class Outcomes(NamedTuple):
    """What can follow each state and action: `[states, actions, outcomes]`, padded with prob 0."""

    prob: np.ndarray
    next_state: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


class FiniteState(NamedTuple):
    state_id: Array  # [] int32
    time: Array  # [] int32, steps since the episode began


class FiniteMDP(Env):
    """A finite MDP, which can be both simulated and solved exactly.

    Args:
        transitions: `[states, actions, states]` probabilities.
        rewards: mean rewards, `[states, actions]` or `[states, actions, states]`.
        terminal: the states that end an episode, as indices or as a `[states]` boolean mask.
            Their rows of `transitions` are ignored.
        start: the first state, or `[states]` probabilities.
        reward_std: the standard deviation of a Gaussian part of the task's own rewards: a number
            or `[states, actions]`. `from_outcomes` takes any finite reward distribution.
        time_limit: the number of steps after which an episode is cut off.
        features: `[states, ...]` observations. Without them an agent sees the state's index.
        name: a label for tables and figures.
    """

    leaf_fields = (*Env.leaf_fields, "outcomes", "start", "reward_std", "features")
    action_space: Discrete

    def __init__(
        self,
        transitions: Any,
        rewards: Any,
        *,
        terminal: Any = (),
        start: Any = 0,
        reward_std: Any = None,
        time_limit: int | None = None,
        features: Any = None,
        name: str = "FiniteMDP",
    ) -> None:
        outcomes = _from_dense(transitions, rewards, terminal)
        self._set_up(outcomes, start, reward_std, time_limit, features, name)

    @classmethod
    def from_outcomes(
        cls,
        table: Any,
        *,
        start: Any = 0,
        time_limit: int | None = None,
        features: Any = None,
        name: str = "FiniteMDP",
    ) -> Self:
        """Build one from `table[s][a] = [(prob, next_state, reward, terminated), ...]`.

        This is the form of Gymnasium's `P`. A successor may be listed twice with different
        rewards, which makes the reward random.
        """
        mdp = object.__new__(cls)
        mdp._set_up(_from_lists(table), start, None, time_limit, features, name)
        return mdp

    def _set_up(
        self, outcomes: Outcomes, start: Any, std: Any, limit: Any, features: Any, name: str
    ) -> None:
        states, actions, _ = outcomes.prob.shape
        self.name = name
        self.outcomes = outcomes
        self.time_limit = None if limit is None else checks.integer("time_limit", limit)
        self.action_space = Discrete(actions)
        if np.ndim(start) == 0:
            start = np.arange(states) == checks.integer("start", start, 0, states - 1)
        self.start = checks.distribution("start", _shaped("start", start, (states,)))
        self.reward_std = None
        if std is not None:
            std = _shaped("reward_std", std, (), (states, actions))
            checks.number("reward_std", std.min(), low=0)
            self.reward_std = np.broadcast_to(std, (states, actions))
        self.features = None
        self.observation_space = Discrete(states)
        if features is not None:
            features = checks.finite_array("features", features)
            if features.ndim < 2 or len(features) != states or not features.size:
                raise InputError(f"features must have shape [{states}, ...], not {features.shape}")
            self.features = features.astype(np.float32)
            self.observation_space = Box(features.shape[1:])

    @property
    def num_states(self) -> int:
        return self.outcomes.prob.shape[0]

    @property
    def num_actions(self) -> int:
        return self.action_space.n

    @property
    def all_observations(self) -> Array:
        return self._observation(jnp.arange(self.num_states, dtype=jnp.int32)).value

    def reset(self, key: Array) -> FiniteState:
        return FiniteState(
            self._first_state(jax.random.uniform(key, (), jnp.float32)), jnp.int32(0)
        )

    def observe(self, state: FiniteState) -> Observation:
        return self._observation(state.state_id)

    def draw(self, key: Array, shape: tuple[int, ...]) -> tuple[Array, Array, Array | None]:
        choice, first = jax.random.uniform(key, (2, *shape), jnp.float32)
        if self.reward_std is None:
            return choice, self._first_state(first), None
        spread = jax.random.normal(jax.random.fold_in(key, 2**31), shape, jnp.float32)
        return choice, self._first_state(first), spread

    def advance(self, draws: Any, state: FiniteState, action: Array) -> tuple[FiniteState, Outcome]:
        choice, first_state, spread = draws
        prob, next_states, rewards, ends = (jnp.asarray(table) for table in self.outcomes)
        here = (state.state_id, action)
        taken = (*here, (_thresholds(prob)[here] <= choice).sum(dtype=jnp.int32))
        next_state, reward, terminated = next_states[taken], rewards[taken], ends[taken]
        if spread is not None:
            reward += jnp.asarray(self.reward_std)[here] * spread
        time = state.time + 1
        truncated = jnp.bool_(False) if self.time_limit is None else time >= self.time_limit
        done = terminated | truncated
        state = FiniteState(jnp.where(done, first_state, next_state), jnp.where(done, 0, time))
        return state, Outcome(
            self._observation(next_state), jnp.float32(reward), terminated, truncated
        )

    def _observation(self, state_id: Array) -> Observation:
        value = state_id if self.features is None else jnp.asarray(self.features)[state_id]
        return Observation(value, state_id)

    def _first_state(self, uniform: Array) -> Array:
        thresholds = _thresholds(jnp.asarray(self.start))
        found = jnp.searchsorted(thresholds, uniform, side="right", method="scan_unrolled")
        return found.astype(jnp.int32)


def _thresholds(prob: Array) -> Array:
    """Cumulative probabilities that end at exactly 1, so rounding never picks a padded outcome."""
    cumulative = jnp.cumsum(prob, axis=-1)
    total = cumulative[..., -1:]
    return jnp.where(cumulative >= total, 1.0, cumulative)


def _shaped(name: str, value: Any, *shapes: tuple[int, ...]) -> np.ndarray:
    array = checks.finite_array(name, value)
    if array.shape not in shapes:
        raise InputError(
            f"{name} must have shape {' or '.join(map(str, shapes))}, not {array.shape}"
        )
    return array


def _from_dense(transitions: Any, rewards: Any, terminal: Any) -> Outcomes:
    prob = checks.finite_array("transitions", transitions)
    if prob.ndim != 3 or prob.shape[0] != prob.shape[2] or not prob.size:
        raise InputError(f"transitions must have shape [states, actions, states], not {prob.shape}")
    states = len(prob)
    reward = np.atleast_3d(_shaped("rewards", rewards, prob.shape[:2], prob.shape))
    if np.asarray(terminal).dtype == bool:
        ends = _shaped("terminal", terminal, (states,)).astype(bool)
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


def _from_lists(table: Any) -> Outcomes:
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
    for state in np.unique(successor):
        checks.integer("next_state", state, 0, len(rows) - 1)
    prob, reward = checks.distribution("table", prob), checks.finite_array("reward", reward)
    return Outcomes(prob, successor.astype(np.int32), reward, terminated.astype(bool))
