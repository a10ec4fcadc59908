"""Episodes that share their past and then part, which is how a state is rolled out several times.

Sharing the random draws, and not copying the state, gives the actor's and the critic's memory and
the critic's view of the future with no code of their own.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from fiac_envs.probes import seeded
from fiac_envs.task import Task
from fiac_jax.algorithms.agent import Agent
from fiac_jax.algorithms.model import Model, acting, fresh_memory
from fiac_jax.algorithms.update import as_float32, policy_on
from fiac_jax.auditing.steps import as_in_training
from fiac_jax.core.arrays import Params, Tree, take
from fiac_jax.core.returns import targets
from fiac_jax.core.rollout import invalid_steps, rollout, start
from fiac_jax.core.trajectory import Trajectory
from fiac_jax.networks.distributions import action_noise

_LOOK_SIZE = 16  # A longer observation is told from others by so many random projections.


class Shape(NamedTuple):
    total: int  # the steps that are played, past the time limit too
    length: int  # those that training would see
    episodes: int


class Played(NamedTuple):
    """Each is `[length, episodes]`, unless it says otherwise. Returns are free of reward noise."""

    raw: Trajectory  # [total, episodes]
    returns: Array  # [total, episodes]
    returns_to_limit: Array
    advantage: Array  # the agent's own
    estimate: Array  # the critic's Q or F if it has one, and else its V
    looks: Array  # [length, episodes, size]: what that estimate is a function of
    is_q: Array  # [] bool
    is_invalid: Array  # [] bool: whether the environment left its spaces


@functools.partial(jax.jit, static_argnums=0)
def play(
    shape: Shape, agent: Agent, env: Task, model: Model, key: Array, parent: Array, shared: Array
) -> Played:
    """Each episode follows the draws of its `parent` for a while, and then goes its own way.

    Args:
        shape, agent, env, model: `env` has no time limit, unless that is the agent's horizon.
        key: two calls with one key have the same parents.
        parent: `[episodes]` indices.
        shared: `[2, episodes]`: for how many steps the environment's draws and the actions are its.
    """
    agent, (total, length, count) = as_float32(agent), shape
    start_key, action_key, env_key, noise_key, phase_key = jax.random.split(key, 5)
    time = jnp.arange(total)[:, None]

    def spliced(draws: Tree, steps: Array) -> Tree:
        own = count + jnp.arange(count)
        return take(draws, (time, jnp.where(time < steps[None], parent[None], own[None])))

    with model.version.active():
        running = start(env, start_key, count, fresh_memory(agent.network, model, count))
        _, raw, _ = rollout(
            env.replace(reward_noise=0.0),
            acting(agent.network, model, total * count),
            spliced(action_noise(action_key, env.action_space, (total, 2 * count)), shared[1]),
            take(running, parent),
            env_key,
            agent.gamma,
            horizon=total,
            draws=spliced(env.draw(env_key, (total, 2 * count)), shared[0]),
        )
        head = take(raw, slice(length))
        noisy = head.replace(reward=env.add_noise(noise_key, head.reward))
        steps, prediction = as_in_training(agent, model, noisy, phase_key)
    is_q = prediction.action_value is not None
    seen = [steps.observation_space.flatten(steps.obs)]
    seen += [steps.action_space.flatten(steps.action_space.clip(steps.action))] * is_q
    looks = jnp.concatenate(seen, axis=-1)
    if looks.shape[-1] > _LOOK_SIZE:
        looks = jnp.tensordot(
            looks, seeded(looks.shape[-1], _LOOK_SIZE) - 0.5, 1, precision="highest"
        )
    returns, to_limit = (targets(x, 0 * x.reward, agent.gamma, 1.0) for x in (raw, head))
    return Played(
        raw,
        returns,
        to_limit,
        steps.advantage,
        jnp.asarray(prediction.action_value if is_q else prediction.value),
        looks,
        jnp.bool_(is_q),
        invalid_steps(raw).any(where=raw.live),
    )


@jax.jit
def score_terms(agent: Agent, model: Model, played: Played) -> Array:
    """`[4, parameters]`, from independent episodes: the agent's own mean score term, and then
    unbiased estimates of the first three `TrueGradients`, which owe nothing to the critic."""
    agent, raw, length = as_float32(agent), played.raw, len(played.advantage)
    total, count = raw.reward.shape
    returns = jnp.where(raw.live, played.returns, 0)
    others = jnp.maximum(raw.live.sum(axis=1, keepdims=True) - 1, 1)
    plain = returns - (returns.sum(axis=1, keepdims=True) - returns) / others
    time = jnp.arange(total)[:, None]
    target = agent.gamma ** jnp.float32(time) * plain
    cut_off = target * (time < length)
    undiscounted = cut_off if agent.discount_weighting else plain * (time < length)
    own = jnp.pad(played.advantage, ((0, total - length), (0, 0)))
    weights = jnp.where(raw.live[None], jnp.stack([own, target, cut_off, undiscounted]), 0)
    seen = raw.replace(
        obs=model.normalizer(raw.obs),
        observation_space=model.normalizer.space,
        action_space=model.action_space,
    )

    def log_probs(params: Params) -> Array:
        return policy_on(agent, params, seen, None).log_prob(seen.action)

    with model.version.active():
        _, pull_back = jax.vjp(log_probs, model.params.actor)
        return jax.lax.map(lambda x: ravel_pytree(pull_back(x))[0], weights / count)
