"""Default `ppo` on a task of each suite, 4 seeds. No default was chosen on any of them.

Results are kept in `benchmarks/results/`, so a second call resumes or only prints.
"""

import functools
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import tyro

import fiac_jax as fj
from benchmarks.protocol import POINTS, of_run, print_table, random_return, summary, worst
from benchmarks.records import Results

SEEDS = 4
TASKS = {
    "brax::inverted_pendulum": 150_000,
    "jumanji::Game2048-v1": 2_000_000,
    "navix::Navix-DoorKey-5x5-v0": 1_000_000,
    "craftax::Craftax-Classic-Symbolic-v1": 200_000,
    "mujoco_playground::CartpoleBalance": 300_000,
    "gymnasium::LunarLander-v3": 1_000_000,
    "gymnasium::Blackjack-v1": 500_000,
}


class Refereed(fj.Env):
    """2048 that counts the moves in an episode that leave the board as it was: the illegal ones."""

    def __init__(self):
        game = self.game = fj.make_env("jumanji::Game2048-v1")
        self.observation_space, self.action_space = game.observation_space, game.action_space

    def reset(self, key):
        return self.game.reset(key), 0

    def observe(self, state):
        return self.game.observe(state[0])

    def action_mask(self, state):
        return self.game.action_mask(state[0])

    def step(self, key, state, action):
        game, reward, terminated, info = self.game.step(key, state[0], action)
        before, after = (self.game.observe(x)["board"] for x in (state[0], game))
        illegal = state[1] + (before == after).all()
        return (game, illegal), reward, terminated, info | {"illegal": illegal}


def measure(name, steps):
    env = fj.make_env(Refereed() if "2048" in name else name)
    run = fj.train(fj.ppo(), env, steps, SEEDS, log_points=POINTS, progress=False)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    illegal = run.metrics.get("info_illegal")
    return of_run(run) | {
        "random": random_return(env),
        "gigabytes": gigabytes,
        "illegal": None if illegal is None else float((illegal * run.metrics["episodes"]).sum()),
    }


def in_its_own_process(*work):
    """So that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *work).result()


def carried_over(home, away):
    """Each seed's mean over 50 episodes in the other library's CartPole."""
    run = fj.train(fj.ppo(), fj.make_env(home), 150_000, SEEDS, progress=False)
    played = (run.policy(seed).evaluate(fj.make_env(away), 50) for seed in run.seeds)
    return {"scores": [float(episodes["episode_return"].mean()) for episodes in played]}


def main():
    """Print the scores, and those of a policy that moves between two CartPoles."""
    results, rows = Results("suites"), []
    given = {"agent": fj.ppo(), "seeds": SEEDS}
    for task in TASKS.items():
        run = functools.partial(in_its_own_process, *task)
        found = results.get(task[0], run, steps=task[1], **given)
        others = (f"{found['random']:.3g}", f"{found['gigabytes']:.1f}", found["illegal"])
        rows.append([task[0], f"{task[1]:,}", summary(found), worst(found), *others])
    print_table(["task", "steps", "ppo", "worst seed", "random", "peak GB", "illegal moves"], rows)
    poles = ("CartPole-v1", "gymnasium::CartPole-v1")
    rows = []
    for pair in (poles, poles[::-1]):
        found = results.get(" to ".join(pair), functools.partial(carried_over, *pair), **given)
        rows.append([*pair, found["scores"]])
    print_table(["trained in", "played in", "each seed's mean"], rows)


if __name__ == "__main__":
    tyro.cli(main)
