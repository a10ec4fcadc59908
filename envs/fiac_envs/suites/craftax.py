"""Craftax."""

import functools
import importlib
from typing import Any, Self

import jax
import numpy as np
from craftax.craftax_env import make_craftax_env_from_name
from jax import Array

from fiac_envs.adapters.foreign import fields_of, overridden
from fiac_envs.env import State
from fiac_envs.spaces import Discrete, Value
from fiac_envs.suites.bridge import NO_LIMIT, Bridge


class Suite(Bridge):
    """A state is an observation and Craftax's own state."""

    def __init__(self, env: Any, **settings: Any) -> None:
        self.params = overridden(env.default_params, settings)
        super().__init__(env)
        self.action_space = Discrete(env.action_space(self.params).n)
        self.time_limit = self.params.max_timesteps

    @staticmethod
    def names() -> list[str]:
        return [f"Craftax-{x}{y}-v1" for x in ("Classic-", "") for y in ("Symbolic", "Pixels")]

    @staticmethod
    def keywords(name: str) -> tuple[str, ...]:
        return tuple(fields_of(make_craftax_env_from_name(name, False).default_params))

    @classmethod
    def load(cls, name: str, **settings: Any) -> Self:
        return cls(make_craftax_env_from_name(name, False), **settings)

    @staticmethod
    def needs_files(name: str) -> bool:
        return "Pixels" in name

    def first(self, key: Array) -> State:
        return self.env.reset_env(key, self.params)

    def observe(self, state: State) -> Value:
        return state[0]

    def render(self, state: State) -> Any:
        return np.uint8(self._renderer(state[1]))

    @functools.cached_property
    def _renderer(self) -> Any:
        kind = "craftax_classic" if "Classic" in type(self.env).__name__ else "craftax"
        renderer = importlib.import_module(f"craftax.{kind}.renderer")
        return jax.jit(renderer.make_craftax_pixel_renderer(16))

    def step(self, key: Array, state: State, action: Array) -> tuple[State, Any, Any, Any]:
        # Craftax reports achievements only when it is done, so it must know the real limit.
        limited, unlimited = (
            self.params.replace(max_timesteps=x) for x in (self.time_limit or NO_LIMIT, NO_LIMIT)
        )
        obs, world, reward, _, info = self.env.step_env(key, state[1], action, limited)
        info = {name: x for name, x in info.items() if name != "discount"}
        return (obs, world), reward, self.env.is_terminal(world, unlimited), info
