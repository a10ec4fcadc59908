"""The one rollout: a scan over time, vmapped over environments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fiac_envs.env import Env, Observation
from fiac_jax.core.trajectory import Trajectory

# Maps a batch of observations, and one step's share of `action_noise`, to actions and log-probs.
Act = Callable[[Observation, Array], tuple[Array, Array]]


class Episodes(NamedTuple):
    """Sums over episodes, one for each of `N` environments, free of reward noise."""

    episode_return: Array  # [N]
    discounted_return: Array  # [N]
    episode_length: Array  # [N]


class Cursor(NamedTuple):
    """Where each of `N` environments stands between two rollouts."""

    env_state: Any  # [N, ...]
    time: Array  # [N] int32: steps since the episode began
    discount: Array  # [N]: γ to the power of `time`
    episode_return: Array  # [N]: so far
    discounted_return: Array  # [N]: so far


def start(env: Env, key: Array, num_envs: int) -> Cursor:
    """Begin a new episode in each environment."""
    env_state = jax.vmap(env.reset)(jax.random.split(key, num_envs))
    zeros = jnp.zeros(num_envs, jnp.float32)
    return Cursor(env_state, zeros.astype(jnp.int32), zeros + 1, zeros, zeros)


def rollout(
    env: Env, act: Act, action_noise: Array, cursor: Cursor, key: Array, gamma: Any, episodic: bool
) -> tuple[Cursor, Trajectory, Episodes]:
    """Act for `T` steps in `N` environments, where `action_noise` is `[T, N, ...]`.

    With `episodic`, only each environment's first episode counts, and it ends at step `T` at the
    latest. Returns the new cursor, the trajectory, and the sums over the episodes that ended.
    """
    length, num_envs = action_noise.shape[:2]
    draw_key, noise_key = jax.random.split(key)

    def step(carry: tuple[Cursor, Episodes, Array], inputs: Any) -> tuple[Any, Any]:
        cursor, ended, live = carry
        draws, noise = inputs
        seen = jax.vmap(env.observe)(cursor.env_state)
        action, log_prob = act(seen, noise)
        env_state, outcome = jax.vmap(env.advance)(draws, cursor.env_state, action)
        time = cursor.time + 1
        if episodic:
            outcome = outcome._replace(truncated=outcome.truncated | (time == length))
        done = outcome.terminated | outcome.truncated
        so_far = Episodes(
            cursor.episode_return + outcome.reward,
            cursor.discounted_return + cursor.discount * outcome.reward,
            time,
        )
        ended = jax.tree.map(lambda total, x: total + jnp.where(done & live, x, 0), ended, so_far)
        following = Cursor(
            env_state,
            time=jnp.where(done, 0, time),
            discount=jnp.where(done, 1, cursor.discount * gamma),
            episode_return=jnp.where(done, 0, so_far.episode_return),
            discounted_return=jnp.where(done, 0, so_far.discounted_return),
        )
        record = (seen, action, log_prob, outcome, live, cursor.time)
        return (following, ended, live & ~done if episodic else live), record

    nothing_ended = Episodes(*jnp.zeros((3, num_envs), jnp.float32))
    (cursor, ended, _), (seen, action, log_prob, outcome, live, time) = jax.lax.scan(
        step,
        (cursor, nothing_ended, jnp.ones(num_envs, bool)),
        (env.draw(draw_key, (length, num_envs)), action_noise),
    )
    trajectory = Trajectory(
        obs=seen.value,
        action=action,
        log_prob=log_prob,
        reward=env.add_noise(noise_key, outcome.reward),
        next_obs=outcome.successor.value,
        terminated=outcome.terminated,
        truncated=outcome.truncated,
        final=outcome.terminated | (outcome.truncated & episodic),
        live=live if episodic else jnp.ones_like(live),
        time=time,
        state_id=seen.state_id,
        next_state_id=outcome.successor.state_id,
        all_obs=env.all_observations,
        observation_space=env.observation_space,
        action_space=env.action_space,
    )
    return cursor, trajectory, ended
