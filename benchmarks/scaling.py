"""Every feature on small and large inputs, to find slow corners. Run nothing else meanwhile."""

import functools
import resource
import subprocess
import sys
import tempfile
import time
from typing import Literal

import jax
import numpy as np
import tyro
import xarray as xr
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

import fiac_jax as fj
from benchmarks.protocol import print_table
from benchmarks.speed import LAKE, POLE, timed
from fiac_jax.core.tracing import in_train
from fiac_jax.training.program import CPU_OPTIONS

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
    steps = int(33 * rate / 32)
    with tempfile.TemporaryDirectory() as folder:
        default = timed(lambda: fj.train(*job, steps, 32, progress=False, checkpoint=folder))[1]
    bare = timed(lambda: fj.train(*job, steps, 32, progress=False, log_points=1))[1]
    print(
        f"Taxi, 32 seeds: {bare:.1f} s bare, {default:.1f} s by default: {default / bare - 1:+.1%}"
    )


def core_seconds(function):
    """Unlike the time on the clock, these hardly depend on what else the machine is doing."""
    started = time.process_time()
    function()
    return time.process_time() - started


def diagnostics():
    """An update that returns its diagnostics, against one from which the compiler drops them."""

    def program(agent, env, states, keeps):
        def step(state, _):
            state, info = jax.vmap(fj.update, (None, None, 0))(agent, env, state)
            return state, info if keeps else info._replace(moments=None, metrics=None)

        with in_train(True):
            run = jax.jit(lambda x: jax.lax.scan(step, x, length=4096 // agent.batch_in(env)))
            run = run.lower(states).compile(CPU_OPTIONS)
        return lambda: jax.block_until_ready(run(states))

    def row(preset, name):
        agent, env, keys = preset(), fj.make_env(name), jax.random.split(jax.random.key(0), 4)
        states = jax.jit(jax.vmap(functools.partial(fj.init, agent, env)))(keys)
        sides = [program(agent, env, states, keeps) for keeps in (True, False)]
        seconds = np.array([[core_seconds(side) for side in sides] for _ in range(100)])
        costs = np.quantile(seconds[:, 0] / seconds[:, 1] - 1, [0.5, 0.25, 0.75])
        return [preset.__name__, name, "{:+.1%} ({:+.1%} to {:+.1%})".format(*costs)]

    rows = [row(fj.ppo, POLE), row(fj.a2c, POLE), row(fj.a2c, LAKE)]
    print_table(["agent", "task", "time added: median of 100 turns (quartiles)"], rows)


def evaluation():
    """The time that `evaluate=16` adds, beside the steps that it plays."""
    rows, steps, seeds = [], 200_000, 8
    for preset, name in ((fj.ppo, POLE), (fj.a2c, LAKE)):
        job = functools.partial(fj.train, preset(), fj.make_env(name), steps, seeds, progress=False)
        played = 16 * float(job(evaluate=16).metrics["eval_length"].sum())  # It compiles too.
        plain, evaluated = (core_seconds(functools.partial(job, evaluate=n)) for n in (None, 16))
        shares = played / (seeds * steps), evaluated / plain - 1
        rows.append([preset.__name__, name, *(f"{share:.0%}" for share in shares)])
    print_table(["agent", "task", "steps added", "time added"], rows)


def memory():
    grid = {"learning_rate": np.geomspace(1e-4, 1e-3, 16), "lam": np.linspace(0, 1, 8)}
    fj.train(fj.fiac(), fj.make_env(LAKE), 1024, 32, grid=grid, progress=False)
    peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"fiac, 4,096 members: {peak_kb / 1e6:.2f} GB at the peak")


def main(part: Literal["training", "tools", "overhead", "diagnostics", "evaluation", "memory"], /):
    """Run one part."""
    parts = (training, tools, overhead, diagnostics, evaluation, memory)
    next(run for run in parts if run.__name__ == part)()


if __name__ == "__main__":
    tyro.cli(main)
