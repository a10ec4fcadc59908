"""What observations and actions look like."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True)
class Discrete:
    """The integers `0 .. n - 1`, as int32 scalars."""

    n: int

    @property
    def shape(self) -> tuple[int, ...]:
        return ()


@dataclass(frozen=True)
class Box:
    """Float32 arrays of one shape. Actions also have bounds, flattened."""

    shape: tuple[int, ...]
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None


Space = Discrete | Box


def clip_to(space: Space, action: Array) -> Array:
    """Bring continuous actions `[..., *shape]` within their bounds."""
    if isinstance(space, Discrete):
        return action
    bounds = (jnp.float32(bound).reshape(space.shape) for bound in (space.low, space.high))
    return jnp.clip(action, *(jnp.broadcast_to(bound, action.shape) for bound in bounds))
