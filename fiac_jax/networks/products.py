"""The matrix product of a dense layer, in the form that XLA runs fastest on a CPU for its shape.

The library kernels are slow when one side is only a few wide, as observations, heads and a
rollout's batch often are, and for the gradient of large weights.
Every form computes the same float32 sums.
"""

import math
from typing import Any

import flax.linen as nn
import jax
from jax import Array

from fiac_jax.core.tracing import in_train

_THIN = 4
_SMALL_MATRIX = 64 * 64
_LARGE_MATRIX = 256 * 256


def dense(width: int, scale: float = 1.0, name: str | None = None) -> nn.Dense:
    """A layer with orthogonal weights of gain `scale`, for `[batch, inputs]`."""
    init = nn.initializers.orthogonal(scale)
    return nn.Dense(width, kernel_init=init, dot_general=product, name=name)


def hidden_layer(width: int) -> nn.Dense:
    return dense(width, math.sqrt(2))


def product(x: Array, weights: Array, *_: Any, **__: Any) -> Array:
    """`[batch, inputs] @ [inputs, outputs]`, with the signature of Flax's `dot_general`."""
    if jax.default_backend() != "cpu" or jax.export.is_symbolic_dim(x.shape[0]):
        return x @ weights
    if len(x) <= _THIN < len(weights) and weights.size <= _SMALL_MATRIX:
        return (x[:, :, None] * weights[None]).sum(axis=1)
    # A custom gradient rules out `jax.jvp`.
    if in_train.value and (min(weights.shape) <= _THIN or weights.size >= _LARGE_MATRIX):
        return _product(x, weights)
    return x @ weights


@jax.custom_vjp
def _product(x: Array, weights: Array) -> Array:
    return _multiply(x, weights)


def _multiply(left: Array, right: Array) -> Array:
    if len(right) > _THIN:
        return left @ right
    # A sum of outer products fuses with the elementwise work around it.
    first, *others = (left[:, k : k + 1] * right[k : k + 1] for k in range(len(right)))
    return sum(others, first)


def _backward(inputs: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, weights = inputs
    # The fast kernel needs its left side transposed beforehand. The barriers keep it so.
    barrier = jax.lax.optimization_barrier
    if weights.shape[1] > _THIN:
        return _multiply(cotangent, weights.T), barrier(x.T) @ cotangent
    return _multiply(cotangent, weights.T), barrier(barrier(cotangent.T) @ x).T


_product.defvjp(lambda x, weights: (_multiply(x, weights), (x, weights)), _backward)
