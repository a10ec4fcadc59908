"""Features z of the future, for the future-informed critic.

A feature is a `Window`, or a function from a `Trajectory` to `[T, N, ...]`. Such a function may
set `td_safe = True` if z_t depends only on step t's transition and on (s, a, z) at t + 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.core.trajectory import Trajectory


@dataclass(frozen=True)
class Window:
    """The states and actions of steps t+1..t+K and the rewards of t..t+K, each with its own K.

    A window never crosses into the next episode, and it includes the terminal observation. Each
    slot says whether it is live, past a termination, or unknown because collection stopped.
    """

    states: int | None = None
    actions: int | None = None
    rewards: int | None = None
    td_safe: ClassVar[bool] = True

    def __post_init__(self) -> None:
        given = {part: length for part, length in vars(self).items() if length is not None}
        if not given:
            raise InputError(
                "a Window needs states, actions or rewards; for none, use feature=None"
            )
        for part, length in given.items():
            object.__setattr__(self, part, checks.integer(f"a window's {part}", length, low=0))


@dataclass(frozen=True)
class FinalReward:
    """The episode's last reward and whether the rollout reached it, as `[T, N, 2]`.

    With `hide_first`, it reads as unknown at the episode's first step.
    """

    hide_first: bool = False
    td_safe: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "hide_first", checks.flag("hide_first", self.hide_first))

    def __call__(self, trajectory: Trajectory) -> Array:
        last = last_step(trajectory)
        known = jnp.take_along_axis(trajectory.final, last, axis=0)
        if self.hide_first:
            known &= trajectory.time > 0
        reward = jnp.take_along_axis(trajectory.reward, last, axis=0)
        return jnp.stack([jnp.where(known, reward, 0), known.astype(jnp.float32)], axis=-1)


Feature = Window | Callable[[Trajectory], Array] | None


def last_step(trajectory: Trajectory) -> Array:
    """`[T, N]`: the last step of t's episode that the rollout holds."""

    def backward(last: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        stops, t = step
        last = jnp.where(stops, t, last)
        return last, last

    length, num_envs = trajectory.reward.shape
    steps = (trajectory.stops, jnp.arange(length, dtype=jnp.int32))
    return jax.lax.scan(backward, jnp.zeros(num_envs, jnp.int32), steps, reverse=True)[1]
