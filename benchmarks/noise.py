"""What the reward model wins back under reward noise, and what it costs where it cannot help.

Results are kept in `benchmarks/results/`, so a second call resumes or only prints.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import fiac_jax as fj
from benchmarks.protocol import (
    FIRST_TUNING_SEED,
    POINTS,
    final_iqm,
    of_run,
    print_table,
    random_return,
    summary,
)
from benchmarks.records import Results
from fiac_envs.task import Task

SEEDS = 8
# A task's budget, and a first guess at its noise. The model was developed on the first four.
TASKS = {
    "Catch-bsuite": (100_000, 2),
    "Pendulum-v1": (400_000, 16),
    "Breakout-MinAtar": (500_000, 1),
    "navix::Navix-DoorKey-5x5-v0": (300_000, 0.125),
    "Reacher-misc": (300_000, 2),
    "FourRooms-misc": (200_000, 0.25),
    "SpaceInvaders-MinAtar": (500_000, 1),
    "brax::inverted_pendulum": (100_000, 4),
}
KINDS = {"none": (0, 0, 0), "Gaussian": (1, 0, 0), "heavy": (0, 1, 0), "by state": (0, 0, 1)}
AGENTS = {"ppo": fj.ppo(), "ppo with the model": fj.ppo(reward_model=fj.RewardModel())}


class Noisy(Task):
    """A task with three kinds of noise, of the deviations in `sizes`. It logs its clean return.

    The heavy tail is Student's with 3 degrees of freedom. The noise by state is Gaussian, with a
    deviation that varies twentyfold with the observation.
    """

    leaf_fields = (*Task.leaf_fields, "task", "sizes")

    def __init__(self, task, sizes):
        vars(self).update({name: getattr(task, name) for name in ("name", *Task.static_fields)})
        self.task, self.sizes = task, np.float32(sizes)

    def reset(self, key):
        return self.task.reset(key), jnp.float32(0)

    def restarted(self, restart, is_over):
        return self.task.restarted(restart, is_over), jnp.float32(0)

    def observe(self, state):
        return self.task.observe(state[0])

    def action_mask(self, state):
        return self.task.action_mask(state[0])

    def draw(self, key, shape):
        own, other = jax.random.split(key)
        return self.task.draw(other, shape), jax.random.normal(own, (*shape, 4))

    def transition(self, draws, state, action, time):
        moved, normal = self.task.transition(draws[0], state[0], action, time), draws[1]
        obs = self.observation_space.flatten(self.observe(state))
        phase = obs @ np.random.default_rng(0).normal(size=obs.shape).astype("f4")
        shapes = [1, jax.lax.rsqrt((normal[1:] ** 2).sum()), jnp.exp(1.5 * jnp.sin(phase)) / 2.21]
        clean = state[1] + jnp.float32(moved.reward).reshape(())
        reward = moved.reward + normal[0] * (self.sizes @ jnp.array(shapes))
        return moved._replace(state=(moved.state, clean), reward=reward, info={"clean": clean})


@functools.cache
def task_named(name):
    return fj.make_env(name)


def measure(agent, name, sizes, seeds):
    env = Noisy(task_named(name), sizes)
    run = fj.train(agent, env, TASKS[name][0], seeds, log_points=POINTS, progress=False)
    return of_run(run, "info_clean")


def calibrate(name):
    """Double the noise until `ppo` loses half its gain over a random policy, on other seeds."""
    seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + 4)
    noise, random, scores = TASKS[name][1], random_return(task_named(name)), {}

    def gain(noise):
        scores[f"{noise:g}"] = final_iqm(measure(AGENTS["ppo"], name, (noise, 0, 0), seeds))
        return scores[f"{noise:g}"] - random

    clean = gain(0)
    while gain(noise) > clean / 2:
        noise *= 2
    return {"noise": noise, "random": random, "scores": scores}


def main(only: str = ""):
    """Print two tables.

    Args:
        only: a regular expression that picks tasks by name.
    """
    results, won_back, by_kind = Results("noise"), [], []
    for name in filter(functools.partial(re.search, only), TASKS):
        given = {"task": name, "steps": TASKS[name][0]}
        found = results.get(name, functools.partial(calibrate, name), agent=AGENTS["ppo"], **given)
        records = {}
        for label, agent in AGENTS.items():
            for kind, shares in KINDS.items():
                work = (agent, name, [found["noise"] * x for x in shares], SEEDS)
                run = functools.partial(measure, *work)
                key = f"{name}: {label}, {kind}"
                records[label, kind] = results.get(key, run, agent=agent, noise=work[2], **given)
            by_kind.append([name, label, *(summary(records[label, kind]) for kind in KINDS)])
        clean, noisy = (final_iqm(records["ppo", kind]) for kind in ("none", "Gaussian"))
        modelled = final_iqm(records["ppo with the model", "Gaussian"])
        shares = (clean - noisy) / (clean - found["random"]), (modelled - noisy) / (clean - noisy)
        row = [f"{TASKS[name][0]:,}", found["noise"], f"{found['random']:.3g}"]
        won_back.append([name, *row, *(f"{share:.0%}" for share in shares)])
        jax.clear_caches()
    print_table(["task", "steps", "noise", "random", "lost to the noise", "won back"], won_back)
    print_table(["task", "agent", *KINDS], by_kind)


if __name__ == "__main__":
    tyro.cli(main)
