"""Playing fresh episodes with frozen policies, a few steps at a time until all have ended.

Several policies play at once. Their models, their keys and the results lead with `[M]`.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fiac_envs.checks import InputError
from fiac_envs.host.pool import Pool
from fiac_envs.host.replay import Replay
from fiac_envs.task import Task
from fiac_jax.algorithms.collector import Collector
from fiac_jax.algorithms.model import Model, acting, fresh_memory
from fiac_jax.core.rollout import Running, invalid_steps, rollout, start
from fiac_jax.networks.distributions import action_noise
from fiac_jax.results.evaluation import DIVERGED, invalid_error
from fiac_jax.results.metrics import INFO

LONGEST_UNLIMITED = 10_000  # steps of an episode that has no limit
# The most episodes side by side, the steps in a turn, and the turns in one compiled call.
_IN_JAX, _ON_HOST = (1024, 32, 32), (64, 1, 1)

Leaves = dict[int, Any]  # those of a task that each policy has its own of, by position
# (running, keys, whether it is the first turn) → the leaves for the next steps, the host's `info`
_Source = Callable[[Running, Array, bool], tuple[Leaves, dict[str, np.ndarray]]]


class Rules(NamedTuple):
    network: nn.Module
    episodes: int
    horizon: int  # Episodes are cut off here.
    greedy: bool
    gamma: float = 1.0


class Played(NamedTuple):
    values: dict[str, np.ndarray]  # [M, episodes]: the sums and the last `info` of each episode
    is_invalid: np.ndarray  # [M]: whether an observation or a mask was
    has_nan: np.ndarray  # [M]: whether the policy gave one, which ends its episodes

    def check(self, env: Task) -> None:
        if self.is_invalid.any():
            raise invalid_error(env)
        if self.has_nan.any():
            raise InputError(f"{DIVERGED}, or else {env.name} gave it a NaN")


class _Turn(NamedTuple):
    network: nn.Module
    greedy: bool
    width: int  # episodes side by side
    length: int  # steps
    in_a_call: int


def play(rules: Rules, models: Model, keys: Array, env: Task, own: Leaves) -> Played:
    """Play in a JAX environment."""
    turn = _turn_for(rules, *_IN_JAX)
    return _rounds(rules, turn, models, keys, env, own, lambda *_: (own, {}))


def pool_for(rules: Rules, tasks: list[Any], cores: int) -> Pool:
    """Gymnasium environments for `play_on_host`, given one task for each policy."""
    return Pool([task for task in tasks for _ in range(_turn_for(rules, *_ON_HOST).width)], cores)


def play_on_host(rules: Rules, models: Model, keys: Array, pool: Pool) -> Played:
    turn, models = _turn_for(rules, *_ON_HOST), jax.device_put(models)
    replay = Replay.of(pool.task, turn.length, turn.width)
    collector = Collector(pool, (len(keys), turn.width), turn.network, turn.greedy)

    def record(running: Running, keys: Array, is_first: bool) -> Any:
        data = np.asarray(jax.random.key_data(keys))
        if is_first:
            collector.restart(data)
        memory = jax.device_get(running.memory)
        recording, info = collector.record(models, data, memory, turn.length)
        return replay.leaves_of(recording), {name: x[:, 0] for name, x in info.items()}

    return _rounds(rules, turn, models, keys, replay, {}, record)


def _turn_for(rules: Rules, most: int, length: int, in_a_call: int) -> _Turn:
    width = math.ceil(rules.episodes / math.ceil(rules.episodes / most))
    return _Turn(rules.network, rules.greedy, width, min(length, rules.horizon), in_a_call)


def _rounds(
    rules: Rules, turn: _Turn, models: Model, keys: Array, env: Task, own: Leaves, source: _Source
) -> Played:
    """Each round plays the first episode of each of `width` environments."""
    count, shape = math.ceil(rules.episodes / turn.width), (len(keys), turn.width)
    rounds, faults = [], np.zeros((2, len(keys)), bool)
    for index in range(count):
        running, key = _start(turn, count, index, env, own, models, keys)
        found: dict[str, np.ndarray] = {}
        is_over = np.zeros(shape, bool)
        while not (is_over.all(axis=1) | faults.any(axis=0)).all():
            leaves, info = source(running, key, not found)
            running, key, report = _take(
                turn, rules.horizon, rules.gamma, env, leaves, models, running, key, is_over
            )
            ended, *flags = jax.device_get(report)
            sums, faults = ended._asdict(), faults | np.array(flags)
            sums |= {INFO + name: np.float32(x) for name, x in (sums.pop("info") | info).items()}
            ends_now = (ended.episode_length > 0) & ~is_over
            found |= {k: np.where(ends_now, x, found.get(k, np.nan)) for k, x in sums.items()}
            is_over = is_over | ends_now
        rounds.append(found)
    absent = np.full(shape, np.nan, np.float32)
    values = {
        name: np.concatenate([x.get(name, absent) for x in rounds], axis=1)[:, : rules.episodes]
        for name in dict.fromkeys(itertools.chain(*rounds))
    }
    return Played(values, *faults)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _start(turn: _Turn, rounds: int, index: int, env: Task, *per_policy: Any) -> Any:
    def one(own: Leaves, model: Model, key: Array) -> tuple[Running, Array]:
        start_key, key = jax.random.split(jax.random.split(key, rounds)[index])
        with model.version.active():
            memory = fresh_memory(turn.network, model, turn.width)
        return start(env.with_leaves(own), start_key, turn.width, memory), key

    return jax.vmap(one)(*per_policy)


@functools.partial(jax.jit, static_argnums=0)
def _take(turn: _Turn, horizon: int, gamma: float, env: Task, *per_policy: Any) -> Any:
    """Take turns until every episode is over, or it is time to return to Python."""

    def one(own: Leaves, model: Model, running: Running, key: Array, is_over: Array) -> Any:
        @jax.jit  # So that it is traced once, for its shapes and for the loop.
        def take_turn(running: Running, key: Array, is_over: Array) -> Any:
            key, action_key, env_key = jax.random.split(key, 3)
            noise = action_noise(action_key, env.action_space, (turn.length, turn.width))
            with model.version.active():
                act = acting(turn.network, model, turn.length * turn.width, turn.greedy)
                running, steps, ended = rollout(
                    env.with_leaves(own), act, noise, running, env_key, gamma, horizon
                )
            counts = steps.live & ~is_over[None]
            faults = (
                x.any(where=counts) for x in (invalid_steps(steps), jnp.isnan(steps.log_prob))
            )
            return running, key, (jax.tree.map(lambda x: jnp.where(is_over, 0, x), ended), *faults)

        def over(report: Any) -> Array:
            return is_over | (report[0].episode_length > 0)

        def add_turn(carry: Any) -> Any:
            count, running, key, report = carry
            running, key, latest = take_turn(running, key, over(report))
            return count + 1, running, key, jax.tree.map(jnp.add, report, latest)

        shapes = jax.eval_shape(take_turn, running, key, is_over)[2]
        start = (0, running, key, jax.tree.map(jnp.zeros_like, shapes))
        return jax.lax.while_loop(
            lambda carry: (carry[0] < turn.in_a_call) & ~over(carry[3]).all(), add_turn, start
        )[1:]

    return jax.vmap(one)(*per_policy)
