"""This checkout's speed against another's, on the workloads of `speed`. Run nothing else meanwhile.

    git worktree add ../released da39d18
    python -m benchmarks.versions ../released

The two take turns, each turn in a new process, so that every compilation starts cold.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import tyro

from benchmarks.protocol import print_table

_PAPER = (
    "network=fj.MLP((256,) * 3, layer_norm=True), num_envs=1, baseline=False, max_grad_norm=None"
)
_LAKE, _POLE = "FrozenLake8x8-v1", "CartPole-v1"
WORKLOADS = {
    "PPO, CartPole": ("ppo(num_envs=4)", _POLE, 51_200, 32),
    "PPO, FrozenLake": ("ppo(num_envs=16)", _LAKE, 102_400, 32),
    "FIAC, FrozenLake": (f"fiac(rollout=200, embed=32, {_PAPER})", _LAKE, 12_000, 10),
    "FIAC, CartPole": (f"fiac(rollout=500, embed=32, {_PAPER})", _POLE, 10_000, 10),
    "factored_fiac, FrozenLake": (f"factored_fiac(rollout=200, {_PAPER})", _LAKE, 30_000, 10),
    "factored_fiac, CartPole": (f"factored_fiac(rollout=500, {_PAPER})", _POLE, 12_000, 10),
    "one_step_ac": ("one_step_ac()", "HazardGrid", 30_000, 1024),
    "PPO with a window critic": (
        "ppo(critic=fj.FutureCritic(embed=8), num_envs=4)",
        _LAKE,
        25_600,
        8,
    ),
}
_TURN = """
import json, time
import fiac_jax as fj
agent, env = fj.{0}, fj.make_env("{1}")
def seconds(steps):
    started = time.perf_counter()
    fj.train(agent, env, steps, {3}, progress=False)
    return time.perf_counter() - started
cold, warm = (seconds(agent.batch_in(env)) for _ in range(2))
print(json.dumps([{2} * {3} / seconds({2}) / 1e3, cold - warm]))
"""


def turn(checkout, work):
    """Thousands of steps a second, and the seconds that the first call spends on top."""
    paths = {"PYTHONPATH": f"{checkout}{os.pathsep}{checkout / 'envs'}"}
    environ = os.environ | paths | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, "-c", _TURN.format(*work)]
    return json.loads(subprocess.check_output(command, cwd=checkout, env=environ))


def main(other: Path, /, only: str = "", repeats: int = 3):
    """Print medians and ranges.

    Args:
        other: the folder of the other checkout.
        only: a regular expression that picks workloads by name.
        repeats: how many turns each side takes.
    """
    sides = (Path(__file__).parent.parent.resolve(), other.resolve())

    def row(name):
        turns = np.array([[turn(side, WORKLOADS[name]) for side in sides] for _ in range(repeats)])
        yield name
        for measured, digits in zip(np.moveaxis(turns, -1, 0), (0, 1), strict=True):
            low, median, high = np.quantile(measured, [0, 0.5, 1], axis=0)
            for i in range(2):
                yield f"{median[i]:,.{digits}f} ({low[i]:,.{digits}f}–{high[i]:,.{digits}f})"
            yield f"{median[0] / median[1]:.2f}×"

    header = [
        "workload",
        "k steps/s: this",
        "other",
        "ratio",
        "compile (s): this",
        "other",
        "ratio",
    ]
    print_table(header, [list(row(name)) for name in WORKLOADS if re.search(only, name)])


if __name__ == "__main__":
    tyro.cli(main)
