"""Computing a costly reset only for the episodes that have ended.

Under `vmap`, `lax.cond` runs both branches for every row. So this has a batching rule of its own,
which gathers the rows that need the work from all of the batch axes: environments and seeds alike.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import jaxprs_in_params

# A reset that computes fewer numbers is quicker to do for every step of a rollout at once.
_COSTLY = 4096
_TURNS_OF_A_WHILE_LOOP = 32
_MOST_TURNS = 64  # to get through all the rows, so that a wide batch is still vectorised


def is_costly(reset: Callable[[], Any]) -> bool:
    return _work(jax.make_jaxpr(reset)().jaxpr) > _COSTLY


def only_if(is_needed: Array, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)` if `is_needed`, and otherwise zeros, at no cost even under `vmap`."""
    leaves, structure = jax.tree.flatten(arguments)
    of_leaves = jax.jit(lambda *leaves: function(*jax.tree.unflatten(structure, leaves)))
    shapes = jax.eval_shape(of_leaves, *leaves)
    return _over_rows(of_leaves, shapes, [(False,)] * len(leaves))(is_needed[None], *leaves)


def _over_rows(function: Callable[..., Any], shapes: Any, axes: Sequence[tuple[bool, ...]]) -> Any:
    """`function` at the needed rows of a batch. `axes` tells which batch axes each input has."""

    @jax.custom_batching.custom_vmap
    def call(is_needed: Array, *inputs: Array) -> Any:
        batch, rows = is_needed.shape, is_needed.size

        def one(row: Array) -> Any:
            index = jnp.unravel_index(row, batch)
            places = (tuple(i for i, has in zip(index, own, strict=True) if has) for own in axes)
            return function(*(x[at] if at else x for x, at in zip(inputs, places, strict=True)))

        def turn(carry: tuple[Array, Any]) -> tuple[Array, Any]:
            waiting, results = carry
            (chosen,) = jnp.nonzero(waiting, size=math.ceil(rows / _MOST_TURNS), fill_value=rows)
            return jax.tree.map(
                lambda whole, part: whole.at[chosen].set(part, mode="drop"),
                (waiting, results),
                (False, jax.vmap(one)(chosen)),
            )

        zeros = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape), x.dtype), shapes)
        _, results = jax.lax.while_loop(lambda x: x[0].any(), turn, (is_needed.ravel(), zeros))
        return jax.tree.map(lambda x: x.reshape((*batch[:-1], *x.shape[1:])), results)

    @call.def_vmap
    def with_another_axis(size: int, is_batched: Any, is_needed: Array, *inputs: Array) -> Any:
        if not is_batched[0]:
            is_needed = jnp.broadcast_to(is_needed, (size, *is_needed.shape))
        wider = [(has, *own) for has, own in zip(is_batched[1:], axes, strict=True)]
        results = _over_rows(function, shapes, wider)(is_needed, *inputs)
        return results, jax.tree.map(lambda _: True, results)

    return call


def _work(jaxpr: Any) -> float:
    """Roughly how many numbers a program computes. What a callback does cannot be known."""
    total = 0.0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        turns = _TURNS_OF_A_WHILE_LOOP if name == "while" else params.get("length", 1)
        inner = [turns * _work(x) for x in jaxprs_in_params(params)]
        sizes = (getattr(out.aval, "size", 0) for out in equation.outvars)
        total += math.inf if "callback" in name else sum(inner or sizes)
    return total
