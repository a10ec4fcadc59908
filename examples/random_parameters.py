"""Parameters drawn afresh for each episode: `reset` draws them, and the state carries them."""

import jax
import jax.numpy as jnp

import fiac_jax as fj


class Sled(fj.Env):
    """Push a sled to 0, with a new mass and a new wind in every episode. Only the wind is seen."""

    observation_space = fj.Box(shape=(2,))
    action_space = fj.Box(-1, 1, (1,))
    time_limit = 20

    def reset(self, key):
        position, wind, mass = jax.random.uniform(key, (3,), minval=-1, maxval=1)
        return {"position": position, "wind": wind / 4, "mass": 2 + mass / 2}

    def observe(self, state):
        return jnp.array([state["position"], state["wind"]])

    def step(self, key, state, action):
        position = state["position"] + (action[0] + state["wind"]) / state["mass"]
        reward = jnp.exp(-5 * jnp.abs(position)) / self.time_limit
        return state | {"position": position}, reward, False, {"distance": jnp.abs(position)}


run = fj.train(fj.ppo(), Sled(), steps=100_000, seeds=4)
print(fj.iqm(run.final()), fj.iqm(run.final("info_distance")))
