"""Uniform permutations, without XLA's slow sort on a CPU."""

import jax
import jax.numpy as jnp
from jax import Array


def shuffles(key: Array, count: int, size: int) -> Array:
    """`[count, size]`: independent uniform permutations of `0 .. size - 1`."""

    def by_swaps(key: Array) -> Array:
        choices = jnp.arange(1, size + 1, dtype=jnp.uint32)[None]
        bits = jax.random.bits(key, (count, size), jnp.uint32)
        return jax.vmap(_fisher_yates)(jnp.int32(bits % choices))

    def by_sorting(key: Array) -> Array:
        indices = jnp.tile(jnp.arange(size, dtype=jnp.int32), (count, 1))
        return jax.random.permutation(key, indices, axis=1, independent=True)

    return jax.lax.platform_dependent(key, cpu=by_swaps, default=by_sorting)


@jax.custom_batching.sequential_vmap  # Unbatched, XLA compiles the whole loop to one kernel.
def _fisher_yates(places: Array) -> Array:
    """Put each i at `places[i]`, which is at most i, and move what was there to i."""

    def get(array: Array, i: Array) -> Array:
        return jax.lax.dynamic_index_in_dim(array, i, keepdims=False, allow_negative_indices=False)

    def put(array: Array, i: Array, value: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(array, value, i, 0, allow_negative_indices=False)

    def insert(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        order, displaced = carry
        order = put(put(order, i, displaced), get(places, i), i)
        # Reading a step ahead lets XLA write in place, where it would copy the array each time.
        return order, get(order, get(places, i + 1))

    start = (jnp.zeros_like(places), jnp.int32(0))
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(places)), insert, start)[0]
