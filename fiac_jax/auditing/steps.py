"""Whole episodes, as an agent would weigh them in training."""

import jax
import jax.numpy as jnp
from jax import Array

from fiac_envs.checks import InputError
from fiac_envs.task import Task
from fiac_jax.algorithms.agent import Agent
from fiac_jax.algorithms.model import Model
from fiac_jax.algorithms.update import preprocessed, with_advantages
from fiac_jax.auditing.estimates import BATCHES
from fiac_jax.core.trajectory import Batch, Trajectory
from fiac_jax.critics.critic import Prediction

LONGEST_EPISODE = 2000  # if there is no limit
_MOST_STEPS_A_BATCH = 2**20


def as_in_training(
    agent: Agent, model: Model, raw: Trajectory, key: Array
) -> tuple[Batch, Prediction]:
    """The steps of an episodic rollout with their advantages, in the task's units."""
    length, episodes = raw.reward.shape
    if not agent.episodic:
        # In training, rollouts stop wherever they fall, and every stop is bootstrapped.
        phase = jax.random.randint(key, (1, episodes), 0, agent.rollout)
        is_cut = (jnp.arange(length)[:, None] + phase) % agent.rollout == 0
        raw = raw.replace(final=raw.terminated, truncated=raw.truncated | is_cut)
    trajectory = preprocessed(agent, model, raw)
    if model.scales is not None:
        trajectory = model.scales.attached_to(trajectory)
    prediction = agent.critic.predict(model.params.critic, agent.network, trajectory, None)
    steps = with_advantages(agent, prediction, trajectory)
    return steps.replace(advantage=steps.advantage * steps.reward_scale), prediction


def limit_of(agent: Agent, env: Task) -> int | None:
    """The step at which training cuts an episode off."""
    return min(filter(None, [env.time_limit, agent.episodic * agent.rollout_in(env)]), default=None)


def check_size(length: int, per_batch: int) -> None:
    if length * per_batch > _MOST_STEPS_A_BATCH:
        most = _MOST_STEPS_A_BATCH // length * BATCHES
        raise InputError(f"with episodes of up to {length:,} steps, episodes is at most {most:,}")
