"""The interface that every environment has, and reward noise."""

import copy
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from fiac_envs.spaces import Space


class Observation(NamedTuple):
    value: Array  # [*observation_space.shape]
    state_id: Array | None  # [] int32 on a finite MDP


class Outcome(NamedTuple):
    successor: Observation  # the true successor, never the observation after a reset
    reward: Array  # [] float32
    terminated: Array  # [] bool: the task ended
    truncated: Array  # [] bool: the time limit was reached


class Recipe(NamedTuple):
    """What `make_env` needs to build an environment again."""

    source: Any  # a name, or the user's own environment
    params: dict[str, Any]


class Env(ABC):
    """An environment as pure functions. It is a pytree whose numbers are leaves.

    A transition is split into `draw`, which holds all of its randomness, and `advance`, so that a
    rollout can draw for all of its steps at once. `step` does both.
    """

    leaf_fields: ClassVar[tuple[str, ...]] = ("reward_noise",)
    static_fields: ClassVar[tuple[str, ...]] = ("observation_space", "action_space", "time_limit")

    observation_space: Space
    action_space: Space
    time_limit: int | None
    reward_noise: float = 0.0
    # These two stay outside the pytree, so that they never cause a recompilation.
    name: str = "environment"
    recipe: Recipe | None = None

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    @abstractmethod
    def reset(self, key: Array) -> Any:
        """Return the state at the start of an episode."""

    @abstractmethod
    def observe(self, state: Any) -> Observation:
        """Return what an agent sees in `state`."""

    @abstractmethod
    def draw(self, key: Array, shape: tuple[int, ...]) -> Any:
        """Return the randomness of `shape` transitions, the resets after them included."""

    @abstractmethod
    def advance(self, draws: Any, state: Any, action: Array) -> tuple[Any, Outcome]:
        """Take one step, free of reward noise, and start a new episode if this one ends."""

    @property
    def all_observations(self) -> Array | None:
        """The observation of each state, `[states, ...]`, on a finite MDP."""
        return None

    def add_noise(self, key: Array, reward: Array) -> Array:
        """Add Gaussian noise of standard deviation `reward_noise`."""
        noise = jax.random.normal(key, reward.shape, jnp.float32)
        return reward + jnp.float32(self.reward_noise) * noise

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, Outcome]:
        """Take one step as an agent sees it, and start a new episode if this one ends."""
        draw_key, noise_key = jax.random.split(key)
        state, outcome = self.advance(self.draw(draw_key, ()), state, action)
        return state, outcome._replace(reward=self.add_noise(noise_key, outcome.reward))

    def replace(self, **fields: Any) -> Self:
        """Return a copy with other values for some fields."""
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed

    def __repr__(self) -> str:
        return f"<{self.name}: {self.observation_space} → {self.action_space}>"

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        leaves = [getattr(self, field) for field in self.leaf_fields]
        return leaves, tuple(getattr(self, field) for field in self.static_fields)

    @classmethod
    def _unflatten(cls, static: tuple[Any, ...], leaves: Any) -> Self:
        env = object.__new__(cls)
        fields = (*cls.static_fields, *cls.leaf_fields)
        vars(env).update(zip(fields, (*static, *leaves), strict=True))
        return env
