"""Features z of the future, for the future-informed critic.

A feature is a `Window`, or a function from a `Trajectory` to `[T, N, ...]`. Such a function may
set `td_safe = True` if z_t depends only on step t's transition and on (s, a, z) at t + 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from fiac_envs import checks
from fiac_jax.core.trajectory import Trajectory
from fiac_jax.networks.window import Window, last_step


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
        reward = jnp.take_along_axis(trajectory.reward / trajectory.reward_scale, last, axis=0)
        return jnp.stack([jnp.where(known, reward, 0), known.astype(jnp.float32)], axis=-1)


Feature = Window | Callable[[Trajectory], Array] | None
