"""Train on an environment that is written for gymnax: walk right along a corridor."""

import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

import fiac_jax as fj


@struct.dataclass
class State(environment.EnvState):
    cell: int


class Corridor(environment.Environment):
    default_params = environment.EnvParams(max_steps_in_episode=10)

    def reset_env(self, key, params):
        return jnp.int32(0), State(time=0, cell=0)

    def step_env(self, key, state, action, params):
        cell = jnp.maximum(state.cell + 2 * action - 1, 0)
        arrived = cell == 5
        return cell, State(state.time + 1, cell), jnp.float32(arrived), arrived, {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Discrete(6)


run = fj.train(fj.a2c(), fj.make_env(Corridor(), reward_noise=0.1), steps=50_000, seeds=4)
print(fj.iqm(run.final("episode_return")))
