"""Some Gymnasium environments, stepped in one process. Workers use this, so it avoids JAX."""

import contextlib
import copy
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from fiac_envs.checks import InputError
from fiac_envs.host.steps import Ending, Seen, Step
from fiac_envs.info import numbers_in


@dataclass(frozen=True)
class Maker:
    """Builds one environment: from its registration, its class, or a function."""

    source: Any
    keywords: dict[str, Any]
    time_limit: int | None

    def __call__(self) -> gymnasium.Env:
        if isinstance(self.source, EnvSpec):
            options = {"max_episode_steps": self.time_limit or -1, "disable_env_checker": True}
            return gymnasium.make(self.source, **options, **self.keywords)
        env = self.source(**self.keywords)
        return gymnasium.wrappers.TimeLimit(env, self.time_limit) if self.time_limit else env


class Batch:
    """Environments that reset in the step that ends an episode, so every step is a real one.

    They are built by the first `reset`, in the process that will step them.
    """

    def __init__(self, makers: list[Maker], is_masked: bool) -> None:
        self._makers, self._is_masked = makers, is_masked
        self._open = contextlib.ExitStack()
        self._vector: Any = None

    def reset(self, seeds: np.ndarray) -> Seen:
        if self._vector is None:
            envs = [_Watched(self._open.enter_context(make())) for make in self._makers]
            if len({id(env.unwrapped) for env in envs}) < len(envs):
                raise InputError("the function must build a new environment each time it is called")
            self._vector = SyncVectorEnv(
                [lambda env=env: env for env in envs],
                copy=False,
                autoreset_mode=AutoresetMode.SAME_STEP,
            )
        return self._seen(self._vector.reset(seed=seeds.tolist())[0])

    def step(self, actions: np.ndarray) -> tuple[Step, list[Ending]]:
        space = self._vector.action_space
        actions = actions.astype(space.dtype)
        if isinstance(space, gymnasium.spaces.Box):  # A float32 bound may round past a float64 one.
            actions = actions.clip(space.low, space.high)
        obs, reward, terminated, truncated, _ = self._vector.step(actions)
        ended = np.flatnonzero(terminated | truncated)
        endings = [self._vector.envs[i].ending for i in ended]
        return Step(self._seen(obs), reward, terminated, truncated), endings

    def close(self) -> None:
        self._open.close()

    def _seen(self, obs: Any) -> Seen:
        masks = [mask_in(env.info) for env in self._vector.envs] if self._is_masked else None
        return Seen(obs, masks and np.stack(masks))


def mask_in(info: Any) -> np.ndarray:
    """`[actions]` booleans. Each choice of a `MultiDiscrete` space may have its own array."""
    if "action_mask" not in info:
        raise InputError("info must hold an action_mask after every reset and step, or after none")
    mask = info["action_mask"]
    return (np.hstack(mask) if isinstance(mask, tuple) else np.ravel(mask)).astype(bool)


class _Watched(gymnasium.Wrapper):
    """Keeps `info` from the vector environment, which is slow to merge it and casts its values."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, self.info = self.env.reset(**options)
        return obs, {}

    def step(self, action: Any) -> tuple[Any, ...]:
        result = self.env.step(action)
        if len(result) != 5:
            raise InputError("step must return (observation, reward, terminated, truncated, info)")
        obs, reward, terminated, truncated, self.info = result
        reward = reward.item() if isinstance(reward, np.ndarray) else reward
        if terminated or truncated:
            numbers = {name: np.asarray(x).item() for name, x in numbers_in(self.info).items()}
            self.ending = Ending(copy.deepcopy(obs), numbers)  # The reset may reuse its array.
        return obs, reward, terminated, truncated, {}
