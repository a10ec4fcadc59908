"""Use your own recurrent cell, on a task that shows a bit once and asks for it six steps later."""

import flax.linen as nn
import jax.numpy as jnp

import fiac_jax as fj


class MinimalGate(nn.RNNCellBase):
    width: int = 32

    @nn.compact
    def __call__(self, carry, x):  # [batch, width] and [batch, ...]
        both = jnp.concatenate([carry, x], axis=-1)
        keep = nn.sigmoid(nn.Dense(self.width)(both))
        carry = keep * carry + (1 - keep) * jnp.tanh(nn.Dense(self.width)(both))
        return carry, carry

    @nn.nowrap
    def initialize_carry(self, rng, input_shape):
        return jnp.zeros((input_shape[0], self.width))


run = fj.train(fj.a2c(network=MinimalGate()), fj.make_env("MemoryChain-bsuite"), 80_000, seeds=4)
print(fj.iqm(run.final("episode_return")))
