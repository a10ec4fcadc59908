"""Show the critic your own feature of the future: whether the next move ends the episode."""

import jax.numpy as jnp

import fiac_jax as fj


def ends_next(trajectory: fj.Trajectory):
    """`[T, N, 2]`: whether step t + 1 terminates, and whether there is such a step."""
    has_next = ~trajectory.stops
    return jnp.stack([has_next & jnp.roll(trajectory.terminated, -1, axis=0), has_next], axis=-1)


# With lam=1, which is the default for your own feature, and whole episodes, any feature is sound.
agent = fj.fiac(feature=ends_next, episodic=True, critic_learning_rate=1e-2, gamma=0.9)
run = fj.train(agent, fj.make_env("HazardGrid"), steps=100_000, seeds=4)
print(fj.iqm(run.final("exact_return")))
