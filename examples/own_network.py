"""Use your own torso: a small convolution on MinAtar. The library adds the heads."""

import flax.linen as nn

import fiac_jax as fj


class SmallConvolution(nn.Module):
    channels: int = 8

    @nn.compact
    def __call__(self, frames):  # [batch, 10, 10, channels]
        x = nn.relu(nn.Conv(self.channels, (3, 3), padding="VALID")(frames))
        return nn.relu(nn.Dense(64)(x.reshape(len(x), -1)))


agent = fj.ppo(network=SmallConvolution())
run = fj.train(agent, fj.make_env("Breakout-MinAtar"), steps=40_000, seeds=2, log_points=5)
print(fj.iqm(run.final("episode_return")))
