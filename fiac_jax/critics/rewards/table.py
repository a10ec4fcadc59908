"""Mean rewards of transitions that repeat: a running mean for each, in a hash table."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_jax.core.arrays import look_up
from fiac_jax.critics.rewards.effects import fitted_means
from fiac_jax.critics.rewards.inputs import Cells, Kinds, scramble

_PROBES = 8


class Table(struct.PyTreeNode):
    """A transition takes a row when it is first seen, if one of its few places is free.

    Otherwise it is pooled with others of its kind, in one of the first `kinds.size` rows.
    """

    keys: Array  # [rows] uint32: `Cells.transition`, or 0 if the row is free
    shared: Array  # [rows, 3] uint32: `Cells.shared`
    kind: Array  # [rows] int32: `Cells.kind`
    visits: Array  # [rows]: up to the last fit, as are the next three
    mean: Array  # [rows]
    squares: Array  # [rows]: of the deviations from `mean`, summed
    fit: Array  # [rows]: r̄, for the rows that had been visited and for the pools
    pending: Array  # [rows, 3]: since the last fit, sums of 1, r − mean and its square
    waiting: Array  # [] int32: steps since the last fit
    patience: Array  # [] int32: how many of them the next fit waits for
    kinds: Kinds = struct.field(pytree_node=False)

    @classmethod
    def of(cls, size: int, kinds: Kinds) -> Self:
        rows, zero = kinds.size + size, jnp.int32(0)
        words, zeros = jnp.zeros((rows, 3), jnp.uint32), jnp.zeros((rows, 3), jnp.float32)
        kind = jnp.arange(rows, dtype=jnp.int32) % kinds.size
        each = zeros[:, 0]
        return cls(words[:, 0], words, kind, each, each, each, each, zeros, zero, zero, kinds)

    def predict(self, cells: Cells) -> tuple[Array, Array, Array]:
        """For each step: r̄, the part of it that its kind explains, and the visits behind it."""
        row = self._row(cells)
        visits = jnp.where(row < self.kinds.size, 0, look_up(self.visits, row))
        pooled = look_up(self.fit, cells.kind)
        return jnp.where(visits > 0, look_up(self.fit, row), pooled), pooled, visits

    def updated(self, cells: Cells, reward: Array, live: Array) -> Self:
        table, row = self.with_rows(cells, live)
        deviation = reward - look_up(self.mean, row)
        terms = jnp.stack([jnp.ones_like(reward), deviation, deviation**2], axis=-1)
        pending = self.pending.at[row].add(jnp.where(live[..., None], terms, 0))
        table = table.replace(pending=pending, waiting=self.waiting + reward.size)
        # Under `vmap`, a `cond` would fit every time. This loop runs only when a fit is due.
        return jax.lax.while_loop(lambda x: x.waiting > x.patience, Table.refitted, table)

    def with_rows(self, cells: Cells, wanted: Array) -> tuple[Self, Array]:
        """Give new transitions a row, and return each step's. Of two that want one, one waits."""
        places, nowhere = self._places(cells.transition), len(self.keys)
        held = look_up(self.keys, places)
        is_new = wanted & (held != cells.transition[..., None]).all(axis=-1)
        free = jnp.where(is_new[..., None] & (held == 0), places, nowhere).min(axis=-1)
        table = self.replace(keys=self.keys.at[free].max(cells.transition, mode="drop"))
        row = table._row(cells)
        won = jnp.where(row == free, row, nowhere)
        shared = self.shared.at[won].set(cells.shared, mode="drop")
        return table.replace(
            shared=shared, kind=self.kind.at[won].set(cells.kind, mode="drop")
        ), row

    def refitted(self) -> Self:
        """Take in the pending steps. A fit reads every row, so they come ever further apart."""
        added, deviations, squares = self.pending.T
        visits = self.visits + added
        shift = deviations / jnp.maximum(visits, 1)
        mean, squares = self.mean + shift, self.squares + squares - shift * deviations
        return self.replace(
            visits=visits,
            mean=mean,
            squares=jnp.maximum(squares, 0),
            fit=fitted_means(visits, mean, squares, self._levels(), self.kind % 2 == 1),
            pending=jnp.zeros_like(self.pending),
            waiting=jnp.int32(0),
            patience=jnp.minimum(self.patience + self.waiting // 8 + 1, len(self.keys) // 2),
        )

    def _levels(self) -> Array:
        """`[levels, rows]`: each row's group, from the coarsest grouping to the rows themselves."""
        own = jnp.arange(len(self.keys), dtype=jnp.int32)
        # The salt changes with each fit, or XLA would hoist this work and do it at every update.
        by_hash = jax.vmap(_groups, (1, None))(
            self.shared + jnp.uint32(self.waiting), self.keys != 0
        )
        successor, obs, pair = by_hash
        context, action = jnp.divmod(self.kind // 2, self.kinds.actions)
        if self.kinds.is_indexed:  # The pools, which have no hashes, share in these two.
            finer = [successor, context, self.kind // 2]
        else:
            finer = [*[context] * (self.kinds.contexts > 1), successor, obs, pair]
        return jnp.stack([0 * own, self.kind % 2, action, *finer, own])

    def _places(self, key: Array) -> Array:
        salts = jax.lax.broadcasted_iota(jnp.uint32, (*key.shape, _PROBES), key.ndim) << 28
        size = jnp.uint32(len(self.keys) - self.kinds.size)
        return self.kinds.size + jnp.int32(scramble(key[..., None] + salts) % size)

    def _row(self, cells: Cells) -> Array:
        places = self._places(cells.transition)
        is_here = look_up(self.keys, places) == cells.transition[..., None]
        return jnp.where(is_here, places, cells.kind[..., None]).max(axis=-1)


def _groups(hashes: Array, is_used: Array) -> Array:
    """For each row, one of the rows with its hash, the same for them all. Sorting is slower."""
    own = jnp.arange(len(hashes), dtype=jnp.int32)

    def settle(turn: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        group, is_open = carry
        bucket = jnp.int32(scramble(hashes + jnp.uint32(turn)) % jnp.uint32(len(own)))
        leader = look_up(jnp.zeros_like(own).at[bucket].max(jnp.where(is_open, own, 0)), bucket)
        settles = is_open & (look_up(hashes, leader) == hashes)
        return jnp.where(settles, leader, group), is_open & ~settles

    return jax.lax.fori_loop(0, 3, settle, (own, is_used))[0]
