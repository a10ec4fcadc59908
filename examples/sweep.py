"""A whole job: four agents, a grid, many seeds, resumable; then the figure and the best policy."""

import fiac_jax as fj

env = fj.make_env("FrozenLake-v1", reward_noise=0.5)
grid = {"learning_rate": [3e-4, 1e-3]}
runs = {
    make.__name__: fj.train(make(), env, 50_000, 8, grid=grid, checkpoint=f"runs/{make.__name__}")
    for make in (fj.factored_fiac, fj.fiac, fj.a2c, fj.ppo)
}
fj.plot_curves(runs).savefig("runs/curves.png")
run = max(runs.values(), key=lambda run: fj.iqm(run.final())["iqm"].max())
seed = int(run.final().sel(run.best()).idxmax("seed"))
run.policy(seed, **run.best()).save("runs/best_policy")
