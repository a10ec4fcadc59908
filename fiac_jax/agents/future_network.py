"""The network F(s, a, z), and the encoding of a window."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fiac_envs.checks import InputError
from fiac_envs.spaces import clip_to
from fiac_jax.agents.features import Feature, Window, last_step
from fiac_jax.agents.networks import MLP, dense, encode, head
from fiac_jax.core.trajectory import Trajectory, flatten_steps, look_up, select


class FutureNetwork(nn.Module):
    """A torso and a head on the encodings of s, a and z, side by side."""

    torso: nn.Module
    feature: Feature
    embed: int

    @nn.compact
    def __call__(self, trajectory: Trajectory, rows: Array | None) -> Array:
        """F at every step, `[T, N]`, or at the steps `rows`, `[B]`."""
        steps, space = trajectory.reward.shape, trajectory.observation_space
        # A user's network for images cannot read the joined vector, so it encodes each frame.
        reads_frames = len(space.shape) > 1 and not isinstance(self.torso, MLP)
        if reads_frames:
            project = dense(self.embed, name="frames")
            state = trajectory.evaluate(lambda obs: project(self.torso(obs).reshape(len(obs), -1)))
        else:
            both = jnp.stack([trajectory.obs, trajectory.next_obs])
            state = tuple(encode(space, both, self.embed, "states").reshape(2, *steps, -1))
        taken = clip_to(trajectory.action_space, trajectory.action)
        action = encode(trajectory.action_space, taken, self.embed, "actions").reshape(*steps, -1)

        columns = list(select((state[0], action), rows))
        if isinstance(self.feature, Window):
            encoder = WindowEncoder(self.feature, self.embed, name="window")
            columns += encoder(trajectory, state[1], action, rows)
        elif self.feature is not None:
            columns.append(select(_checked(self.feature(trajectory), steps), rows))
        batch = trajectory.reward.size if rows is None else rows.size
        joined = jnp.concatenate([column.reshape(batch, -1) for column in columns], axis=-1)
        hidden = MLP(name="joined")(joined) if reads_frames else self.torso(joined)
        return head(hidden, 1).reshape(steps if rows is None else batch)


class WindowEncoder(nn.Module):
    """Encodes each step once with a shared layer, then lays K encodings side by side."""

    window: Window
    embed: int

    @nn.compact
    def __call__(
        self, trajectory: Trajectory, next_state: Array, action: Array, rows: Array | None
    ) -> list[Array]:
        """From `[T, N, size]` encodings of `next_obs` and `action` to the parts of z at `rows`."""
        window = self.window
        reward = trajectory.reward[..., None]
        columns = [] if window.rewards is None else [select(reward, rows)]
        # Entry j holds what follows transition j. Slot k of the window at t is entry t + k.
        parts = [
            (window.states, next_state),
            (window.actions, _following(trajectory, action)),
            (window.rewards, _following(trajectory, reward)),
        ]
        if shown := [(length, part) for length, part in parts if length]:
            columns.append(self._slots(trajectory, shown, rows))
        return columns

    def _slots(
        self, trajectory: Trajectory, parts: list[tuple[int, Array]], rows: Array | None
    ) -> Array:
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
        row, ahead, ends = (x.reshape(-1, 1) for x in select((row, ahead, ends), rows))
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


def _checked(z: Array, steps: tuple[int, ...]) -> Array:
    if getattr(z, "shape", ())[:2] != steps:
        found = getattr(z, "shape", type(z).__name__)
        raise InputError(f"a feature must return one array [T, N, ...] = {[*steps]}, not {found}")
    return jnp.float32(z)
