"""A transition as the reward model reads it: as hashes for its table, and as a vector."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_envs.spaces import Box, Discrete, Value
from fiac_jax.core.trajectory import Trajectory

# Random floats do coincide now and then, but not this often within this many steps.
_REPEATS, _WATCHED_STEPS = 8, 10**6
_TALLIES = 1024


class Kinds(NamedTuple):
    """The coarse classes of transitions, few enough that each has a row of its own in the table."""

    contexts: int  # indices, or hashes of the change in an image's totals, or 1
    actions: int  # or 1, if an action is not an index
    is_indexed: bool  # whether the context is the observation

    @classmethod
    def of(cls, trajectory: Trajectory) -> "Kinds":
        space, actions = trajectory.observation_space, trajectory.action_space
        count = actions.n if isinstance(actions, Discrete) else 1
        if isinstance(space, Discrete) and isinstance(actions, Discrete):
            return cls(space.n, count, True)
        has_image = any(x.ndim > 3 for x in jax.tree.leaves(trajectory.obs))
        return cls(_TALLIES if has_image else 1, count, False)

    @property
    def size(self) -> int:
        return 2 * self.contexts * self.actions

    def classify(self, trajectory: Trajectory) -> Array:
        context = trajectory.obs if self.is_indexed else 0
        if self.contexts > 1 and not self.is_indexed:
            context = jnp.int32(_hash(_words(_tallies(trajectory))) % _TALLIES)
        action = trajectory.action if self.actions > 1 else 0
        return 2 * (context * self.actions + action) + jnp.int32(trajectory.terminated)


class Cells(NamedTuple):
    """The sets of transitions that each step belongs to."""

    kind: Array  # [T, N] int32: from `Kinds.classify`
    transition: Array  # [T, N] uint32: a hash, never 0
    shared: Array  # [T, N, 3] uint32: hashes of the successor, the observation and its action


class Hasher(struct.PyTreeNode):
    """Hashes the entries of an observation that repeat. The others would only split its cell."""

    first: Array  # [entries] uint32: an observation to compare others with
    matches: Array  # [entries] int32: how often it has come, counted up to `_REPEATS`

    @classmethod
    def of(cls, trajectory: Trajectory, is_finite: bool) -> Self:
        first = jnp.zeros_like(_words(trajectory.obs)[0, 0])
        is_whole = jax.tree.map(
            lambda x: jnp.full(x.shape, is_finite or x.dtype.kind != "f"), trajectory.obs
        )
        return cls(first, _REPEATS * jnp.int32(_words(is_whole)[0, 0]))

    def updated(self, trajectory: Trajectory, steps: Array) -> Self:
        """Take in the trajectory that follows `steps` earlier ones."""
        words = _words(trajectory.obs)
        # The start may never come again, so an entry gets a new value each time the steps double.
        doubles = jnp.frexp(steps + trajectory.live.size)[1] > jnp.frexp(steps)[1]
        is_renewed = doubles & (self.matches < _REPEATS)
        first = jnp.where(is_renewed, words[0, 0], self.first)
        is_match = (
            (words == first[None, None]) & trajectory.live[..., None] & (steps < _WATCHED_STEPS)
        )
        matches = jnp.where(is_renewed, 0, self.matches) + is_match.sum(
            axis=(0, 1), dtype=jnp.int32
        )
        return self.replace(first=first, matches=jnp.minimum(matches, _REPEATS))

    def is_complete(self, trajectory: Trajectory) -> Array:
        """Whether a hash stands for the whole of a transition."""
        return (self.matches >= _REPEATS).all() & (not isinstance(trajectory.action_space, Box))

    def cells(self, trajectory: Trajectory) -> Cells:
        obs, successor = (
            _hash(jnp.where(self.matches[None, None] >= _REPEATS, _words(x), 0))
            for x in (trajectory.obs, trajectory.next_obs)
        )
        space, ends = trajectory.action_space, trajectory.terminated
        successor = _joined(successor, jnp.uint32(ends))
        pair = obs if isinstance(space, Box) else _joined(obs, _hash(_words(trajectory.action)))
        return Cells(
            kind=Kinds.of(trajectory).classify(trajectory),
            transition=_joined(pair, successor) | 1,
            shared=jnp.stack([successor, obs, pair], axis=-1),
        )


class Scaler(struct.PyTreeNode):
    """Centres each entry and divides by its range, so a rare pixel stays as small as any other."""

    mean: Array  # [size]
    low: Array  # [size]
    high: Array  # [size]

    @classmethod
    def of(cls, size: int) -> Self:
        zeros = jnp.zeros(size, jnp.float32)
        return cls(zeros, zeros + jnp.inf, zeros - jnp.inf)

    def __call__(self, x: Array) -> Array:
        # Before its range is known, an entry reads 0.
        factor = jnp.where(self.high > self.low, 2 / (self.high - self.low), 0)
        return jnp.clip((x - self.mean[None, None]) * factor[None, None], -4, 4)

    def updated(self, x: Array, live: Array, share: Array) -> Self:
        """Take in `[T, N, size]`, whose live steps make up `share` of all so far."""
        counts = live[..., None]
        return self.replace(
            mean=self.mean + share * (x.mean(axis=(0, 1), where=counts) - self.mean),
            low=jnp.minimum(self.low, jnp.where(counts, x, jnp.inf).min(axis=(0, 1))),
            high=jnp.maximum(self.high, jnp.where(counts, x, -jnp.inf).max(axis=(0, 1))),
        )


def vector(trajectory: Trajectory) -> Array:
    """`[T, N, size]`: the observation, its change, the action that took effect, and the end."""
    space, actions = trajectory.observation_space, trajectory.action_space
    obs, successor = space.flatten(trajectory.obs), space.flatten(trajectory.next_obs)
    action = actions.flatten(actions.clip(trajectory.action))
    ends = jnp.float32(trajectory.terminated)[..., None]
    return jnp.concatenate([obs, successor - obs, action, ends, *_tallies(trajectory)], axis=-1)


def _tallies(trajectory: Trajectory) -> list[Array]:
    """For each image, the change in each channel's total, because rewards often count things."""
    pairs = zip(*map(jax.tree.leaves, (trajectory.obs, trajectory.next_obs)), strict=True)
    return [
        (jnp.float32(after) - before).sum(axis=(2, 3)).reshape(*before.shape[:2], -1)
        for before, after in pairs
        if before.ndim > 3
    ]


def scramble(x: Array) -> Array:
    """MurmurHash3's finaliser: a bijection in which each bit of `x` moves every other."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * jnp.uint32(factor)
    return x ^ (x >> 16)


def _joined(first: Array, second: Array) -> Array:
    """The hash of two hashes, in which their order matters."""
    return scramble(scramble(first) + second)


def _words(value: Value) -> Array:
    """`[T, N, entries]` uint32, which are equal where the values are."""

    def of_part(x: Array) -> Array:
        if x.dtype.kind == "f":
            x = jax.lax.bitcast_convert_type(jnp.where(x == 0, 0, jnp.float32(x)), jnp.uint32)
        return jnp.asarray(x).astype(jnp.uint32).reshape(*x.shape[:2], -1)

    return jnp.concatenate([of_part(x) for x in jax.tree.leaves(value)], axis=-1)


def _hash(words: Array) -> Array:
    salts = scramble(jnp.arange(1, words.shape[-1] + 1, dtype=jnp.uint32))
    return scramble(words ^ salts[None, None]).sum(axis=-1, dtype=jnp.uint32)
