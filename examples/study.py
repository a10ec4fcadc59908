"""A whole study: search, confirm on fresh seeds, aggregate and watch. Run it again to resume."""

from pathlib import Path

from scipy.stats import qmc

import fiac_jax as fj

ranges = {"HazardGrid": (-16.8, 6.7), "FrozenLake-v1": (0, 0.542), "Catch-bsuite": (-0.6, 1)}
envs = {name: fj.make_env(name, reward_noise=0.5) for name in ranges}
sample = qmc.scale(qmc.LatinHypercube(2, rng=0).random(4), [-3.5, 0.5], [-2.5, 1])
points = [{"learning_rate": 10**exponent, "lam": lam} for exponent, lam in sample]

runs = {}
for make in (fj.factored_fiac, fj.a2c, fj.ppo):
    for name, env in envs.items():
        folder = Path("runs", make.__name__, name)
        search = fj.train(make(), env, 50_000, 2, grid=points, checkpoint=folder / "search")
        agent, fresh = make(**search.best()), range(100, 108)
        run = fj.train(
            agent, env, 50_000, fresh, evaluate=8, log_points=10, checkpoint=folder / "fresh"
        )
        runs.setdefault(make.__name__, {})[name] = run

found = fj.aggregate(runs, ranges)
print(found[["iqm", "low", "high"]].to_dataframe())
fj.plot_profiles(runs, ranges).savefig("runs/profiles.pdf")
runs["factored_fiac"]["FrozenLake-v1"].policy(100, at="best").record("runs/lake.gif", greedy=True)
