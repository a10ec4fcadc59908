"""What one rollout records."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_envs.spaces import Space


class Trajectory(struct.PyTreeNode):
    """`T` steps in each of `N` environments. Step t goes from `obs` to `next_obs` by `action`."""

    obs: Array  # [T, N, ...]
    action: Array  # [T, N, ...]
    log_prob: Array  # [T, N]: of the action, under the policy that chose it
    reward: Array  # [T, N]: with the environment's reward noise
    next_obs: Array  # [T, N, ...]: the true successor, never the observation after a reset
    terminated: Array  # [T, N] bool: the task ended
    truncated: Array  # [T, N] bool: time ran out
    final: Array  # [T, N] bool: no later reward counts (a termination, or an episodic horizon)
    live: Array  # [T, N] bool: False for the masked steps after an episodic rollout's episode
    time: Array  # [T, N] int32: steps since the episode began
    state_id: Array | None  # [T, N] int32, on a finite MDP
    next_state_id: Array | None  # [T, N] int32, on a finite MDP
    all_obs: Array | None  # [states, ...]: every state's observation, on a finite MDP
    observation_space: Space = struct.field(pytree_node=False)
    action_space: Space = struct.field(pytree_node=False)

    @property
    def stops(self) -> Array:
        """`[T, N]`: whether the episode or the rollout stops at t, so no step t + 1 follows."""
        return (self.terminated | self.truncated).at[-1].set(True)

    def evaluate(
        self, network: Callable[[Array], Any], rows: Array | None = None
    ) -> tuple[Any, Any]:
        """Apply a function of a batch of observations to `obs` and to `next_obs`.

        Both results lead with `[T, N]`, or with `[B]` if `rows` picks `B` steps. Where a finite
        MDP has fewer states than there are steps, the function sees each state once.
        """
        steps = self.reward.size if rows is None else rows.size
        if self.has_few_states(steps):
            by_state = network(jnp.asarray(self.all_obs))
            now, after = (select(ids, rows) for ids in (self.state_id, self.next_state_id))
            return look_up(by_state, now), look_up(by_state, after)
        now, after = (select(obs, rows) for obs in (self.obs, self.next_obs))
        if rows is None:
            return over_steps(network, now), over_steps(network, after)
        return network(now), network(after)

    def has_few_states(self, steps: int) -> bool:
        """Whether this is a finite MDP with fewer than `steps` states."""
        return self.all_obs is not None and len(self.all_obs) < steps

    def shifted(self, at_obs: Array, network: Callable[[Array], Array]) -> Array:
        """`network` at `next_obs`, given its values `at_obs`, `[T, N]`, except after a termination.

        A successor is usually the next step's observation, so only a few need evaluating.
        """
        time, env = jnp.arange(len(at_obs))[:, None], jnp.arange(at_obs.shape[1])

        def fill_first_gap(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            values, gaps = carry
            first = jnp.argmax(gaps, axis=0)
            filled = gaps & (time == first[None])
            return jnp.where(
                filled, network(self.next_obs[first, env])[None], values
            ), gaps ^ filled

        start = (jnp.roll(at_obs, -1, axis=0), self.stops & ~self.terminated)
        return jax.lax.while_loop(lambda carry: carry[1].any(), fill_first_gap, start)[0]


def select(per_step: Any, rows: Array | None) -> Any:
    """Pick the steps `rows`, numbered `t * N + n`, from `[T, N, ...]` arrays. None picks all."""
    return per_step if rows is None else look_up(jax.tree.map(flatten_steps, per_step), rows)


def look_up(tables: Any, index: Array) -> Any:
    """Index the leading axis of every array. The index must be in range: nothing checks it."""
    return jax.tree.map(
        lambda table: table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False),
        tables,
    )


def flatten_steps(per_step: Array) -> Array:
    """`[T, N, ...]` → `[T * N, ...]`."""
    return jax.lax.collapse(jnp.asarray(per_step), 0, 2)


def over_steps(network: Callable[[Array], Any], per_step: Array) -> Any:
    """Apply a function of one batch axis to `[T, N, ...]`."""
    result = network(flatten_steps(per_step))
    return jax.tree.map(lambda leaf: leaf.reshape(*per_step.shape[:2], *leaf.shape[1:]), result)
