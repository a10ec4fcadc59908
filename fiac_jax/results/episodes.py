"""Playing fresh episodes with a frozen policy, a few steps at a time until all have ended."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fiac_envs.checks import InputError
from fiac_envs.host.pool import Pool
from fiac_envs.host.replay import Replay
from fiac_envs.host.task import HostTask
from fiac_envs.task import Task
from fiac_jax.algorithms.collector import Collector
from fiac_jax.algorithms.model import Model, acting, fresh_memory
from fiac_jax.core.arrays import take
from fiac_jax.core.rollout import Episodes, Running, invalid_steps, rollout, start
from fiac_jax.networks.distributions import action_noise
from fiac_jax.results.evaluation import DIVERGED, invalid_error
from fiac_jax.results.metrics import INFO

if TYPE_CHECKING:
    import xarray as xr

_LONGEST_UNLIMITED = 10_000  # steps of an episode that has no limit

# (running, key, whether it is the first turn) → the task for the next steps, and the host's `info`
_Source = Callable[[Running, Array, bool], tuple[Task, dict[str, np.ndarray]]]


class _Play(NamedTuple):
    network: nn.Module
    greedy: bool
    width: int  # episodes side by side
    length: int  # steps in a turn


def play(
    network: nn.Module,
    model: Model,
    env: Task,
    key: Array,
    *,
    episodes: int,
    max_steps: int | None,
    greedy: bool,
    gamma: float,
) -> "xr.Dataset":
    """The sums and the last `info` of each episode. `max_steps` cuts them off."""
    import xarray as xr

    most, length = (64, 1) if isinstance(env, HostTask) else (1024, 32)
    rounds = math.ceil(episodes / most)
    horizon = max_steps or env.time_limit or _LONGEST_UNLIMITED
    how = _Play(network, greedy, math.ceil(episodes / rounds), min(length, horizon))
    with _source(how, model, env) as (task, source):
        played = [
            _round(how, model, task, source, key, horizon, gamma)
            for key in jax.random.split(key, rounds)
        ]
    absent = np.full(how.width, np.nan, np.float32)
    found = xr.Dataset(
        {
            name: ("episode", np.concatenate([x.get(name, absent) for x in played])[:episodes])
            for name in dict.fromkeys(itertools.chain(*played))
        }
    )
    if not (max_steps or env.time_limit) and found["episode_length"].max() == horizon:
        raise InputError(
            f"{env.name} has no time limit, and an episode had not ended after {horizon:,} steps: "
            "give evaluate a max_steps"
        )
    found["discounted_return"].attrs["gamma"] = gamma
    return found


@contextlib.contextmanager
def _source(how: _Play, model: Model, env: Task) -> Iterator[tuple[Task, _Source]]:
    if not isinstance(env, HostTask):
        yield env, lambda *_: (env, {})
        return
    replay = Replay.of(env, how.length, how.width)
    models = jax.device_put(take(model, None))

    def record(running: Running, key: Array, is_first: bool) -> Any:
        keys = np.asarray(jax.random.key_data(key))[None]
        if is_first:
            collector.restart(keys)
        memory = take(jax.device_get(running.memory), None)
        recording, info = collector.record(models, keys, memory, how.length)
        return replay.replace(recording=take(recording, 0)), take(info, (0, 0))

    with contextlib.closing(Pool([env] * how.width, cores=1)) as pool:
        collector = Collector(pool, (1, how.width), how.network, how.greedy)
        yield replay, record


def _round(
    how: _Play, model: Model, env: Task, source: _Source, key: Array, horizon: int, gamma: float
) -> dict[str, np.ndarray]:
    """The first episode of each of `width` environments."""
    running, key = _start(how, model, env, key)
    found: dict[str, np.ndarray] = {}
    is_over = np.zeros(how.width, bool)
    while not is_over.all():
        task, info = source(running, key, not found)
        running, key, report = _turn(how, model, task, running, key, horizon, gamma)
        ended, is_invalid, has_nan = jax.device_get(report)
        if is_invalid:
            raise invalid_error(env)
        if has_nan:
            raise InputError(f"{DIVERGED}, or else {env.name} gave it a NaN")
        sums = ended._asdict()
        sums |= {INFO + name: np.float32(x) for name, x in (sums.pop("info") | info).items()}
        ends_now = (ended.episode_length > 0) & ~is_over
        found |= {name: np.where(ends_now, x, found.get(name, np.nan)) for name, x in sums.items()}
        is_over |= ends_now
    return found


@functools.partial(jax.jit, static_argnums=0)
def _start(how: _Play, model: Model, env: Task, key: Array) -> tuple[Running, Array]:
    start_key, key = jax.random.split(key)
    return start(env, start_key, how.width, fresh_memory(how.network, model, how.width)), key


@functools.partial(jax.jit, static_argnums=0)
def _turn(
    how: _Play, model: Model, env: Task, running: Running, key: Array, horizon: int, gamma: float
) -> tuple[Running, Array, tuple[Episodes, Array, Array]]:
    key, action_key, env_key = jax.random.split(key, 3)
    act = acting(how.network, model, how.length * how.width, how.greedy)
    noise = action_noise(action_key, env.action_space, (how.length, how.width))
    running, steps, ended = rollout(env, act, noise, running, env_key, gamma, horizon)
    is_invalid, has_nan = invalid_steps(steps), jnp.isnan(steps.log_prob)
    return running, key, (ended, is_invalid.any(where=steps.live), has_nan.any(where=steps.live))
