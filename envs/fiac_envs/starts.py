"""Spaces of indices that do not start at 0, as Gymnasium's may.

Inside the library every index counts from 0. A value is shifted once on its way in, by `cast`, and
an action once on its way out, by `for_env`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from fiac_envs.spaces import Discrete, MultiDiscrete, Space, Value


class _From(Space):
    start: Any

    def cast(self, value: Value, name: str = "a value") -> Value:
        value = super().cast(value, name)
        return value - np.broadcast_to(np.int32(self.start), value.shape)

    def for_env(self, action: Array) -> Array:
        return action + np.broadcast_to(np.int32(self.start), action.shape)


@dataclass(frozen=True)
class DiscreteFrom(Discrete, _From):
    """The integers `start .. start + n - 1`."""

    start: int


@dataclass(frozen=True)
class MultiDiscreteFrom(MultiDiscrete, _From):
    """Entry i is one of the `sizes[i]` integers from `start[i]`."""

    start: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "start", tuple(self.start))
