"""The migration from saves of format 3, whose reward model was a table by state or a regression."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fiac_envs.task import Task
from fiac_jax.algorithms.agent import Agent
from fiac_jax.algorithms.own_parts import made_up_trajectory
from fiac_jax.algorithms.state import init_model
from fiac_jax.critics.rewards.model import RewardStats
from fiac_jax.critics.rewards.table import Table
from fiac_jax.results import storage
from fiac_jax.results.format_1 import Arrays


def with_reward_model(agent: Agent, env: Task, group: str, arrays: Arrays) -> Arrays:
    """`arrays`, with the old model's statistics in the new one. Its hashes need the task."""
    prefix = f"{group}.model.reward_stats"
    old = {k[len(prefix) + 1 :]: x for k, x in arrays.items() if k.startswith(f"{prefix}.")}
    if old.keys() == {"outcome", "visits", "mean", "squares"}:
        convert: Any = functools.partial(_from_table, env)
    elif old.keys() >= {"projection", "moments", "residuals"}:
        convert = _from_regression
    else:
        return arrays
    empty = jax.jit(init_model)(agent, env, jax.random.key(0)).reward_stats
    new = storage.flatten(prefix, jax.jit(jax.vmap(convert, (None, 0)))(empty, old))
    return {k: x for k, x in arrays.items() if not k.startswith(f"{prefix}.")} | new


def _from_table(mdp: Any, empty: RewardStats, old: dict[str, Array]) -> RewardStats:
    """Each transition keeps its visits, its mean and its spread."""
    state, action, _ = jnp.indices(old["mean"].shape, jnp.int32).reshape(3, 1, -1)
    outcome, visits, mean, squares = (
        old[name].reshape(1, -1) for name in ("outcome", "visits", "mean", "squares")
    )
    successor, terminated = jnp.divmod(jnp.maximum(outcome, 0), 2)
    observe = jax.vmap(jax.vmap(mdp.observe))
    spaces = (mdp.observation_space, mdp.action_space)
    steps = made_up_trajectory(mdp, spaces, (1, 1), lambda *shape: jnp.zeros(shape, "f4")).replace(
        obs=observe(state), action=action, next_obs=observe(successor), terminated=terminated == 1
    )
    cells, is_seen = empty.hasher.cells(steps), visits > 0
    # Transitions that want the same row take turns.
    table = jax.lax.fori_loop(0, 16, lambda _, x: x.with_rows(cells, is_seen)[0], empty.table)
    table, rows = table.with_rows(cells, is_seen)
    return empty._replace(table=_filled(table, rows, visits, mean, squares))


def _from_regression(empty: RewardStats, old: dict[str, Array]) -> RewardStats:
    """The mean rewards of last steps and of others carry over. The network learns the rest anew."""
    sums = old["steps"] * old["moments"]  # Their first features were 1 and `terminated`.
    visits, totals = (jnp.stack([sums[0, k] - sums[1, k], sums[1, k]]) for k in (0, -1))
    mean = totals / jnp.maximum(visits, 1)
    squares = jnp.maximum(sums[-1, -1] - (totals * mean).sum(), 0) * visits / visits.sum()
    pools = jnp.arange(empty.table.kinds.size)
    ends, count = pools % 2, len(pools) // 2
    shares = (visits[ends] / count, mean[ends], squares[ends] / count)
    return empty._replace(table=_filled(empty.table, pools, *shares))


def _filled(table: Table, rows: Array, visits: Array, mean: Array, squares: Array) -> Table:
    # Look-alike states share a row. Sums about the row's own mean keep a small spread exact.
    def total(x: Array) -> Array:
        return jnp.zeros_like(table.visits).at[rows].add(x)

    pooled = total(visits * mean) / jnp.maximum(total(visits), 1e-30)
    spread = total(squares + visits * (mean - pooled[rows]) ** 2)
    return table.replace(visits=total(visits), mean=pooled, squares=spread).refitted()
