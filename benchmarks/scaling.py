"""Every feature on small and large inputs, to find slow corners. Run nothing else meanwhile."""

import resource
import subprocess
import sys
import tempfile
from typing import Literal

import numpy as np
import tyro
import xarray as xr
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

import fiac_jax as fj
from benchmarks.protocol import print_table
from benchmarks.speed import LAKE, POLE, timed

SECONDS = 1.0
LEAST_UPDATES = 40  # With fewer, thousands of seeds would time their initialisation alone.


def big_lake():
    return fj.make_env("FrozenLake-v1", desc=generate_random_map(32, seed=0))


def throughput(agent, env, seeds=8, **options):
    """Steps/s and the seconds to compile, in a run of `SECONDS` or so with 10 log points."""
    env = fj.make_env(env)
    options |= {"progress": False, "log_points": 10}
    run = fj.train(agent, env, LEAST_UPDATES * agent.batch_in(env), seeds, **options)
    compile_s = run.timing.compile_s
    while run.timing.train_s < SECONDS / 2:
        steps = int(run.metrics["step"][-1] * min(SECONDS / run.timing.train_s, 100))
        run = fj.train(agent, env, steps, seeds, **options)
    return f"{run.steps_per_second / 1e3:,.0f}k", f"{compile_s:.1f}"


def training():
    grid = {"learning_rate": [1e-4, 3e-4, 1e-3, 3e-3], "reward_noise": [0, 0.1, 0.5, 1]}
    cases = {
        **{f"a2c, seeds={n}": (fj.a2c(), LAKE, n) for n in (1, 64, 4096)},
        **{f"fiac, window {k}": (fj.fiac(window=k), LAKE) for k in (1, 20, 100)},
        **{f"a2c, CartPole, rollout {n}": (fj.a2c(rollout=n), POLE) for n in (1, 64, 2000)},
        "factored_fiac": (fj.factored_fiac(), LAKE),
        "factored_fiac, CartPole": (fj.factored_fiac(), POLE),
        "a2c, Taxi": (fj.a2c(), "Taxi-v4"),
        "factored_fiac, Taxi": (fj.factored_fiac(), "Taxi-v4"),
        "a2c, 32×32 lake": (fj.a2c(), big_lake()),
        "a2c, Breakout-MinAtar": (fj.a2c(), "Breakout-MinAtar"),
        "ppo, Pendulum": (fj.ppo(), "Pendulum-v1"),
        "ppo with a window critic": (fj.ppo(critic=fj.FutureCritic()), LAKE),
    }
    rows = [[name, *throughput(*case)] for name, case in cases.items()]
    rows.append(["a2c, 16 settings × 4 seeds", *throughput(fj.a2c(), LAKE, 4, grid=grid)])
    print_table(["case (8 seeds on FrozenLake 8×8 unless stated)", "steps/s", "compile (s)"], rows)


def tools():
    def python(*arguments):
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    def command(line):
        return python("-c", "from fiac_jax.cli.main import main; main()", *line.split())

    def scores(seeds):
        return xr.DataArray(
            np.random.default_rng(0).normal(size=(seeds, 100)), dims=("seed", "step")
        )

    lake, few, many = big_lake(), scores(32), scores(4096)
    run = fj.train(fj.fiac(), fj.make_env(LAKE), 25_600, 8, progress=False)
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            "`import fiac_jax`": python("-c", "import fiac_jax"),
            "the same, and building an agent": python("-c", "import fiac_jax; fiac_jax.fiac()"),
            "`fiac --help`": command("--help"),
            "`evaluate_exact`, 1,024 states": lambda: fj.evaluate_exact(
                lake, np.full((1024, 4), 0.25)
            ),
            "`iqm`, 32 seeds × 100 points": lambda: fj.iqm(few),
            "`iqm`, 4,096 seeds × 100 points": lambda: fj.iqm(many),
            "`plot_curves`, saved": lambda: fj.plot_curves(run).savefig(f"{folder}/curves.png"),
            "`audit` of `fiac`, with compilation": lambda: fj.audit(run, 0),
            "`fiac lesson`": command(f"lesson --out {folder}"),
            "`fiac compare`": command(f"compare --out {folder} --overwrite"),
        }
        print_table(
            ["case", "seconds"], [[k, f"{timed(case)[1]:.2g}"] for k, case in cases.items()]
        )


def overhead():
    """Default logging, exact evaluation and checkpoints, against one log point and no saves."""
    job = (fj.a2c(), fj.make_env("Taxi-v4"))
    rate = fj.train(*job, 512_000, 32, log_points=1, progress=False).steps_per_second
    steps = int(33 * rate / 32)  # The aim is stated for runs of 30 s or more.
    with tempfile.TemporaryDirectory() as folder:
        default = timed(lambda: fj.train(*job, steps, 32, progress=False, checkpoint=folder))[1]
    bare = timed(lambda: fj.train(*job, steps, 32, progress=False, log_points=1))[1]
    print(
        f"Taxi, 32 seeds: {bare:.1f} s bare, {default:.1f} s by default: {default / bare - 1:+.1%}"
    )


def memory():
    grid = {"learning_rate": np.geomspace(1e-4, 1e-3, 16), "lam": np.linspace(0, 1, 8)}
    fj.train(fj.fiac(), fj.make_env(LAKE), 1024, 32, grid=grid, progress=False)
    peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"fiac, 4,096 members: {peak_kb / 1e6:.2f} GB at the peak")


def main(part: Literal["training", "tools", "overhead", "memory"], /):
    """Run one part."""
    next(run for run in (training, tools, overhead, memory) if run.__name__ == part)()


if __name__ == "__main__":
    tyro.cli(main)
