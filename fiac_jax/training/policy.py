"""A trained policy, apart from the rest of its agent."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.env import Env
from fiac_envs.spaces import Box, Discrete, Space, clip_to
from fiac_jax.agents.agent import Agent, Heads
from fiac_jax.agents.distributions import Categorical, Distribution, action_noise
from fiac_jax.agents.learner import Model, acting, policy_at
from fiac_jax.agents.networks import Actor
from fiac_jax.agents.views import Standardized, StateIndex, View
from fiac_jax.core.rollout import Episodes, rollout, start
from fiac_jax.training import storage
from fiac_jax.training.descriptions import describe, describe_env, rebuild, rebuild_env

if TYPE_CHECKING:
    import xarray as xr

_VIEWS = {view.__name__: view for view in (View, Standardized, StateIndex)}
_STEPS_AT_ONCE = 2**16


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """Acts on raw observations: one, or any batch `[..., *observation shape]`."""

    network: nn.Module
    spaces: tuple[Space, Space]  # of observations and of actions
    model: Model
    gamma: float
    env_description: dict[str, Any]
    env: Env | None = None

    @classmethod
    def of(cls, agent: Agent, env: Env, model: Model) -> Self:
        """The policy of a model, such as `state.model` from `init` and `update`."""
        actor_only = jax.device_put(Model(Heads(model.params.actor, None), model.view, None))
        spaces = (env.observation_space, env.action_space)
        return cls(agent.network, spaces, actor_only, float(agent.gamma), describe_env(env), env)

    def distribution(self, obs: Any) -> Distribution:
        """`log_probs` and `entropy`; for continuous actions, `mean` and `log_std`."""
        return _distribution(self.network, self.spaces, self.model, self._checked(obs))

    def probs(self, obs: Any) -> Any:
        """The probability of each discrete action, `[..., actions]`."""
        policy = self.distribution(obs)
        if not isinstance(policy, Categorical):
            raise InputError("continuous actions have no probs: use distribution(obs)")
        return _for_host(jnp.exp(policy.log_probs))

    def act(self, key: Array | None, obs: Any, greedy: bool = False) -> Any:
        """Sample actions `[..., *action shape]`, or take the likeliest, which needs no key."""
        key = None if checks.flag("greedy", greedy) else checks.key(key)
        return _for_host(_act(self.network, self.spaces, self.model, self._checked(obs), key))

    def evaluate(
        self,
        env: Env | None = None,
        episodes: int = 100,
        *,
        seed: int = 0,
        greedy: bool = False,
        max_steps: int | None = None,
    ) -> "xr.Dataset":
        """Play fresh episodes, by default in the training environment with all of its settings.

        Returns `episode_return`, `discounted_return` and `episode_length` over `episode`, free of
        reward noise. `max_steps` cuts episodes off, and is needed if there is no time limit.
        """
        import xarray as xr

        env = env or self.env or rebuild_env(self.env_description, None)
        _check_spaces(env, self.spaces)
        if max_steps is None and env.time_limit is None:
            raise InputError(f"{env.name} has no time limit, so evaluate needs max_steps")
        length = checks.integer("max_steps", env.time_limit if max_steps is None else max_steps)
        key = jax.random.key(checks.seed("seed", seed))
        keys = jax.random.split(key, checks.integer("episodes", episodes))
        greedy = checks.flag("greedy", greedy)
        played = _play(self.network, length, greedy, self.model, env, keys, self.gamma)
        return xr.Dataset({name: ("episode", np.ravel(x)) for name, x in played._asdict().items()})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save in a new folder, with the observation normaliser if there is one."""
        folder = Path(path).expanduser()
        if folder.exists():
            raise InputError(f"{folder} already exists; a policy is never saved over anything")
        settings = {
            "network": describe(self.network),
            "spaces": [describe(dataclasses.asdict(space)) for space in self.spaces],
            "view": type(self.model.view).__name__,
            "gamma": self.gamma,
            "env": self.env_description,
        }
        arrays = storage.flatten("actor", self.model.params.actor)
        arrays |= storage.flatten("view", self.model.view)
        storage.write(folder, storage.Saved("policy", settings, arrays))

    def _checked(self, obs: Any) -> Any:
        space = self.spaces[0]
        obs = obs if isinstance(obs, jax.core.Tracer) else np.asarray(obs)
        if obs.dtype.kind not in "biuf" or obs.shape[obs.ndim - len(space.shape) :] != space.shape:
            raise InputError(
                f"observations must be numbers of shape (..., {', '.join(map(str, space.shape))}), "
                f"not {obs.dtype} of shape {obs.shape}"
            )
        if isinstance(space, Box):
            return obs.astype(np.float32)
        if isinstance(obs, np.ndarray) and ((obs < 0) | (obs >= space.n) | (obs % 1 != 0)).any():
            raise InputError(f"an observation must be a whole number from 0 to {space.n - 1}")
        return obs.astype(np.int32)


def load_policy(
    path: str | os.PathLike[str], network: nn.Module | None = None, env: Env | None = None
) -> Policy:
    """Open a saved policy. Pass your own `network` again, and your own `env` to evaluate in."""
    saved = storage.read(Path(path).expanduser(), "policy")
    settings = saved.settings
    torso = rebuild("network", settings["network"], {} if network is None else {"network": network})
    observations, actions = map(_space, settings["spaces"])
    if env is not None:
        env = rebuild_env(settings["env"], env)
        _check_spaces(env, (observations, actions))
    kind: Any = _VIEWS[settings["view"]]
    view = kind(**{f.name: saved.arrays[f"view.{f.name}"] for f in dataclasses.fields(kind)})
    seen = view.space(observations)
    obs = np.zeros((1, *seen.shape), np.int32 if isinstance(seen, Discrete) else np.float32)
    shapes = jax.eval_shape(Actor(torso, seen, actions).init, jax.random.key(0), obs)
    model = jax.device_put(
        Model(Heads(storage.unflatten("actor", shapes, saved), None), view, None)
    )
    return Policy(torso, (observations, actions), model, settings["gamma"], settings["env"], env)


def _space(fields: dict[str, Any]) -> Space:
    if "n" in fields:
        return Discrete(fields["n"])
    low, high = (fields[end] and tuple(map(float, fields[end])) for end in ("low", "high"))
    return Box(tuple(fields["shape"]), low, high)


def _check_spaces(env: Any, spaces: tuple[Space, Space]) -> None:
    if not isinstance(env, Env) or (env.observation_space, env.action_space) != spaces:
        raise InputError(f"the policy maps {spaces[0]} to {spaces[1]}, which does not fit {env!r}")


def _for_host(array: Array) -> Any:
    """NumPy, which Gymnasium wants, unless JAX is tracing."""
    return array if isinstance(array, jax.core.Tracer) else np.array(array)[()]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _distribution(network: nn.Module, spaces: tuple[Space, Space], model: Model, obs: Array) -> Any:
    batch = obs.shape[: obs.ndim - len(spaces[0].shape)]
    policy = policy_at(network, spaces, model, obs.reshape(-1, *spaces[0].shape))
    return jax.tree.map(lambda leaf: leaf.reshape((*batch, *leaf.shape[1:])), policy)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _act(
    network: nn.Module, spaces: tuple[Space, Space], model: Model, obs: Array, key: Array | None
) -> Array:
    policy, actions = _distribution(network, spaces, model, obs), spaces[1]
    noise = action_noise(jax.random.key(0) if key is None else key, actions, policy.entropy.shape)
    return clip_to(actions, policy.sample(noise, greedy=key is None))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _play(
    network: nn.Module, length: int, greedy: bool, model: Model, env: Env, keys: Array, gamma: float
) -> Episodes:
    act = acting(network, env, model, length * len(keys), greedy)

    def episode(key: Array) -> Episodes:
        start_key, action_key, env_key = jax.random.split(key, 3)
        noise = action_noise(action_key, env.action_space, (length, 1))
        return rollout(env, act, noise, start(env, start_key, 1), env_key, gamma, episodic=True)[2]

    return jax.lax.map(episode, keys, batch_size=max(1, _STEPS_AT_ONCE // length))
