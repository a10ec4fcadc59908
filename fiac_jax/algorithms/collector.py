"""The second collector: a Python loop over environments that run on the host."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fiac_envs.host.pool import Pool
from fiac_envs.host.replay import Recorded, Recording
from fiac_envs.host.steps import Seen
from fiac_jax.algorithms.model import Model, acting
from fiac_jax.core.arrays import Memory, where
from fiac_jax.core.keys import independent_keys
from fiac_jax.networks.distributions import action_noise


class Collector:
    """Records `M` policies, each in `N` of a pool's environments. They act in one batched call."""

    def __init__(
        self, pool: Pool, shape: tuple[int, int], network: nn.Module, greedy: bool = False
    ) -> None:
        self._pool, self._shape = pool, shape
        self._lower = functools.partial(_act.lower, network, greedy)
        self._act: Any = None
        self.seen: Any = None  # [M, N, ...], once the environments have started

    def restart(self, keys: np.ndarray) -> None:
        """Begin new episodes, seeded by each policy's `[2]` key data."""
        seeds = [np.random.SeedSequence(x).generate_state(self._shape[1]) for x in keys.tolist()]
        self.seen = self._by_policy(self._pool.reset(np.concatenate(seeds)))
        self._is_first = np.ones(self._shape, bool)

    def record(
        self, models: Model, keys: np.ndarray, memory: Memory, length: int
    ) -> tuple[Recording, dict[str, np.ndarray]]:
        """Act for `length` steps. Each argument and result leads with `[M]`.

        Returns:
            The recording, and each number in `info` as `[M, T, N]`: NaN except where episodes end.
        """
        start, is_first, fixed = self.seen, self._is_first, jax.device_put((models, keys))
        actions, steps, endings = [], [], []
        for t in np.arange(length, dtype=np.uint32):
            inputs = (*fixed, memory, self.seen, self._is_first, t)
            self._act = self._act or self._lower(*inputs).compile()
            memory, action, for_env = self._act(*inputs)
            step, ended = self._pool.step(_flat(np.asarray(for_env)))
            self.seen = self._by_policy(step.seen)
            self._is_first = (step.terminated | step.truncated).reshape(self._shape)
            actions.append(_flat(np.asarray(action)))
            steps.append(step)
            endings += ended
        action, step = (jax.tree.map(lambda *x: np.stack(x), *x) for x in (actions, steps))
        ends = step.terminated | step.truncated
        next_obs = jax.tree.map(np.copy, step.seen.obs)
        if endings:
            finals = self._pool.task.stacked([ending.obs for ending in endings])
            jax.tree.map(lambda whole, x: whole.__setitem__(ends, x), next_obs, finals)
        info = {}
        for name in dict.fromkeys(name for ending in endings for name in ending.info):
            info[name] = np.full(ends.shape, np.nan)
            info[name][ends] = [ending.info.get(name, np.nan) for ending in endings]
        reward, flags = np.float32(step.reward), (step.terminated, step.truncated)
        recorded, info = jax.tree.map(
            lambda x: x.reshape(length, *self._shape, *x.shape[2:]).swapaxes(0, 1),
            (Recorded(action, reward, *flags, next_obs, step.seen), info),
        )
        return Recording(start, is_first, recorded), info

    def _by_policy(self, seen: Seen) -> Seen:
        return jax.tree.map(lambda x: x.reshape(*self._shape, *x.shape[1:]), seen)


def _flat(by_policy: np.ndarray) -> np.ndarray:
    return by_policy.reshape(-1, *by_policy.shape[2:])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _act(network: nn.Module, greedy: bool, *inputs: Any) -> tuple[Memory, Array, Array]:
    """The memory, the actions as they were drawn, and as the environments get them."""
    *per_policy, t = inputs

    def one(model: Model, key: Array, memory: Memory, seen: Seen, is_first: Array) -> Any:
        space, stream = model.action_space, independent_keys(key, 3)[2]  # As in `collect`.
        noise = action_noise(jax.random.fold_in(stream, t), space, is_first.shape)
        with model.version.active():
            act = acting(network, model, 0, greedy)
            memory, action, policy = act(memory, seen.obs, is_first, seen.mask, noise)
        # A policy that has diverged must not crash an environment, and the other policies with it.
        allowed = jnp.ones((len(is_first), space.size), bool) if seen.mask is None else seen.mask
        harmless = space.pick(allowed / 2)
        safe = where(jnp.isnan(policy.log_prob(action)), harmless, action)
        return memory, action, space.for_env(safe)

    return jax.vmap(one)(*per_policy)
