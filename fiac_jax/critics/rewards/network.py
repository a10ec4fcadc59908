"""Mean rewards of transitions that do not repeat: a small network, averaged over its updates."""

from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from fiac_jax.core.arrays import Params, flatten_steps, over_steps
from fiac_jax.networks.products import product

_WIDTH = 64
_MINIBATCH = 128
_RATE = 3e-3
_STEADY_STEPS = 500  # After about this many, the rate falls as one over their root.
_AVERAGED = 0.1  # The average spans about this share of the steps so far.


class _Layers(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(2):
            x = nn.relu(nn.Dense(_WIDTH, dot_general=product)(x))
        return nn.Dense(1, kernel_init=nn.initializers.zeros, dot_general=product)(x)[:, 0]


class Network(struct.PyTreeNode):
    """A regression that sees each step once."""

    params: Params
    average: Params
    adam: Any

    @classmethod
    def of(cls, key: Array, size: int) -> Self:
        params = _Layers().init(key, jnp.zeros((1, size), jnp.float32))
        return cls(params, params, optax.scale_by_adam().init(params))

    def predict(self, x: Array) -> Array:
        return over_steps(lambda rows: _Layers().apply(self.average, rows), x)

    def updated(self, x: Array, target: Array, live: Array) -> Self:
        count = max(live.size // _MINIBATCH, 1)
        minibatches = jax.tree.map(
            lambda rows: rows[: len(rows) // count * count].reshape(count, -1, *rows.shape[1:]),
            flatten_steps((x, target, live)),
        )
        return jax.lax.scan(lambda net, data: (net._stepped(*data), None), self, minibatches)[0]

    def _stepped(self, x: Array, target: Array, live: Array) -> Self:
        def loss(params: Params) -> Array:
            output: Any = _Layers().apply(params, x)
            return jnp.mean(jnp.where(live, output - target, 0) ** 2)

        direction, adam = optax.scale_by_adam().update(jax.grad(loss)(self.params), self.adam)
        steps = jnp.float32(self.adam.count)
        rate = _RATE * jax.lax.rsqrt(1 + steps / _STEADY_STEPS)
        params = optax.tree.add_scale(self.params, -rate, direction)
        average = optax.incremental_update(params, self.average, 1 / (1 + _AVERAGED * steps))
        return self.replace(params=params, average=average, adam=adam)
