"""Brax."""

import math
from typing import Any, Self

from brax import envs
from brax.envs.wrappers.training import EpisodeWrapper
from jax import Array

from fiac_envs import checks
from fiac_envs.env import State
from fiac_envs.spaces import Box, Value
from fiac_envs.suites.bridge import NO_LIMIT, Bridge, one_episode


class Suite(Bridge):
    """The limit is that of an `EpisodeWrapper`, or else the 1,000 steps of `brax.envs.create`."""

    time_limit = 1000

    def __init__(self, env: Any) -> None:
        def take_limit(layer: Any) -> None:
            if isinstance(layer, EpisodeWrapper):
                self.time_limit = math.ceil(layer.episode_length / layer.action_repeat)
                layer.episode_length = NO_LIMIT

        super().__init__(one_episode(env, "env", take_limit))
        self.action_space = Box(-1, 1, (env.action_size,))

    @staticmethod
    def names() -> list[str]:
        return list(envs._envs)

    @staticmethod
    def keywords(name: str) -> tuple[str, ...]:
        frames = ("n_frames",) * issubclass(envs._envs[name], envs.PipelineEnv)
        return (*checks.keywords_of(envs._envs[name]), *frames, "episode_length", "action_repeat")

    @classmethod
    def load(cls, name: str, **settings: Any) -> Self:
        return cls(envs.create(name, **settings))

    def first(self, key: Array) -> State:
        return self.env.reset(key)

    def observe(self, state: State) -> Value:
        return state.obs

    def render(self, state: State) -> Any:
        return self.env.unwrapped.render([state.pipeline_state])[0]

    def step(self, key: Array, state: State, action: Array) -> tuple[State, Any, Any, Any]:
        state = self.env.step(state, action)
        return state, state.reward, state.done != 0, state.metrics
