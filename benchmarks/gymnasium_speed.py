"""PPO on Gymnasium environments against Stable-Baselines3 and SBX. Run nothing else meanwhile.

All sides have the same settings and cores. A peer trains one seed at a time, so it gets a process
for each core, which is its fastest use of them, and is timed on the first seed of each. Its
imports, set-up and first updates are not timed. Our side is the whole of a `train` call but for
its compilation. "Environments alone" takes random actions in one environment on each core.
"""

import functools
import importlib
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import gymnasium
import numpy as np
import tyro

import fiac_jax as fj
from benchmarks.peers import plain_ppo
from benchmarks.protocol import print_table

PEERS = ("stable_baselines3", "sbx")


def ours(agent, task, steps, seeds):
    started = time.perf_counter()
    run = fj.train(agent, fj.make_env(f"gymnasium::{task}"), steps, seeds, progress=False)
    seconds = time.perf_counter() - started - run.timing.compile_s
    return seeds * int(run.metrics["step"][-1]) / seconds


def _pin(cores):
    os.sched_setaffinity(0, [cores.get()])
    importlib.import_module("torch").set_num_threads(1)


def _timed(barrier, work):
    barrier.wait()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _alone(task, steps, barrier, seed):
    env = gymnasium.make(task, disable_env_checker=True)
    env.reset(seed=seed)
    actions = np.random.default_rng(seed).integers(env.action_space.n, size=steps)
    return _timed(barrier, lambda: [any(env.step(x)[2:4]) and env.reset() for x in actions])


def _peer(package, agent, task, steps, barrier, seed):
    from stable_baselines3.common.vec_env import DummyVecEnv

    model = importlib.import_module(package).PPO(
        "MlpPolicy",
        DummyVecEnv([lambda: gymnasium.make(task, disable_env_checker=True)] * agent.num_envs),
        n_steps=agent.rollout,
        batch_size=agent.num_envs * agent.rollout // agent.minibatches,
        n_epochs=agent.epochs,
        learning_rate=agent.learning_rate,
        gae_lambda=agent.lam,
        ent_coef=agent.entropy,
        max_grad_norm=agent.max_grad_norm,
        policy_kwargs={"net_arch": list(agent.network.widths)},
        device="cpu",
        seed=seed,
    )
    before = model.learn(2 * agent.num_envs * agent.rollout).num_timesteps
    seconds = _timed(barrier, lambda: model.learn(steps, reset_num_timesteps=False))
    assert model.num_timesteps - before == steps, "steps must be a whole number of updates"
    return seconds


def main(
    tasks: tuple[str, ...] = ("CartPole-v1", "LunarLander-v3"),
    seeds: int = 8,
    steps: int = 40_960,
    turns: int = 3,
):
    """Print the median and the range of steps/s over all seeds."""
    agent, rows = plain_ppo(num_envs=8), []
    context, cores = multiprocessing.get_context("spawn"), sorted(os.sched_getaffinity(0))[:seeds]
    manager = context.Manager()
    free, barrier = manager.Queue(), manager.Barrier(len(cores))
    for core in cores:
        free.put(core)
    sides = {name: functools.partial(_peer, name, agent) for name in PEERS}
    sides["environments alone"] = _alone
    with manager, ProcessPoolExecutor(len(cores), context, _pin, (free,)) as pool:

        def theirs(side, task):
            work = functools.partial(side, task, steps, barrier)
            return len(cores) * steps / max(pool.map(work, range(len(cores))))

        for task in tasks:
            speeds = np.transpose(
                [
                    [ours(agent, task, steps, seeds), *(theirs(x, task) for x in sides.values())]
                    for _ in range(turns)
                ]
            )
            for side, speed in zip(("fiac_jax", *sides), speeds, strict=True):
                spread = f"{np.median(speed):,.0f} ({speed.min():,.0f}–{speed.max():,.0f})"
                rows.append([task, side, spread, f"{np.median(speeds[0]) / np.median(speed):.2f}×"])
    print_table(["task", "side", "steps/s", "ours ÷ theirs"], rows)


if __name__ == "__main__":
    tyro.cli(main)
