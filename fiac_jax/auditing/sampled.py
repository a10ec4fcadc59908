"""The audit of any JAX environment, against rollouts and plain returns."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from fiac_envs.checks import InputError
from fiac_envs.task import Task
from fiac_jax.algorithms.agent import Agent
from fiac_jax.algorithms.model import Model
from fiac_jax.auditing import branches
from fiac_jax.auditing.branches import Shape
from fiac_jax.auditing.critic import CriticAudit
from fiac_jax.auditing.estimates import BATCHES, jackknife
from fiac_jax.auditing.gradient import TrueGradients, audit_gradient
from fiac_jax.auditing.look_alikes import Visits, at_look_alikes
from fiac_jax.auditing.report import Audit
from fiac_jax.auditing.steps import LONGEST_EPISODE, check_size, limit_of
from fiac_jax.core.arrays import take
from fiac_jax.networks.network import has_memory
from fiac_jax.results.episodes import Rules, play
from fiac_jax.results.evaluation import invalid_error
from fiac_jax.training import placement

_BRANCHES = 8  # rollouts from each state
_NEGLIGIBLE = 1e-3  # the discount beyond which rewards are left out of a value
_STEPS_A_BATCH = 20_000  # by default
_MOST_A_BATCH = 64  # episodes, by default
_VISITS_A_BATCH = 1024


class _States(NamedTuple):
    """States drawn from those that episodes visit, and the rollouts from each."""

    weight: np.ndarray  # [states]
    looks: np.ndarray  # [states, size]
    estimate: np.ndarray  # [states, branches]: the critic's
    aim: np.ndarray  # [states, branches]: the return that it aims at
    to_limit: np.ndarray  # [states, branches]: the return up to the time limit


def audit_by_sampling(
    agent: Agent, env: Task, model: Model, episodes: int | None, seed: Any
) -> Audit:
    has_horizon = agent.episodic or env.ends_at_limit
    world, model = env, jax.device_put(model)
    if env.time_limit and not has_horizon:  # Values go on past the limit.
        hint = "run past a time limit that may call for ends_at_limit=True"
        world = env.unlimited().replace(name=f"{env.name}, {hint},")
    pilot_key, *keys = jax.random.split(jax.random.key(seed, impl="philox4x32"), 1 + BATCHES)
    length = limit_of(agent, env) or LONGEST_EPISODE
    total = _steps_to_play(
        agent, world, model, pilot_key, length + _tail(agent) * (not has_horizon)
    )
    wanted = episodes // BATCHES if episodes else min(_STEPS_A_BATCH // total, _MOST_A_BATCH)
    shape = Shape(total, min(length, total), max(wanted // _BRANCHES, 1) * _BRANCHES)
    check_size(total, shape.episodes)

    def batch(key: Array) -> Any:
        return _batch(shape, agent, world, model, key)

    first = batch(keys[0])  # It compiles, and the rest share the cores.
    with ThreadPoolExecutor(len(placement.threads())) as pool:
        try:
            terms, states, visits, is_q = zip(first, *pool.map(batch, keys[1:]), strict=True)
        finally:
            pool.shutdown(cancel_futures=True)
    samples, *true = np.stack(terms, axis=1)
    found: _States = jax.tree.map(lambda *x: np.stack(x).astype(float), *states)
    if not (np.isfinite(samples).all() and np.isfinite(found.aim).all()):
        raise InputError(f"{env.name} gave a NaN or an infinity, so there is nothing to audit")
    alike = None if has_memory(agent.network) else at_look_alikes(found.looks, visits)
    return Audit.of(
        agent,
        env,
        is_exact=False,
        episodes=shape.episodes * BATCHES,
        episode_limit=shape.length,
        critic=_audit_critic("Q" if is_q[0] else "V", found, alike, has_horizon),
        gradient=audit_gradient(
            samples, shape.episodes, TrueGradients._make([*true, 0 * samples[0]])
        ),
    )


def _tail(agent: Agent) -> int:
    """The steps after the time limit that still count in a value."""
    if not 0 < agent.gamma < 1:
        return int(agent.gamma) * LONGEST_EPISODE
    return min(math.ceil(math.log(_NEGLIGIBLE, agent.gamma)), LONGEST_EPISODE)


def _steps_to_play(agent: Agent, env: Task, model: Model, key: Array, most: int) -> int:
    """`most`, unless episodes end far sooner."""
    played = play(
        Rules(agent.network, 128, most, greedy=False), take(model, None), key[None], env, {}
    )
    played.check(env)
    longest = played.values["episode_length"].max()
    return min(most, 3 * int(longest))


def _batch(shape: Shape, agent: Agent, env: Task, model: Model, key: Array) -> Any:
    """Independent episodes for the gradient, and branches from some of them for the critic."""
    count, rng = shape.episodes, np.random.default_rng(jax.random.key_data(key).tolist())

    def played(parent: np.ndarray, shared: np.ndarray) -> tuple[branches.Played, Any]:
        whole = branches.play(shape, agent, env, model, key, np.int32(parent), np.int32(shared))
        if whole.is_invalid:
            raise invalid_error(env)
        return whole, jax.device_get(whole._replace(raw=whole.raw.live))

    whole, parents = played(np.arange(count), np.full((2, count), shape.total))
    terms = branches.score_terms(agent, model, whole)
    live = parents.raw[: shape.length]
    # A step drawn evenly from an episode, weighted by its length, is a draw from all visits.
    lengths = live.sum(axis=0)[: count // _BRANCHES]
    times = np.repeat(rng.integers(lengths), _BRANCHES)
    shared = np.stack([times, times + parents.is_q])
    _, after = played(np.repeat(np.arange(len(lengths)), _BRANCHES), shared)

    def at_states(values: np.ndarray) -> np.ndarray:
        return values[times, np.arange(count)].reshape(-1, _BRANCHES, *values.shape[2:])

    returns, to_limit = at_states(after.returns), at_states(after.returns_to_limit)
    looks, estimate = at_states(after.looks)[:, 0], at_states(after.estimate)
    kept = rng.random(live.shape) < _VISITS_A_BATCH / live.size
    seen = (parents.looks, parents.estimate, parents.returns[: shape.length])
    visits = Visits(*(x[live & kept] for x in seen))
    states = _States(lengths, looks, estimate, returns, to_limit)
    return np.asarray(terms), states, visits, parents.is_q


def _audit_critic(
    kind: str, states: _States, alike: np.ndarray | None, has_horizon: bool
) -> CriticAudit:
    """`states` leads with `[batches]`, and `alike` is from `at_look_alikes`."""

    def squared_mean(x: np.ndarray) -> np.ndarray:
        """Only products of two different branches count, so their noise adds nothing."""
        return (x.sum(axis=-1) ** 2 - (x**2).sum(axis=-1)) / (_BRANCHES * (_BRANCHES - 1))

    error, unknown = states.estimate - states.aim, np.full(states.weight.shape, np.nan)
    forced = unknown
    if alike is not None:
        # E[(V − c)(V − V′)] is the variance of V among look-alikes for any c. A near c is quiet.
        own, theirs = states.aim - alike[0, ..., None], alike[1] - alike[0]
        forced = np.nan_to_num(squared_mean(own) - own.mean(axis=-1) * theirs)
    per_state = {
        "error": squared_mean(error),
        "look_alike_error": forced,
        "horizon_gap": unknown if has_horizon else squared_mean(states.aim - states.to_limit),
        "total_gap": unknown if has_horizon else squared_mean(states.estimate - states.to_limit),
        "scale": squared_mean(states.aim),
    }
    sums = (states.weight * np.stack([*per_state.values(), error.mean(axis=-1)])).sum(axis=-1)
    *squares, mean_error = jackknife(
        lambda kept: sums[:, kept].sum(axis=1) / states.weight[kept].sum(), BATCHES
    )
    return CriticAudit.of(
        dict(zip(per_state, squares, strict=True)),
        mean_error,
        kind=kind,
        coverage=1.0,
        estimate=states.estimate.mean(axis=-1).reshape(-1, 1),
        exact=states.aim.mean(axis=-1).reshape(-1, 1),
        weight=states.weight.reshape(-1, 1) / states.weight.sum(),
    )
