"""Finite MDPs, given as tables."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.finite import tables
from fiac_envs.finite.tables import Outcomes, shaped
from fiac_envs.spaces import Box, Discrete
from fiac_envs.task import Task, Transition


class FiniteMDP(Task):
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
        action_mask: `[states, actions]` booleans, True where an action is allowed.
        name: a label for tables and figures.
    """

    leaf_fields = (
        *Task.leaf_fields,
        *("outcomes", "start", "reward_std", "features", "mask", "thresholds", "start_thresholds"),
    )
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
        action_mask: Any = None,
        name: str = "FiniteMDP",
    ) -> None:
        outcomes = tables.from_dense(transitions, rewards, terminal)
        self._set_up(outcomes, start, reward_std, time_limit, features, action_mask, name)

    @classmethod
    def from_outcomes(
        cls,
        table: Any,
        *,
        start: Any = 0,
        time_limit: int | None = None,
        features: Any = None,
        action_mask: Any = None,
        name: str = "FiniteMDP",
    ) -> Self:
        """Build one from `table[s][a] = [(prob, next_state, reward, terminated), ...]`.

        This is the form of Gymnasium's `P`. A successor may be listed twice with different
        rewards, which makes the reward random.
        """
        mdp = object.__new__(cls)
        mdp._set_up(tables.from_lists(table), start, None, time_limit, features, action_mask, name)
        return mdp

    def _set_up(
        self,
        outcomes: Outcomes,
        start: Any,
        std: Any,
        limit: Any,
        features: Any,
        mask: Any,
        name: str,
    ) -> None:
        states, actions, _ = outcomes.prob.shape
        self.name = name
        self.outcomes = outcomes
        self.time_limit = checks.time_limit(limit)
        self.action_space = Discrete(actions)
        if np.ndim(start) == 0:
            start = np.arange(states) == checks.integer("start", start, 0, states - 1)
        self.start = checks.distribution("start", shaped("start", start, (states,)))
        self.reward_std = None
        if std is not None:
            std = shaped("reward_std", std, (), (states, actions))
            checks.number("reward_std", std.min(), low=0)
            self.reward_std = np.broadcast_to(std, (states, actions))
        self.features = None
        self.observation_space = Discrete(states)
        if features is not None:
            features = checks.finite_array("features", features)
            if features.ndim < 2 or len(features) != states or not features.size:
                raise InputError(f"features must have shape [{states}, ...], not {features.shape}")
            self.features = features.astype(np.float32)
            self.observation_space = Box(shape=features.shape[1:])
        self.mask = None if mask is None else tables.action_mask(mask, outcomes, self.start)
        self.is_masked = mask is not None
        self.thresholds = tables.thresholds(outcomes.prob)
        self.start_thresholds = tables.thresholds(self.start)

    @property
    def num_states(self) -> int:
        return self.outcomes.prob.shape[0]

    @property
    def num_actions(self) -> int:
        return self.action_space.n

    @property
    def horizon(self) -> int | None:
        """The time limit, if it is part of the task."""
        return self.time_limit if self.ends_at_limit else None

    @property
    def allowed(self) -> np.ndarray:
        """`[states, actions]`: the action mask, or all True."""
        return np.ones(self.outcomes.prob.shape[:2], bool) if self.mask is None else self.mask

    def reset(self, key: Array) -> Array:
        return self._first_state(jax.random.uniform(key, (), jnp.float32))

    def observe(self, state: Array) -> Array:
        return state if self.features is None else jnp.asarray(self.features)[state]

    def action_mask(self, state: Array) -> Array | None:
        return None if self.mask is None else jnp.asarray(self.mask)[state]

    def state_id(self, state: Array) -> Array:
        return state

    def draw(self, key: Array, shape: tuple[int, ...]) -> tuple[Array, Array, Array | None]:
        choice, first = jax.random.uniform(key, (2, *shape), jnp.float32)
        if self.reward_std is None:
            return choice, self._first_state(first), None
        spread = jax.random.normal(jax.random.fold_in(key, 2**31), shape, jnp.float32)
        return choice, self._first_state(first), spread

    def transition(self, draws: Any, state: Array, action: Array, time: Array | int) -> Transition:
        choice, restart, spread = draws
        passed = jnp.asarray(self.thresholds)[state, action] <= choice
        taken = (state, action, passed.sum(dtype=jnp.int32))
        successor, reward, terminated = (jnp.asarray(table)[taken] for table in self.outcomes[1:])
        if spread is not None:
            reward += jnp.asarray(self.reward_std)[state, action] * spread
        return Transition(successor, reward, terminated, self.is_last_step(time), restart)

    def _first_state(self, uniform: Array) -> Array:
        thresholds = jnp.asarray(self.start_thresholds)
        found = jnp.searchsorted(thresholds, uniform, side="right", method="scan_unrolled")
        return found.astype(jnp.int32)
