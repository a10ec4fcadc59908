"""Gymnasium's spaces in this library's form."""

from typing import Any

import numpy as np
from gymnasium import spaces

from fiac_envs.checks import InputError
from fiac_envs.spaces import Box, Discrete, MultiDiscrete, Space, as_space
from fiac_envs.starts import DiscreteFrom, MultiDiscreteFrom


def observations(space: Any, name: str = "observation_space") -> Space:
    """A Tuple becomes a dict with the keys 0, 1 and so on."""
    match space:
        case spaces.Dict() | spaces.Tuple():
            parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
            return as_space(name, {k: observations(x, f"{name}[{k!r}]") for k, x in parts})
        case spaces.MultiBinary():
            return Box(0, 1, space.shape, np.uint8)
        case spaces.MultiDiscrete() if space.nvec.ndim != 1:
            return Box(space.start, space.start + space.nvec - 1, dtype=np.int32)
        case spaces.Box() | spaces.Discrete() | spaces.MultiDiscrete():
            return actions(space)
    raise InputError(
        f"{name} must be Gymnasium's Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple, "
        f"not {type(space).__name__}: remove or encode it with a wrapper"
    )


def actions(space: Any) -> Space:
    match space:
        case spaces.Box():
            return Box(space.low, space.high, space.shape, space.dtype)
        case spaces.Discrete():
            return DiscreteFrom(space.n, int(space.start)) if space.start else Discrete(space.n)
        case spaces.MultiDiscrete(shape=(_,)) if space.start.any():
            return MultiDiscreteFrom(space.nvec, tuple(space.start.tolist()))
        case spaces.MultiDiscrete(shape=(_,)):
            return MultiDiscrete(space.nvec)
        case spaces.MultiBinary(shape=(count,)):
            return MultiDiscrete((2,) * count)
    raise InputError(
        "action_space must be Gymnasium's Box or Discrete, or its MultiDiscrete or MultiBinary "
        f"with one axis, not {space}"
    )
