"""Indexing and reshaping trees of arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Scalar = float | Array  # A setting: a Python number, or a traced one.
Tree = Any  # A pytree of arrays.
Params = Any  # A pytree of a network's parameters.
Memory = Any  # A recurrent network's state, `[N, ...]`. None if it has no memory.


def look_up(tables: Tree, index: Any) -> Tree:
    """Index the leading axes of every array. The index must be in range: nothing checks it."""
    unchecked: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    return jax.tree.map(lambda table: jnp.asarray(table).at[index].get(**unchecked), tables)


def take(tree: Tree, index: Any) -> Tree:
    """`array[index]` for every array."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def flatten_steps(per_step: Tree) -> Tree:
    """`[T, N, ...]` → `[T * N, ...]`."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(jnp.asarray(leaf), 0, 2), per_step)


def over_steps(function: Callable[[Tree], Tree], per_step: Tree) -> Tree:
    """Apply a function of one batch axis to `[T, N, ...]`."""
    steps = jax.tree.leaves(per_step)[0].shape[:2]
    result = function(flatten_steps(per_step))
    return jax.tree.map(lambda leaf: leaf.reshape(*steps, *leaf.shape[1:]), result)


def where(rows: Array, chosen: Tree, others: Tree) -> Tree:
    """Each row from `chosen` where `rows` is true, and otherwise from `others`."""

    def pick(x: Array, y: Array) -> Array:
        return jnp.where(jnp.expand_dims(rows, range(rows.ndim, y.ndim)), x, y)

    return jax.tree.map(pick, chosen, others)
