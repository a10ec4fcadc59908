"""Random keys. On a CPU, Philox compiles several times faster than JAX's default generator.

XLA cannot shard the one instruction with which JAX's Philox multiplies. So where a user could shard
the update, the same bits come from a Philox (Salmon et al., 2011) that multiplies in halves.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import define_prng_impl

from fiac_jax.core.tracing import in_train

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = np.array([0x9E3779B9, 0xBB67AE85], np.uint32)


def independent_keys(key_data: Array, count: int) -> list[Array]:
    can_be_sharded = jax.device_count() > 1 and not in_train.value
    key = jax.random.wrap_key_data(key_data, impl=SHARDABLE if can_be_sharded else "philox4x32")
    return [jax.random.fold_in(key, stream) for stream in range(count)]


def _philox(key: Array, words: list[Array | int]) -> Array:
    """Ten rounds on four words of one shape, as `[4, ...]`."""

    def one_round(i: Array, x: Array) -> Array:
        k = key + jnp.uint32(i) * _KEY_STEPS
        (high_0, low_0), (high_2, low_2) = map(_multiply, _MULTIPLIERS, x[::2])
        return jnp.stack([high_2 ^ x[1] ^ k[0], low_2, high_0 ^ x[3] ^ k[1], low_0])

    start = jnp.stack(jnp.broadcast_arrays(*map(jnp.uint32, words)))
    return jax.lax.fori_loop(0, 10, one_round, start)


def _multiply(constant: int, x: Array) -> tuple[Array, Array]:
    """The high and the low word of the product."""
    (a, b), c, d = np.array(divmod(constant, 2**16), np.uint32), x >> 16, x & 0xFFFF
    middle = a * d + (b * d >> 16)
    high = a * c + (middle >> 16) + (b * c + (middle & 0xFFFF) >> 16)
    return high, np.uint32(constant) * x


def _counters(shape: tuple[int, ...]) -> Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _bits(key: Array, width: int, shape: tuple[int, ...]) -> Array:
    x = _philox(key, [0, _counters(shape), 0, 0])
    if width == 64:
        return jnp.uint64(x[0]) << 32 | jnp.uint64(x[1])
    return (x[0] ^ x[1] ^ x[2] ^ x[3]).astype(f"uint{width}")


SHARDABLE = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _philox(jnp.zeros(2, jnp.uint32), [0, seed, 0, 0])[:2],
    split=lambda key, shape: jnp.stack(_philox(key, [0, 0, 0, _counters(shape)])[:2], axis=-1),
    random_bits=_bits,
    fold_in=lambda key, data: _philox(key, [0, 0, 0, data])[:2],
    name="shardable_philox",
)
