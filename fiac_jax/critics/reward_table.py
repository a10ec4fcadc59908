"""Mean rewards on a finite MDP: a running mean for each transition, shrunk until it is clear."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_envs.finite.mdp import FiniteMDP
from fiac_jax.core.arrays import look_up
from fiac_jax.core.trajectory import Trajectory

# An effect counts once its z² passes this, plus 2 log(the number of its rivals).
_EVIDENCE = 11.0
# Many small effects count together once their spread passes the noise by this many deviations.
_SPREAD_EVIDENCE = 4.0
_UNSEEN = -1


class RewardTable(struct.PyTreeNode):
    """Each array is `[states, actions, slots]`. A slot goes to an outcome when it is first seen."""

    outcome: Array  # int32: 2 · successor + terminated
    visits: Array
    mean: Array
    squares: Array  # of the deviations from `mean`, summed

    @classmethod
    def of(cls, mdp: FiniteMDP) -> Self:
        """An empty table. It takes only its size from the MDP."""
        zeros = jnp.zeros(mdp.outcomes.prob.shape, jnp.float32)
        return cls(jnp.full(zeros.shape, _UNSEEN, jnp.int32), zeros, zeros, zeros)

    def predict(self, trajectory: Trajectory) -> Array:
        # Slots go first to this rollout's new outcomes, so that they share in the pooled effects.
        table, slot = self._with_slots(trajectory)
        return look_up(table.fitted().ravel(), slot)

    def updated(self, trajectory: Trajectory) -> Self:
        table, slot = self._with_slots(trajectory)
        live = trajectory.live.astype(jnp.float32)

        def totals(*per_step: Array) -> Array:
            weighted = jnp.stack([live * x for x in per_step], axis=-1)
            summed = jnp.zeros((self.mean.size, len(per_step)), jnp.float32).at[slot].add(weighted)
            return summed.T.reshape(-1, *self.mean.shape)

        deviation = trajectory.reward - look_up(self.mean.ravel(), slot)
        added, shift = totals(live, deviation)
        visits = self.visits + added
        mean = self.mean + shift / jnp.maximum(visits, 1)
        (squares,) = totals(deviation * (trajectory.reward - look_up(mean.ravel(), slot)))
        return table.replace(visits=visits, mean=mean, squares=self.squares + squares)

    def fitted(self) -> Array:
        """r̄ for every slot: a sum of effects, from those that many transitions share to its own.

        Each effect stays at zero until the data are clear. The last one is the transition's own,
        so whatever the others do, r̄ converges to the running mean.
        """
        states, actions, _ = shape = self.mean.shape
        state, action, _ = (index.ravel() for index in jnp.indices(shape, jnp.int32))
        outcome = jnp.maximum(self.outcome.ravel(), 0)
        visits, mean = self.visits.ravel(), self.mean.ravel()
        levels = (
            (None, 1),
            (outcome % 2, 2),
            (action, actions),
            (outcome, 2 * states),
            (state, states),
            (state * actions + action, states * actions),
            (None, mean.size),
        )
        # The floor keeps weights finite where rewards are exact, and is far below float32's error.
        floor = 1e-12 * jnp.max(mean**2) + 1e-24
        repeats = jnp.maximum(visits - 1, 0).sum()
        noise = jnp.maximum(self.squares.sum() / jnp.maximum(repeats, 1), floor)

        def sweep(_: int, earlier: Array) -> Array:
            """Row k of `earlier` and of the result is the sum of the effects up to level k."""
            fits = [jnp.zeros_like(mean)]
            for (group, groups), coarse in zip(levels, earlier, strict=True):
                # A transition that a finer level singled out says little about a coarser one.
                weight = visits / (1 + visits * (earlier[-1] - coarse) ** 2 / noise)
                fits.append(fits[-1] + _effects(mean - fits[-1], weight, noise, group, groups))
            return jnp.stack(fits[1:])

        nothing = jnp.zeros((len(levels), mean.size), jnp.float32)
        return jax.lax.fori_loop(0, 2, sweep, nothing)[-1].reshape(shape)

    def _with_slots(self, trajectory: Trajectory) -> tuple[Self, Array]:
        """Give every outcome in `trajectory` a slot, and return each step's flat slot, `[T, N]`."""
        _, actions, slots = self.outcome.shape
        pair = jnp.asarray(trajectory.state_id) * actions + trajectory.action
        seen = 2 * jnp.asarray(trajectory.next_state_id) + trajectory.terminated

        def matches(table: Array) -> Array:
            return look_up(table, pair) == seen[..., None]

        def fill_one_slot_per_pair(table: Array) -> Array:
            new = jnp.where(matches(table).any(axis=-1), _UNSEEN, seen)
            claim = jnp.full(len(table), _UNSEEN, jnp.int32).at[pair].max(new)
            first_free = (table != _UNSEEN).sum(axis=-1, keepdims=True)
            return jnp.where(jnp.arange(slots)[None] == first_free, claim[:, None], table)

        def has_new_outcomes(table: Array) -> Array:
            has_room = look_up(table[:, -1], pair) == _UNSEEN
            return (has_room & ~matches(table).any(axis=-1)).any()

        table = self.outcome.reshape(-1, slots)
        table = jax.lax.while_loop(has_new_outcomes, fill_one_slot_per_pair, table)
        slot = pair * slots + jnp.argmax(matches(table), axis=-1).astype(jnp.int32)
        return self.replace(outcome=table.reshape(self.outcome.shape)), slot


def _effects(
    residual: Array, weight: Array, noise: Array, group: Array | None, groups: int
) -> Array:
    """Each transition's shrunk group mean. `group=None` means one group for all, or for each."""
    sums = jnp.stack([weight, weight * residual], axis=-1)
    if group is not None:
        sums = jax.ops.segment_sum(sums, group, groups)
    elif groups == 1:
        sums = sums.sum(axis=0, keepdims=True)
    size, total = sums.T
    mean = total / jnp.maximum(size, 1e-30)
    z_squared = mean**2 * size / noise
    rivals = jnp.maximum((size > 0).sum(dtype=jnp.float32), 1)
    is_clear = z_squared > _EVIDENCE + 2 * jnp.log(rivals)

    # The rest get the James–Stein factor, if together they spread further than noise would.
    unclear = ~is_clear & (size > 0)
    excess = jnp.where(unclear, z_squared - 1, 0).sum()
    margin = _SPREAD_EVIDENCE * jnp.sqrt(2 * unclear.sum(dtype=jnp.float32)) + _EVIDENCE
    ratio = jnp.maximum(excess - margin, 0) / jnp.maximum(jnp.where(unclear, size, 0).sum(), 1e-30)
    effect = mean * jnp.where(is_clear, 1, ratio * size / (1 + ratio * size))
    return effect if group is None else look_up(effect, group)
