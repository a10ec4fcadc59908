"""Train on your own environment: walk right along a corridor, whose left wall is masked."""

import jax.numpy as jnp

import fiac_jax as fj


class Corridor(fj.Env):
    observation_space = fj.Discrete(6)
    action_space = fj.Discrete(2)
    time_limit = 10

    def reset(self, key):
        return jnp.int32(0)

    def observe(self, cell):
        return cell

    def step(self, key, cell, action):
        cell += 2 * action - 1
        arrived = cell == 5
        return cell, jnp.float32(arrived), arrived, {}

    def action_mask(self, cell):
        return jnp.array([cell > 0, True])


run = fj.train(fj.a2c(), fj.make_env(Corridor(), reward_noise=0.1), steps=50_000, seeds=4)
print(fj.iqm(run.final("episode_return")))
