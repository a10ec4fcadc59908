"""A window on the future, and its encoding."""

from dataclasses import dataclass
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.core.arrays import flatten_steps, look_up
from fiac_jax.core.trajectory import Trajectory
from fiac_jax.networks.products import dense


@dataclass(frozen=True)
class Window:
    """The states and actions of steps t+1..t+K and the rewards of t..t+K, each with its own K.

    A window never crosses into the next episode, and it includes the terminal observation. Each
    slot says whether it is live, past a termination, or unknown because collection stopped.
    """

    states: int | None = None
    actions: int | None = None
    rewards: int | None = None
    td_safe: ClassVar[bool] = True

    def __post_init__(self) -> None:
        given = {part: length for part, length in vars(self).items() if length is not None}
        if not given:
            raise InputError(
                "a Window needs states, actions or rewards; for none, use feature=None"
            )
        for part, length in given.items():
            object.__setattr__(self, part, checks.integer(f"a window's {part}", length, low=0))


class WindowEncoder(nn.Module):
    """Encodes each step once with a shared layer, then lays K encodings side by side."""

    window: Window
    embed: int

    @nn.compact
    def __call__(self, trajectory: Trajectory, next_state: Array, action: Array) -> list[Array]:
        """From `[T, N, size]` encodings of `next_obs` and `action` to the parts of z."""
        window = self.window
        reward = (trajectory.reward / trajectory.reward_scale)[..., None]
        columns = [] if window.rewards is None else [reward]
        # Entry j holds what follows transition j. Slot k of the window at t is entry t + k.
        parts = [
            (window.states, next_state),
            (window.actions, _following(trajectory, action)),
            (window.rewards, _following(trajectory, reward)),
        ]
        if shown := [(length, part) for length, part in parts if length]:
            columns.append(self._slots(trajectory, shown))
        return columns

    def _slots(self, trajectory: Trajectory, parts: list[tuple[int, Array]]) -> Array:
        terminated, stops = trajectory.terminated, trajectory.stops
        status = jnp.stack([terminated, stops & ~terminated], axis=-1).astype(jnp.float32)
        # Far slots leave out the parts whose K is smaller, so there are up to three kinds of entry.
        reaches = sorted({length for length, _ in parts})
        entries = [
            jnp.concatenate([status, *(part * (k >= reach) for k, part in parts)], axis=-1)
            for reach in reaches
        ]
        shared = dense(self.embed, name="shared")
        encoded = jnp.tanh(shared(jnp.concatenate([flatten_steps(entry) for entry in entries])))
        absent = self.param("absent", nn.initializers.orthogonal(), (2, self.embed), jnp.float32)
        past_termination, unknown = len(encoded), len(encoded) + 1

        length, num_envs = stops.shape
        last = last_step(trajectory)
        ends = jnp.take_along_axis(terminated, last, axis=0)
        row = jnp.arange(stops.size).reshape(stops.shape)
        ahead = last - jnp.arange(length)[:, None]
        row, ahead, ends = (x.reshape(-1, 1) for x in (row, ahead, ends))
        slot = jnp.arange(reaches[-1])[None]
        kind = sum(slot >= reach for reach in reaches)
        entry = jnp.where(
            slot <= ahead,
            kind * stops.size + row + slot * num_envs,
            jnp.where(ends, past_termination, unknown),
        )
        return look_up(jnp.concatenate([encoded, absent]), entry)


def _following(trajectory: Trajectory, per_step: Array) -> Array:
    """Step t + 1's value at t, or zero where there is no such step."""
    return jnp.where(trajectory.stops[..., None], 0, jnp.roll(per_step, -1, axis=0))


def last_step(trajectory: Trajectory) -> Array:
    """`[T, N]`: the last step of t's episode that the rollout holds."""

    def backward(last: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        stops, t = step
        last = jnp.where(stops, t, last)
        return last, last

    length, num_envs = trajectory.reward.shape
    steps = (trajectory.stops, jnp.arange(length, dtype=jnp.int32))
    return jax.lax.scan(backward, jnp.zeros(num_envs, jnp.int32), steps, reverse=True)[1]
