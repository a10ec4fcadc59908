"""What the suites share. Each shows its environments as an `Env`, just as a user would."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from fiac_envs.checks import InputError
from fiac_envs.env import Env, State
from fiac_envs.spaces import Box, Value, parts_of

NO_LIMIT = 2**31 - 1


class Bridge(Env, ABC):
    """A suite's environment, with its time limit told apart from its ends, and no resets."""

    is_built_in = False  # If so, it came by its name, and its code need not be probed for changes.

    def __init__(self, env: Any) -> None:
        self.env, self.name = env, type(getattr(env, "unwrapped", env)).__name__
        self._first = jax.jit(self.first)  # Training needs it in three places, and it is slow.
        self.observation_space = self.space_of(
            jax.eval_shape(lambda: self.observe(self._first(_some_key())))
        )

    @staticmethod
    @abstractmethod
    def names() -> list[str]:
        """The environments that can be named."""

    @staticmethod
    @abstractmethod
    def keywords(name: str) -> tuple[str, ...]:
        """The settings that `load` takes for one of them."""

    @classmethod
    @abstractmethod
    def load(cls, name: str, **settings: Any) -> Self:
        """Build one by its name."""

    @abstractmethod
    def first(self, key: Array) -> State:
        """The suite's own reset."""

    @staticmethod
    def needs_files(name: str) -> bool:
        """Whether the suite first downloads or renders files for this environment."""
        return False

    def reset(self, key: Array) -> State:
        return self._first(key)

    def space_of(self, shapes: Value) -> Any:
        """What is observed tells the space, because a declared one is often wrong."""
        if isinstance(shapes, Mapping):
            return {name: self.space_of(part) for name, part in shapes.items()}
        low, high = {"uint8": (0, 255), "bool": (0, 1)}.get(shapes.dtype.name, (-np.inf, np.inf))
        return Box(low, high, shapes.shape, shapes.dtype)


def as_dicts(obs: Any) -> Value:
    parts = parts_of(obs)
    return {k: as_dicts(x) for k, x in parts.items()} if isinstance(parts, Mapping) else obs


def one_episode(env: Any, link: str, change: Callable[[Any], None]) -> Any:
    """A copy of `env` without the wrappers that batch or reset, and with `change` to each layer.

    Args:
        env: an environment, or a wrapper.
        link: the attribute in which a wrapper holds what it wraps.
        change: alters a layer in place.
    """
    kind, inner = type(env).__name__, vars(env).get(link)
    if "DomainRandomization" in kind:
        raise InputError(f"{kind} fixes the batch of environments: pass the one that it wraps")
    if inner is not None and ("AutoReset" in kind or "Vmap" in kind):
        return one_episode(inner, link, change)
    layer = copy.copy(env)
    if inner is not None:
        vars(layer)[link] = one_episode(inner, link, change)
    change(layer)
    return layer


def _some_key() -> Array:
    return jax.random.key(0, impl="threefry2x32")
