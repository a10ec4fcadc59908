"""The one rollout: a scan over time, vmapped over environments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fiac_envs.host.replay import Replay
from fiac_envs.spaces import Value, forbids_all
from fiac_envs.task import Task
from fiac_jax.core.arrays import Memory, Scalar, where
from fiac_jax.core.trajectory import Trajectory

# (memory, observations, first step?, action mask, noise) → memory, actions, their distribution
Act = Callable[[Memory, Value, Array, Array | None, Array], tuple[Memory, Array, Any]]


class Episodes(NamedTuple):
    """Sums over episodes, one for each of `N` environments, free of reward noise."""

    episode_return: Array  # [N]
    discounted_return: Array  # [N]
    episode_length: Array  # [N]
    info: dict[str, Array]  # each [N]: the numbers in the `info` of an episode's last step


class Running(NamedTuple):
    """The episode that is running in each of `N` environments."""

    env_state: Any  # [N, ...]
    memory: Memory  # [N, ...]: the actor's
    time: Array  # [N] int32: steps so far
    discount: Array  # [N]: γ to the power of `time`
    episode_return: Array  # [N]: so far
    discounted_return: Array  # [N]: so far


def start(env: Task, key: Array, num_envs: int, memory: Memory = None) -> Running:
    """Begin a new episode in each environment."""
    env_state = jax.vmap(env.reset)(jax.random.split(key, num_envs))
    zeros = jnp.zeros(num_envs, jnp.float32)
    return Running(env_state, memory, zeros.astype(jnp.int32), zeros + 1, zeros, zeros)


def rollout(
    env: Task,
    act: Act,
    action_noise: Array,
    running: Running,
    key: Array,
    gamma: Scalar,
    horizon: int | Array | None,
    draws: Any = None,
) -> tuple[Running, Trajectory, Episodes]:
    """Act for `T` steps in `N` environments.

    Args:
        env: the task.
        act: the policy.
        action_noise: `[T, N, ...]`, which the policy turns into actions.
        running: where the environments stand.
        key: for the environment's randomness, all of which is drawn before the scan.
        gamma: the discount of the reported `discounted_return`. Learning does not use it.
        horizon: if given, the rollout is episodic. Only each environment's first episode counts,
            and it is cut off at this length. The steps after it are marked as not `live`.
        draws: the environment's randomness, if it is not to come from `key`.

    Returns:
        Where the environments now stand, the trajectory, and sums over the episodes that ended.
    """
    length, num_envs = action_noise.shape[:2]
    draw_key, reward_noise_key = jax.random.split(key)
    episodic = horizon is not None
    if isinstance(env, Replay):  # The host may have begun new episodes since the last rollout.
        running = where(env.recording.is_first, start(env, key, num_envs, running.memory), running)
        running = running._replace(env_state=env.recording.start)

    def step(carry: tuple[Running, Episodes, Array], inputs: Any) -> tuple[Any, Any]:
        (now, ended, live), (env_randomness, noise) = carry, inputs
        obs, mask = (
            jax.vmap(read, axis_size=num_envs)(now.env_state)
            for read in (env.observe, env.action_mask)
        )
        memory, action, distribution = act(now.memory, obs, now.time == 0, mask, noise)
        if isinstance(env, Replay):
            action = env_randomness.action
        env_state, outcome = jax.vmap(env.advance)(env_randomness, now.env_state, action, now.time)
        time = now.time + 1
        truncated = outcome.truncated | (time == horizon) if episodic else outcome.truncated
        done = outcome.terminated | truncated
        so_far = Episodes(
            now.episode_return + outcome.reward,
            now.discounted_return + now.discount * outcome.reward,
            time,
            {},
        )
        ended = jax.tree.map(lambda total, x: total + jnp.where(done & live, x, 0), ended, so_far)
        following = Running(
            env_state,
            memory,
            time=jnp.where(done, 0, time),
            discount=jnp.where(done, 1, now.discount * gamma),
            episode_return=jnp.where(done, 0, so_far.episode_return),
            discounted_return=jnp.where(done, 0, so_far.discounted_return),
        )
        record = Trajectory(
            obs=obs,
            action=action,
            reward=outcome.reward,
            next_obs=outcome.obs,
            terminated=outcome.terminated,
            truncated=truncated,
            final=done if episodic else outcome.terminated,
            live=live,
            time=now.time,
            log_prob=distribution.log_prob(action),
            distribution=distribution,
            action_mask=mask,
            state_id=env.state_id(now.env_state),
            next_state_id=outcome.state_id,
            reward_scale=jnp.ones_like(outcome.reward),
            value_scale=jnp.ones_like(outcome.reward),
            observation_space=env.observation_space,
            action_space=env.action_space,
        )
        last_info = {name: jnp.where(done & live, x, 0) for name, x in outcome.info.items()}
        return (following, ended, live & ~done if episodic else live), (record, last_info)

    zeros = jnp.zeros(num_envs, jnp.float32)
    (running, ended, _), (steps, last_info) = jax.lax.scan(
        step,
        (running, Episodes(zeros, zeros, zeros, {}), jnp.ones(num_envs, bool)),
        (env.draw(draw_key, (length, num_envs)) if draws is None else draws, action_noise),
    )
    ended = ended._replace(info={name: x.sum(axis=0) for name, x in last_info.items()})
    if not episodic:  # As a constant, it costs nothing.
        steps = steps.replace(live=jnp.ones_like(steps.live))
    return running, steps.replace(reward=env.add_noise(reward_noise_key, steps.reward)), ended


def invalid_steps(trajectory: Trajectory) -> Array:
    """`[T, N]`: whether a step had an index outside its space, or a mask that allowed no action."""
    invalid = jnp.zeros(trajectory.live.shape, bool)
    if trajectory.state_id is not None:  # Tables are checked when they are given.
        return invalid
    space = trajectory.observation_space
    invalid |= space.outside(trajectory.obs) | space.outside(trajectory.next_obs)
    if trajectory.action_mask is not None:
        invalid |= forbids_all(trajectory.action_space, trajectory.action_mask)
    return invalid
