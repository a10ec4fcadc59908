"""A task: an environment with its time limit, its resets and its reward noise."""

import copy
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from fiac_envs.checks import InputError
from fiac_envs.env import Env, State
from fiac_envs.info import numbers_in
from fiac_envs.probes import CodeVersion
from fiac_envs.spaces import Space, Value


class Transition(NamedTuple):
    state: State  # the true successor
    reward: Array  # []: free of reward noise
    terminated: Array  # [] bool: the task ended
    truncated: Array  # [] bool: the time limit was reached
    restart: Any  # for `restarted`: where the next episode starts, if this one is over
    info: Any = None  # the environment's own


class Outcome(NamedTuple):
    obs: Value  # of the true successor, never of the state after a reset
    state_id: Array | None  # of the true successor, on a finite MDP
    reward: Array
    terminated: Array
    truncated: Array
    info: dict[str, Array]  # its single numbers, each []


class Recipe(NamedTuple):
    """What `make_env` needs to build a task again."""

    source: Any  # a name, or the user's own environment
    params: dict[str, Any]


class Task(Env, ABC):
    """What `make_env` returns: an `Env` that is a pytree, with its numbers as leaves.

    All of a step's randomness comes from `draw`, so a rollout can draw for all steps at once.
    """

    leaf_fields: ClassVar[tuple[str, ...]] = ("reward_noise",)
    static_fields: ClassVar[tuple[str, ...]] = (
        *("observation_space", "action_space", "time_limit", "ends_at_limit"),
        *("is_masked", "version"),
    )

    observation_space: Space
    action_space: Space
    reward_noise: float = 0.0
    is_masked: bool = False
    version: CodeVersion = CodeVersion()  # of a user's own code
    # These stay outside the pytree, so that they never cause a recompilation.
    name: str = "environment"
    recipe: Recipe | None = None
    settings: tuple[str, ...] = ()  # the keywords that it takes besides those of every task
    picture: Any = None  # draws a state of a built-in grid
    steps_to_reward: int = 0  # how long an episode must be to reach its deciding reward, if known

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    @abstractmethod
    def draw(self, key: Array, shape: tuple[int, ...]) -> Any:
        """Return the randomness of `shape` transitions, that of the resets after them included."""

    @abstractmethod
    def transition(self, draws: Any, state: State, action: Array, time: Array | int) -> Transition:
        """Take the step that follows `time` earlier ones in its episode."""

    def restarted(self, restart: Any, is_over: Array) -> State:
        """The first state of the next episode. It may be anything unless this one `is_over`."""
        return restart

    def state_id(self, state: State) -> Array | None:
        """The index of `state`, on a finite MDP."""
        return None

    def step(self, key: Array, state: State, action: Array) -> tuple[State, Any, Any, Any]:
        moved = self.transition(self.draw(key, ()), state, action, 0)
        return moved.state, moved.reward, moved.terminated, moved.info or {}

    def advance(
        self, draws: Any, state: State, action: Array, time: Array | int
    ) -> tuple[State, Outcome]:
        """Take one step, free of reward noise, and start a new episode if this one is over."""
        state, reward, *ends, restart, info = self.transition(
            draws, state, self.action_space.clip(jnp.asarray(action)), time
        )
        terminated, truncated = (jnp.bool_(end).reshape(()) for end in ends)
        done = terminated | truncated
        outcome = Outcome(
            self.observe(state),
            self.state_id(state),
            jnp.float32(reward).reshape(()),
            done if self.ends_at_limit else terminated,
            truncated,
            {name: jnp.float32(x).reshape(()) for name, x in numbers_in(info).items()},
        )
        first = self.restarted(restart, done)
        onward = jax.tree.map(lambda x, y: jnp.where(done, x, y).astype(x.dtype), first, state)
        return onward, outcome

    def render(self, state: State) -> Any:
        return self.picture and self.picture(int(state))

    def is_last_step(self, time: Array | int) -> Any:
        """Whether the step that follows `time` earlier ones reaches the time limit."""
        return self.time_limit is not None and time + 1 >= self.time_limit

    def unlimited(self) -> Self:
        """This task, going on past its time limit."""
        return self.replace(time_limit=None)

    def add_noise(self, key: Array, reward: Array) -> Array:
        """Add Gaussian noise of standard deviation `reward_noise`."""
        noise = jax.random.normal(key, reward.shape, jnp.float32)
        return reward + jnp.float32(self.reward_noise) * noise

    def check_time_limit(self) -> None:
        if self.time_limit is not None and self.time_limit < self.steps_to_reward:
            raise InputError(
                f"{self.name} would be cut off before its deciding reward: "
                f"raise time_limit from {self.time_limit} to {self.steps_to_reward}"
            )

    def check_code(self) -> None:
        """Raise if the code behind this task ignores a setting, or would be misread in training."""

    def replace(self, **fields: Any) -> Self:
        """Return a copy with other values for some fields."""
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed

    def with_leaves(self, own: dict[int, Any]) -> Self:
        """This task with other values for some of its leaves, by their positions."""
        leaves, structure = jax.tree.flatten(self)
        return jax.tree.unflatten(structure, [own.get(i, leaf) for i, leaf in enumerate(leaves)])

    def __repr__(self) -> str:
        return f"<{self.name}: {self.observation_space} → {self.action_space}>"

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        leaves = [getattr(self, field) for field in self.leaf_fields]
        return leaves, tuple(getattr(self, field) for field in self.static_fields)

    @classmethod
    def _unflatten(cls, static: tuple[Any, ...], leaves: Any) -> Self:
        task = object.__new__(cls)
        fields = (*cls.static_fields, *cls.leaf_fields)
        vars(task).update(zip(fields, (*static, *leaves), strict=True))
        return task
