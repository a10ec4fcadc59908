"""Continuous actions, as the networks see them: from −1 to 1, whatever their bounds."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from fiac_envs.spaces import Box, Space

_UNBOUNDED = 1e30  # Some suites write infinity as the largest float.


class UnitBox(Box):
    """A `Box` whose bounds the networks see as −1 and 1.

    An entry with one bound is measured from that bound, and one with none is left as it is.
    """

    @property
    def centre(self) -> np.ndarray:
        return self._bounds().mean(axis=0).filled(0).astype(np.float32)

    @property
    def is_bounded(self) -> np.ndarray:
        return self._bounds().count(axis=0) == 2

    @property
    def radius(self) -> np.ndarray:
        """What the networks' 1 stands for: half the width, if there is one."""
        low, high = self._bounds()
        return np.ma.masked_equal((high - low) / 2, 0).filled(1).astype(np.float32)

    def to_unit(self, vector: Array) -> Array:
        """From `[..., size]` in the task's units."""
        centre, radius = (jnp.broadcast_to(x, vector.shape) for x in (self.centre, self.radius))
        return (vector - centre) / radius

    def _bounds(self) -> np.ma.MaskedArray:
        """`[2, size]`, masked where there is none."""
        bounds = np.stack([np.broadcast_to(x, self.size) for x in (self.low, self.high)])
        return np.ma.masked_outside(bounds, -_UNBOUNDED, _UNBOUNDED)


def as_unit_box(space: Space) -> Space:
    """`space` as a `UnitBox`, if it is continuous."""
    if not isinstance(space, Box):
        return space
    low, high = (np.resize(bound, space.shape) for bound in (space.low, space.high))
    return UnitBox(low, high, space.shape, space.dtype)
