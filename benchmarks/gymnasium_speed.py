"""PPO on Gymnasium environments against Stable-Baselines3 and SBX. Run nothing else meanwhile.

All sides have the same settings, seeds and cores. A peer trains one seed at a time, so it gets a
process for each core, which is its fastest use of them. Its imports, its set-up and a first update
are not timed. Our side is the whole of a `train` call but for its compilation.
"""

import importlib
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import tyro

from benchmarks.peers import plain_ppo
from benchmarks.protocol import print_table

PEERS = ("stable_baselines3", "sbx")


def ours(agent, task, steps, seeds):
    import fiac_jax as fj

    started = time.perf_counter()
    run = fj.train(agent, fj.make_env(f"gymnasium::{task}"), steps, seeds, progress=False)
    seconds = time.perf_counter() - started - run.timing.compile_s
    return seeds * int(run.metrics["step"][-1]) / seconds


def _pin(cores):
    os.sched_setaffinity(0, [cores.get()])
    importlib.import_module("torch").set_num_threads(1)


def _peer_seeds(package, settings, task, steps, seeds, barrier):
    """The steps taken, and the seconds that they took."""
    import gymnasium
    from stable_baselines3.common.vec_env import DummyVecEnv

    def model(seed):
        envs = DummyVecEnv([lambda: gymnasium.make(task, disable_env_checker=True)] * num_envs)
        return importlib.import_module(package).PPO("MlpPolicy", envs, seed=seed, **settings)

    num_envs = settings.pop("num_envs")
    models = [model(int(seed)).learn(1) for seed in seeds]
    before = sum(x.num_timesteps for x in models)
    barrier.wait()
    started = time.perf_counter()
    for x in models:
        x.learn(steps, reset_num_timesteps=False)
    return sum(x.num_timesteps for x in models) - before, time.perf_counter() - started


def peer(package, agent, task, steps, seeds):
    settings = {
        "num_envs": agent.num_envs,
        "n_steps": agent.rollout,
        "batch_size": agent.num_envs * agent.rollout // agent.minibatches,
        "n_epochs": agent.epochs,
        "learning_rate": agent.learning_rate,
        "gae_lambda": agent.lam,
        "ent_coef": agent.entropy,
        "max_grad_norm": agent.max_grad_norm,
        "policy_kwargs": {"net_arch": list(agent.network.widths)},
        "device": "cpu",
    }
    context, cores = multiprocessing.get_context("spawn"), sorted(os.sched_getaffinity(0))[:seeds]
    with context.Manager() as manager:
        free, barrier = manager.Queue(), manager.Barrier(len(cores))
        for core in cores:
            free.put(core)
        with ProcessPoolExecutor(len(cores), context, _pin, (free,)) as pool:
            work = [
                pool.submit(_peer_seeds, package, settings, task, steps, share, barrier)
                for share in np.array_split(range(seeds), len(cores))
            ]
            taken, seconds = zip(*(x.result() for x in work), strict=True)
    return sum(taken) / max(seconds)


def main(
    tasks: tuple[str, ...] = ("CartPole-v1", "LunarLander-v3"),
    seeds: int = 8,
    steps: int = 51_200,
    turns: int = 3,
):
    """Print the median and the range of steps/s over all seeds."""
    agent, rows = plain_ppo(num_envs=8), []
    for task in tasks:
        work = (agent, task, steps, seeds)
        speeds = np.array([[ours(*work), *(peer(x, *work) for x in PEERS)] for _ in range(turns)]).T
        for side, speed in zip(("fiac_jax", *PEERS), speeds, strict=True):
            spread = f"{np.median(speed):,.0f} ({speed.min():,.0f}–{speed.max():,.0f})"
            rows.append([task, side, spread, f"{np.median(speeds[0]) / np.median(speed):.2f}×"])
    print_table(["task", "side", "steps/s", "ours ÷ theirs"], rows)


if __name__ == "__main__":
    tyro.cli(main)
