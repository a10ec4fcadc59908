"""What observations and actions look like.

Values may have any batch axes in front. A space turns them into vectors and back, and checks them.
"""

import functools
import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fiac_envs import checks
from fiac_envs.checks import InputError

Value = Any  # An array, or for a `Dict` a dict of values.


class Space(ABC):
    """The base of all spaces. Spaces are hashable, and equal if they hold the same values."""

    shape: tuple[int, ...]
    dtype: Any = np.dtype("int32")
    drawn_as: Any = np.dtype("int32")  # the dtype of an action before `clip`

    @property
    @abstractmethod
    def size(self) -> int:
        """The length of a flattened value."""

    @abstractmethod
    def flatten(self, value: Value) -> Array:
        """`[..., size]` in float32. An index is one-hot, so that it is not read as a quantity."""

    @abstractmethod
    def unflatten(self, vector: Any) -> Value:
        """The inverse of `flatten`."""

    def pick(self, uniform: Any) -> Value:
        """The values that `[..., size]` numbers from 0 to 1 stand for."""
        return self.unflatten(uniform)

    def zeros(self, *batch: int) -> Value:
        return np.zeros((*batch, *self.shape), self.dtype)

    def batch_shape(self, value: Value) -> tuple[int, ...]:
        return np.shape(value)[: np.ndim(value) - len(self.shape)]

    def cast(self, value: Value, name: str = "a value") -> Value:
        """Return `value` in this space's dtype, or raise if its shape or kind does not fit."""
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        array = jnp.asarray(value) if is_traced else np.asarray(value)
        if array.dtype.kind not in "biuf" or array.shape[array.ndim - len(self.shape) :] != (
            self.shape
        ):
            shape = ", ".join(["...", *map(str, self.shape)])
            raise InputError(
                f"{name} must be numbers of shape ({shape}), "
                f"not {array.dtype} of shape {array.shape}"
            )
        if not is_traced and self.dtype.kind != "f" and (array.astype(self.dtype) != array).any():
            raise InputError(f"{name} must be whole numbers that fit {self.dtype}")
        return array.astype(self.dtype)

    def one(self, value: Value, name: str) -> Value:
        """`cast`, for a value that must have no batch axes."""
        value = self.cast(value, name)
        if self.batch_shape(value):
            raise InputError(f"{name} has the shape {jax.tree.map(np.shape, value)}, not {self}")
        return value

    def outside(self, value: Value) -> Any:
        """Whether each value holds an index that is out of range."""
        return np.False_

    def clip(self, action: Array) -> Array:
        """The action that takes effect, for one that a policy drew."""
        return action

    def for_env(self, action: Array) -> Array:
        """That action as a user's environment expects it."""
        return self.clip(action)

    def as_floats(self) -> "Space":
        """The space of flattened indices and of arrays in float32, part by part."""
        return Box(shape=(self.size,))


@dataclass(frozen=True)
class Discrete(Space):
    """The integers `0 .. n - 1`."""

    n: int
    shape = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", checks.integer("the size of a Discrete space", self.n))

    @property
    def size(self) -> int:
        return self.n

    def flatten(self, value: Array) -> Array:
        return jax.nn.one_hot(value, self.n, dtype=jnp.float32)

    def unflatten(self, vector: Any) -> Array:
        return vector.argmax(axis=-1).astype(self.dtype)

    def outside(self, value: Array) -> Array:
        return (value < 0) | (value >= self.n)


@dataclass(frozen=True)
class MultiDiscrete(Space):
    """Several choices at once: entry i is one of `0 .. sizes[i] - 1`."""

    sizes: tuple[int, ...]

    def __post_init__(self) -> None:
        if np.ndim(self.sizes) != 1 or not len(self.sizes):
            raise InputError(f"MultiDiscrete takes sizes such as (3, 4), not {self.sizes!r}")
        object.__setattr__(self, "sizes", tuple(Discrete(n).n for n in self.sizes))
        object.__setattr__(self, "shape", (len(self.sizes),))

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def split(self, vector: Any) -> list[Any]:
        """From `[..., size]` to one array for each choice."""
        return _split(vector, self.sizes)

    def flatten(self, value: Array) -> Array:
        choices = [Discrete(n).flatten(value[..., i]) for i, n in enumerate(self.sizes)]
        return jnp.concatenate(choices, axis=-1)

    def unflatten(self, vector: Any) -> Array:
        return jnp.stack([x.argmax(axis=-1) for x in self.split(vector)], -1).astype(self.dtype)

    def outside(self, value: Array) -> Array:
        return ((value < 0) | (value >= np.broadcast_to(self.sizes, value.shape))).any(axis=-1)


@dataclass(frozen=True, init=False)
class Box(Space):
    """Arrays of one shape.

    Args:
        low, high: the bounds, as numbers or arrays. Actions are clipped to them.
        shape: by default, that of the bounds.
        dtype: `uint8` keeps images as bytes. Actions of an integer type are rounded.
    """

    low: Any  # one number, or a flat tuple
    high: Any
    shape: tuple[int, ...]
    dtype: np.dtype
    drawn_as = np.dtype("float32")

    def __init__(
        self, low: Any = -np.inf, high: Any = np.inf, shape: Any = None, dtype: Any = np.float32
    ) -> None:
        try:
            shape = np.broadcast(low, high).shape if shape is None else np.ravel(shape)
            shape = tuple(checks.integer("each axis of a Box", axis) for axis in shape)
            low, high = (np.broadcast_to(np.asarray(x, float), shape).ravel() for x in (low, high))
        except (TypeError, ValueError) as error:
            raise InputError(f"a Box's bounds do not fit its shape {shape}: {error}") from error
        if not (low <= high).all():
            raise InputError("a Box's low must not be above its high")
        kind = np.dtype(dtype)
        kind = kind if kind in (bool, np.uint8) else np.dtype("f4" if kind.kind == "f" else "i4")
        low, high = (x[0].item() if (x == x[0]).all() else tuple(x.tolist()) for x in (low, high))
        vars(self).update(low=low, high=high, shape=shape, dtype=kind)

    def __repr__(self) -> str:
        bounds = (checks.short(bound, 40) for bound in (self.low, self.high))
        return f"Box({', '.join(bounds)}, {self.shape}, {self.dtype})"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def flatten(self, value: Array) -> Array:
        return jnp.float32(value).reshape(*self.batch_shape(value), self.size)

    def unflatten(self, vector: Any) -> Array:
        return vector.reshape((*vector.shape[:-1], *self.shape)).astype(self.dtype)

    def pick(self, uniform: Any) -> Array:
        reach = 10 if self.dtype.kind == "f" else 255
        low = np.where(np.abs(self.low) < 1e6, self.low, np.minimum(self.high, 0) - reach)
        high = np.where(np.abs(self.high) < 1e6, self.high, np.maximum(low, 0) + reach)
        low, high = (np.broadcast_to(np.float32(x), uniform.shape) for x in (low, high))
        value = low + uniform * (high - low)
        return self.unflatten(value if self.dtype.kind == "f" else value.round())

    def clip(self, action: Array) -> Array:
        bounds = (np.resize(np.float32(bound), self.shape) for bound in (self.low, self.high))
        action = jnp.clip(action, *(jnp.broadcast_to(bound, action.shape) for bound in bounds))
        return action if self.dtype.kind == "f" else action.round().astype(self.dtype)

    def as_floats(self) -> "Box":
        return Box(shape=self.shape)


@dataclass(frozen=True)
class Dict(Space):
    """Observations in named parts. An environment declares one as a plain dict of spaces."""

    parts: tuple[tuple[Any, Space], ...]
    shape = ()

    def __repr__(self) -> str:
        return repr(dict(self.parts))

    def __getitem__(self, name: Any) -> Space:
        return dict(self.parts)[name]

    @property
    def size(self) -> int:
        return sum(part.size for _, part in self.parts)

    def flatten(self, value: Value) -> Array:
        return jnp.concatenate([part.flatten(value[name]) for name, part in self.parts], axis=-1)

    def unflatten(self, vector: Any) -> Value:
        return {name: part.unflatten(x) for name, part, x in self._pieces(vector)}

    def pick(self, uniform: Any) -> Value:
        return {name: part.pick(x) for name, part, x in self._pieces(uniform)}

    def zeros(self, *batch: int) -> Value:
        return {name: part.zeros(*batch) for name, part in self.parts}

    def batch_shape(self, value: Value) -> tuple[int, ...]:
        shapes = {name: part.batch_shape(value[name]) for name, part in self.parts}
        first, *others = shapes.values()
        if any(other != first for other in others):
            raise InputError(f"an observation's parts must share their batch axes, not {shapes}")
        return first

    def cast(self, value: Value, name: str = "a value") -> Value:
        found = parts_of(value)
        names = [key for key, _ in self.parts]
        if not isinstance(found, Mapping) or set(found) != set(names):
            given = list(found) if isinstance(found, Mapping) else type(value).__name__
            raise InputError(f"{name} must be a dict with the keys {names}, not {given}")
        return {key: part.cast(found[key], f"{name}[{key!r}]") for key, part in self.parts}

    def outside(self, value: Value) -> Any:
        return functools.reduce(operator.or_, (p.outside(value[name]) for name, p in self.parts))

    def as_floats(self) -> "Dict":
        return Dict(tuple((name, part.as_floats()) for name, part in self.parts))

    def _pieces(self, vector: Any) -> list[tuple[Any, Space, Any]]:
        pieces = _split(vector, [part.size for _, part in self.parts])
        return [(name, part, x) for (name, part), x in zip(self.parts, pieces, strict=True)]


def parts_of(value: Any) -> Any:
    """A record or a tuple as a dict, by its fields or its positions. Any other value as it is."""
    if hasattr(value, "_asdict"):
        return value._asdict()
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return dict(enumerate(value)) if isinstance(value, tuple) else value


def as_space(name: str, space: Any) -> Space:
    """Return `space` as a `Space`, where it may be a plain dict of them."""
    if isinstance(space, Mapping) and space:
        return Dict(tuple((key, as_space(f"{name}[{key!r}]", x)) for key, x in space.items()))
    if not isinstance(space, Space):
        raise InputError(
            f"{name} must be this library's Discrete, MultiDiscrete or Box, or a dict of them, "
            f"not {checks.short(space)}"
        )
    return space


def as_mask(space: Space, mask: Any) -> Any:
    """Return an action mask as `[..., space.size]` booleans. Each choice may have its own array."""
    if isinstance(space, Box):
        raise InputError("an action mask needs Discrete or MultiDiscrete actions, not a Box")
    if isinstance(space, MultiDiscrete) and isinstance(mask, tuple) and np.ndim(mask[0]):
        mask = jnp.concatenate([jnp.asarray(choice) for choice in mask], axis=-1)
    return Box(0, 1, (space.size,), bool).cast(mask, "the action mask")


def forbids_all(space: Space, mask: Any) -> Any:
    """Whether each mask leaves a choice with no action to take."""
    choices = space.split(mask) if isinstance(space, MultiDiscrete) else [mask]
    return functools.reduce(operator.or_, (~choice.any(axis=-1) for choice in choices))


def _split(vector: Any, sizes: Any) -> list[Any]:
    ends = [0, *itertools.accumulate(sizes)]
    return [vector[..., start:end] for start, end in itertools.pairwise(ends)]
