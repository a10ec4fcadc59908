"""A trained policy, apart from the rest of its agent."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.finite.mdp import FiniteMDP
from fiac_envs.host.task import HostTask
from fiac_envs.make import as_it_stands, versioned
from fiac_envs.probes import Probe
from fiac_envs.spaces import Box, Dict, Discrete, Space, as_mask, forbids_all, parts_of
from fiac_envs.task import Task
from fiac_jax.algorithms.agent import Agent
from fiac_jax.algorithms.model import Model, fresh_memory
from fiac_jax.algorithms.own_parts import is_own, network_probe
from fiac_jax.core.arrays import Memory, take
from fiac_jax.networks.actions import UnitBox
from fiac_jax.networks.distributions import Distribution, Gaussian
from fiac_jax.networks.network import has_memory
from fiac_jax.results import behaviour, descriptions, evaluation, recording, storage
from fiac_jax.results.episodes import LONGEST_UNLIMITED, Rules, play, play_on_host, pool_for

if TYPE_CHECKING:
    import xarray as xr


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """Acts on raw observations: one, or any batch `[..., *observation shape]`.

    A policy that was trained with action masks takes one as `mask=`, `[..., actions]`. On a finite
    MDP whose observation is the state's index, it knows them itself.

    Example:
        >>> import jax, fiac_jax as fj
        >>> agent, env = fj.a2c(network=fj.GRU(8)), fj.make_env("HazardGrid")
        >>> policy = fj.Policy.of(agent, env, fj.init(agent, env, jax.random.key(0)).model)
        >>> action, memory = policy.step(jax.random.key(1), 0, policy.start())
        >>> memory.shape
        (8,)
    """

    network: nn.Module
    spaces: tuple[Space, Space]  # of observations and of actions
    model: Model
    gamma: float  # of the returns that `evaluate` reports
    env_description: dict[str, Any]
    env: Task | None = None
    is_masked: bool = False
    masks: Any = None  # [states, actions], if the observation tells the mask
    diverged: bool = False

    @classmethod
    def of(cls, agent: Agent, env: Task, model: Model) -> Self:
        """The policy of a model, such as `state.model` from `init` and `update`."""
        model = model.for_acting()
        return cls(
            agent.network,
            (env.observation_space, env.action_space),
            jax.device_put(model),
            float(agent.reported_gamma),
            descriptions.describe_env(env),
            env,
            env.is_masked,
            env.mask if isinstance(env, FiniteMDP) and env.features is None else None,
            has_diverged(model),
        )

    def start(self, *batch: int) -> Memory:
        """The memory at the start of an episode, or of a `batch` of them. None if there is none."""
        count = math.prod(checks.integer("the batch", size) for size in batch)
        memory = fresh_memory(self.network, self.model, count)
        return _for_host(jax.tree.map(lambda x: x.reshape((*batch, *x.shape[1:])), memory))

    def step(
        self, key: Array | None, obs: Any, memory: Memory, greedy: bool = False, *, mask: Any = None
    ) -> tuple[Any, Memory]:
        """Choose actions, and return them with the memory to pass to the episode's next step.

        Args:
            key: a JAX random key. A greedy choice needs none.
            obs: one observation or a batch.
            memory: from `start` at an episode's first step, and afterwards from the last `step`.
            greedy: take the likeliest action.
            mask: True for each action that is allowed.
        """
        key = None if checks.flag("greedy", greedy) else checks.key(key)
        action, memory, _ = self._run(key, obs, memory, mask)
        return _for_host((action, memory))

    def act(self, key: Array | None, obs: Any, greedy: bool = False, *, mask: Any = None) -> Any:
        """Sample actions `[..., *action shape]`, or take the likeliest, which needs no key."""
        if has_memory(self.network):
            raise InputError(
                "act would forget the history, and this policy has memory: use "
                "`memory = policy.start()` and `action, memory = policy.step(key, obs, memory)`"
            )
        return self.step(key, obs, None, greedy, mask=mask)[0]

    def distribution(self, obs: Any, memory: Memory = None, *, mask: Any = None) -> Distribution:
        """`log_probs` and `entropy`; for continuous actions, `mean` and `log_std`."""
        return self._run(None, obs, memory, mask)[2]

    def probs(self, obs: Any, memory: Memory = None, *, mask: Any = None) -> Any:
        """The probability of each action, `[..., actions]`; for `MultiDiscrete`, one a choice."""
        policy = self.distribution(obs, memory, mask=mask)
        if isinstance(policy, Gaussian):
            raise InputError("continuous actions have no probs: use distribution(obs)")
        return _for_host(policy.probs)

    def evaluate(
        self,
        env: Any = None,
        episodes: int = 100,
        *,
        seed: int = 0,
        greedy: bool = False,
        max_steps: int | None = None,
    ) -> "xr.Dataset":
        """Play fresh episodes, by default in the training environment with all of its settings.

        Returns `episode_return`, `discounted_return` and `episode_length` over `episode`, free of
        reward noise, and each number in the last step's `info`. `max_steps` cuts episodes off.
        With no time limit, it is needed for episodes of 10,000 steps or more.
        """
        import xarray as xr

        env, model, key = self._set_in(env, seed)
        limit = checks.time_limit(max_steps, "max_steps") or env.time_limit
        count, greedy = checks.integer("episodes", episodes), checks.flag("greedy", greedy)
        rules = Rules(self.network, count, limit or LONGEST_UNLIMITED, greedy, self.gamma)
        alone = (rules, take(model, None), key[None])
        if isinstance(env, HostTask):
            with contextlib.closing(pool_for(rules, [env], cores=1)) as pool:
                played = play_on_host(*alone, pool)
        else:
            played = play(*alone, env, {})
        played.check(env)
        found = xr.Dataset({name: ("episode", x[0]) for name, x in played.values.items()})
        if not limit and found["episode_length"].max() == rules.horizon:
            raise InputError(
                f"{env.name} has no time limit, and an episode had not ended after "
                f"{rules.horizon:,} steps: give evaluate a max_steps"
            )
        found["discounted_return"].attrs["gamma"] = self.gamma
        return found

    def record(
        self,
        path: str | os.PathLike[str],
        env: Any = None,
        *,
        seed: int = 0,
        greedy: bool = False,
        max_steps: int = 1000,
        fps: float | None = None,
    ) -> None:
        """Play one episode, and write it as a GIF.

        Args:
            path: a file whose name ends in `.gif`.
            env, seed, greedy: as in `evaluate`.
            max_steps: the episode is cut off here.
            fps: frames a second. By default, from 4 to 50, so that it takes about ten seconds.
        """
        file = recording.gif_path(path)
        env, model, key = self._set_in(env, seed)
        limit, greedy = checks.integer("max_steps", max_steps), checks.flag("greedy", greedy)
        rate = None if fps is None else checks.number("fps", fps, 0.1, 50)
        memory, (env_key, key) = self.start(), jax.random.split(key)

        def act(obs: Any, mask: Any) -> Array:
            nonlocal memory, key
            key, own = jax.random.split(key)
            obs = env.observation_space.cast(obs)
            mask = None if mask is None else as_mask(env.action_space, mask)
            action, memory, *_ = evaluation.step(
                self.network, model, None if greedy else own, obs, memory, mask
            )
            return action

        recording.write_gif(file, env, act, env_key, limit, rate)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save in a new folder, with the observation normaliser if there is one."""
        self._refuse_if_diverged()
        folder = checks.folder("path", path)
        if folder.exists():
            raise InputError(f"{folder} already exists; a policy is never saved over anything")
        settings, arrays = behaviour.record(
            network_probes(self.network, self.model.normalizer.space)
        )
        settings |= {
            "network": descriptions.describe(self.network),
            "spaces": [descriptions.describe_space(space) for space in self.spaces],
            "normalizer": type(self.model.normalizer).__name__,
            "normalize_actions": isinstance(self.model.action_space, UnitBox),
            "gamma": self.gamma,
            "env": self.env_description,
            "is_masked": self.is_masked,
        }
        arrays |= storage.flatten("actor", self.model.params.actor)
        arrays |= storage.flatten("normalizer", self.model.normalizer)
        arrays |= storage.flatten("masks", self.masks)
        storage.write(folder, storage.Saved("policy", settings, arrays))

    def _set_in(self, env: Any, seed: int) -> tuple[Task, Model, Array]:
        """The task to play in, this policy's model as it reads that task, and a key."""
        self._refuse_if_diverged()
        env = env or self.env or descriptions.rebuild_env(self.env_description, None)
        env = versioned(as_it_stands(env))
        model = evaluation.fitted_to(env, self.model, self.spaces)
        if self.is_masked and not env.is_masked:
            raise InputError(f"this policy was trained with action masks, and {env.name} has none")
        return env, model, jax.random.key(checks.seed("seed", seed), impl="threefry2x32")

    def _run(self, key: Array | None, obs: Any, memory: Memory, mask: Any) -> Any:
        self._refuse_if_diverged()
        space, actions = self.spaces
        if isinstance(space, Dict) and not isinstance(parts_of(obs), Mapping):
            obs = space.unflatten(Box(shape=(space.size,)).cast(obs, "flattened observations"))
        obs = space.cast(obs, "observations")
        if _is_known_to_hold(space.outside(obs)):
            indices = f"from 0 to {space.n - 1}" if type(space) is Discrete else f"in {space}"
            raise InputError(f"an observation must be a whole number {indices}")
        if has_memory(self.network) != (memory is not None):
            needed = "the one from policy.start() or the last step" if memory is None else "None"
            raise InputError(f"this policy's memory must be {needed}")
        if mask is None and self.masks is not None:
            mask = jnp.asarray(self.masks)[obs]
        elif mask is not None:
            mask = as_mask(actions, mask)
            if _is_known_to_hold(forbids_all(actions, mask)):
                raise InputError("the mask allows no action")
        elif self.is_masked:
            raise InputError("this policy was trained with action masks: pass this step's as mask=")
        *result, has_nan = evaluation.step(self.network, self.model, key, obs, memory, mask)
        if _is_known_to_hold(has_nan):
            raise InputError(f"{evaluation.DIVERGED}, or else the observation holds a NaN")
        return result

    def _refuse_if_diverged(self) -> None:
        if self.diverged:
            raise InputError(evaluation.DIVERGED)


def network_probes(network: nn.Module, space: Space) -> dict[str, Probe]:
    return {"network": network_probe(network, space)} if is_own(network) else {}


def has_diverged(model: Model) -> bool:
    return any(_is_known_to_hold(~_numpy(leaf).isfinite(leaf)) for leaf in jax.tree.leaves(model))


def _numpy(array: Any) -> Any:
    return jnp if isinstance(array, jax.core.Tracer) else np


def _is_known_to_hold(condition: Any) -> bool:
    """Whether a condition holds anywhere. While JAX is tracing, there is no telling."""
    return not isinstance(condition, jax.core.Tracer) and bool(np.any(np.asarray(condition)))


def _for_host(tree: Any) -> Any:
    """NumPy, which Gymnasium wants, unless JAX is tracing."""
    return jax.tree.map(lambda x: x if isinstance(x, jax.core.Tracer) else np.array(x)[()], tree)
