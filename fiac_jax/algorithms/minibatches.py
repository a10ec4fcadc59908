"""Cutting a batch into PPO's minibatches."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from fiac_jax.core.arrays import Memory, flatten_steps, look_up, take
from fiac_jax.core.shuffle import shuffles
from fiac_jax.core.trajectory import Batch


def minibatches(
    key: Array, batch: Batch, memory: Memory, epochs: int, count: int, in_sequences: bool
) -> tuple[Array, Callable[[Array], tuple[Batch, Memory]]]:
    """Shuffle `batch` into `count` minibatches, `epochs` times over.

    A minibatch holds single steps, or if `in_sequences`, the whole rollouts of some environments.

    Returns:
        A row of indices for each minibatch, and a function from a row to its minibatch and the
        memory before its first step.
    """
    num_envs = batch.reward.shape[1]
    # Where the sequences do not divide evenly, each comes several times with other steps counted.
    turns = count // math.gcd(count, num_envs)
    steps = flatten_steps(batch)

    def of_steps(rows: Array) -> tuple[Batch, Memory]:
        return _normalized(take(look_up(steps, rows), None)), memory

    def of_sequences(rows: Array) -> tuple[Batch, Memory]:
        turn, envs = jnp.divmod(rows, num_envs)
        chosen = look_up(batch, (slice(None), envs))
        has_turn = jnp.arange(len(batch.reward))[:, None] % turns == turn[None]
        chosen = chosen.replace(weight=chosen.weight * turns * has_turn)
        return _normalized(chosen), look_up(memory, envs)

    order = shuffles(key, epochs, num_envs * turns if in_sequences else batch.reward.size)
    return order.reshape(epochs * count, -1), of_sequences if in_sequences else of_steps


def _normalized(batch: Batch) -> Batch:
    """Give the advantages that count a mean of 0 and a standard deviation of 1."""
    live, advantage = batch.weight > 0, batch.advantage
    count = jnp.maximum(live.sum(dtype=jnp.float32), 1)
    centred = jnp.where(live, advantage - jnp.where(live, advantage, 0).sum() / count, 0)
    return batch.replace(advantage=centred / (jnp.sqrt((centred**2).sum() / count) + 1e-8))
