"""What each preset's one set of defaults learns.

Results are kept in `benchmarks/results/`, so a second call resumes or only prints.
"""

from typing import Literal

import tyro

import fiac_jax as fj
from benchmarks.protocol import POINTS, of_run, print_table, summary, worst
from benchmarks.records import Results

SEEDS = 16
LAKE = "FrozenLake8x8-v1"
NEURAL = (fj.ppo, fj.a2c, fj.factored_fiac, fj.fiac, fj.q_td_ac, fj.v_td_ac)
# The budgets of gymnax's PPO baselines, and the scores in its README.
GYMNAX = {
    "CartPole-v1": (150_000, 500),
    "Acrobot-v1": (500_000, -80),
    "Pendulum-v1": (1_000_000, -130),
    "MountainCar-v0": (250_000, -118),
    "MountainCarContinuous-v0": (1_000_000, 92),
    "Catch-bsuite": (100_000, 1),
    "UmbrellaChain-bsuite": (150_000, 1),
    "FourRooms-misc": (200_000, 1),
    "Breakout-MinAtar": (10_000_000, 28),
}
# No default was chosen on these.
HELD_OUT = {
    "UmbrellaChain-bsuite": 150_000,
    "FourRooms-misc": 200_000,
    "CliffWalking-v1": 200_000,
    "DiscountingChain-bsuite": 200_000,
    "Reacher-misc": 300_000,
    "PointRobot-misc": 200_000,
}


def recorded(results, preset, name, steps, seeds=SEEDS):
    def measure():
        env = fj.make_env(name)
        return of_run(fj.train(preset(), env, steps, seeds, log_points=POINTS, progress=False))

    key = f"{preset.__name__} on {name}, {steps} steps"
    return results.get(key, measure, agent=preset(), steps=steps, seeds=seeds)


def gymnax(results):
    """`ppo` against agents that were tuned task by task. Breakout has 4 seeds."""
    rows = []
    for name, (steps, published) in GYMNAX.items():
        record = recorded(results, fj.ppo, name, steps, seeds=4 if "MinAtar" in name else SEEDS)
        rows.append([name, f"{steps:,}", published, summary(record), worst(record)])
    print_table(["task", "steps", "published", "ppo", "worst seed"], rows)


def presets(results):
    """Every neural preset on four tasks."""
    tasks = {"CartPole-v1": 400_000, "Pendulum-v1": 1_000_000, LAKE: 1_500_000}
    tasks |= {"Acrobot-v1": 300_000}
    _by_preset(results, tasks)


def held_out(results):
    """Every neural preset on tasks that no default was chosen on."""
    _by_preset(results, HELD_OUT)


def _by_preset(results, tasks):
    columns = [
        [summary(recorded(results, preset, *task)) for preset in NEURAL] for task in tasks.items()
    ]
    header = ["", *(f"{name}, {steps:,}" for name, steps in tasks.items())]
    print_table(header, zip((preset.__name__ for preset in NEURAL), *columns, strict=True))


def main(part: Literal["gymnax", "presets", "held_out"], /):
    """Run one part."""
    parts = (gymnax, presets, held_out)
    next(run for run in parts if run.__name__ == part)(Results("defaults"))


if __name__ == "__main__":
    tyro.cli(main)
