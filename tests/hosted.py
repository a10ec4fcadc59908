"""Gymnasium environments for the tests. Workers import this, so it avoids JAX."""

import os
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Paying(gymnasium.Env):
    """Pays `pay` a step, shows whether the step is odd, and terminates after `length`."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def __init__(self, length=None, pay=1.0):
        self.length, self.pay, self.steps, self.is_closed = length, pay, 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time, self.steps = self.time + 1, self.steps + 1
        info = {"paid": self.pay * self.time}
        return self.time % 2, self.pay, self.time == self.length, False, info

    def close(self):
        self.is_closed = True


class OutOfFuelError(Exception):
    pass


class Breaks(Paying):
    """While the file `fuse` exists, it fails in every process but the one named there."""

    def __init__(self, fuse, after, dies=False):
        super().__init__(length=3)
        self.fuse, self.after, self.dies = Path(fuse), after, dies

    def step(self, action):
        is_due = self.steps == self.after and self.fuse.exists()
        if is_due and self.fuse.read_text() != str(os.getpid()):
            if self.dies:
                os._exit(9)
            raise OutOfFuelError(f"at step {self.steps}")
        return super().step(action)

    def close(self):
        if self.steps:
            self.fuse.with_name(f"closed-{os.getpid()}").touch()


class Odd(gymnasium.Env):
    """One step, in which each choice must repeat a cue. It reuses an array, and checks actions."""

    observation_space = spaces.Dict(
        cues=spaces.Tuple(
            [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 2], start=[5, 0])]
        ),
        bits=spaces.MultiBinary(2),
        level=spaces.Box(0, 1, (), np.float64),
    )
    action_space = spaces.MultiDiscrete([3, 2], start=[-1, 5])

    def __init__(self):
        self.pair = np.zeros(2, np.int64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(-1, 2))
        self.pair[:] = self.np_random.integers([5, 0], [7, 2])
        self.mask = (np.int8(np.arange(3) != (self.cue + 2) % 3), np.ones(2, np.int8))
        return self.observe(), {"action_mask": self.mask}

    def observe(self):
        return {"cues": (self.cue, self.pair), "bits": np.int8([0, 1]), "level": np.array(0.5)}

    def step(self, action):
        assert self.action_space.contains(action) and self.mask[0][action[0] + 1]
        is_right = action[0] == self.cue and action[1] == self.pair[0]
        return self.observe(), float(is_right), True, False, {"is_success": is_right}
