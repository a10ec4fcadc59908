"""The environment that a user writes."""

from typing import Any

from jax import Array

from fiac_envs.checks import InputError
from fiac_envs.spaces import Value

State = Any  # Any pytree of arrays.


class Env:
    """The base of your own environment: pure JAX functions of one episode's state.

    The library adds the time limit, the resets and the reward noise.

    Attributes:
        observation_space: a `Discrete`, a `MultiDiscrete`, a `Box`, or a dict of spaces.
        action_space: a `Discrete`, a `MultiDiscrete` or a `Box`.
        time_limit: the number of steps after which an episode is cut off, or None.
        ends_at_limit: whether the limit is part of the task, so that nothing follows it.
            Otherwise the critic bootstraps there.
    """

    observation_space: Any
    action_space: Any
    time_limit: int | None = None
    ends_at_limit: bool = False

    def reset(self, key: Array) -> State:
        """Return the state at the start of an episode."""
        raise InputError(f"{type(self).__name__} must implement reset(key)")

    def observe(self, state: State) -> Value:
        """Return what an agent sees in `state`."""
        raise InputError(f"{type(self).__name__} must implement observe(state)")

    def step(self, key: Array, state: State, action: Array) -> tuple[State, Any, Any, Any]:
        """Return the next state, the reward, whether the task terminated, and a dict of info."""
        raise InputError(f"{type(self).__name__} must implement step(key, state, action)")

    def action_mask(self, state: State) -> Any:
        """Return True for each action that is allowed in `state`, or None if all always are.

        For `MultiDiscrete` actions, return a tuple with a mask for each choice.
        """
        return None

    def render(self, state: State) -> Any:
        """Return a picture of `state` for `Policy.record`, as uint8 `[height, width, 3]`, or None.

        It is never traced, so it may use NumPy or any drawing library.
        """
        return None
