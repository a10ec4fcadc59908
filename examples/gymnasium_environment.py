"""A plain Gymnasium environment, in NumPy. From the command: fiac train --env my_module:Guess."""

import gymnasium
from gymnasium import spaces

import fiac_jax as fj


class Guess(gymnasium.Env):
    """Name the number that is shown."""

    def __init__(self, highest=3):
        self.observation_space = self.action_space = spaces.Discrete(highest, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = self.np_random.integers(1, self.action_space.n + 1)
        return self.number, {}

    def step(self, action):
        return self.number, float(action == self.number), True, False, {}


run = fj.train(fj.ppo(), fj.make_env(Guess, highest=5), steps=20_000, seeds=2)
print(fj.iqm(run.final()), run.policy(seed=0).act(None, 4, greedy=True))
