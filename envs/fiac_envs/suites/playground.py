"""MuJoCo Playground, whose environments have Brax's form."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from brax.envs.wrappers.training import EpisodeWrapper
from mujoco_playground import dm_control_suite, registry

from fiac_envs.env import State
from fiac_envs.suites import brax


class Suite(brax.Suite):
    """The limit and the repeats of an action are those of its config, unless a wrapper has them."""

    def __init__(self, env: Any) -> None:
        if not hasattr(env, "episode_length"):
            config = env.unwrapped._config
            env = EpisodeWrapper(env, config.episode_length, config.action_repeat)
        super().__init__(env)

    def render(self, state: State) -> Any:
        return self.env.unwrapped.render([state])[0]

    @staticmethod
    def names() -> list[str]:
        return list(registry.ALL_ENVS)

    @staticmethod
    def keywords(name: str) -> tuple[str, ...]:
        return tuple(_paths(registry.get_default_config(name).to_dict()))

    @classmethod
    def load(cls, name: str, **settings: Any) -> Self:
        # Its default, Warp, needs an NVIDIA GPU and sizes its buffers for one fixed batch.
        return cls(registry.load(name, config_overrides={"impl": "jax"} | settings))

    @staticmethod
    def needs_files(name: str) -> bool:
        return name not in dm_control_suite.ALL_ENVS


def _paths(config: Mapping[str, Any]) -> Iterator[str]:
    for name, value in config.items():
        yield from (f"{name}.{x}" for x in _paths(value)) if isinstance(value, Mapping) else [name]
