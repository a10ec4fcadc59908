"""How well the agents learn, on seeds that no setting was chosen on.

Results are kept in `benchmarks/results/`, so a second call resumes or only prints.
"""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import fiac_jax as fj
from benchmarks.protocol import (
    POINTS,
    Task,
    measure,
    of_run,
    print_table,
    summary,
    worst,
)
from benchmarks.records import Results

LAKE = "FrozenLake8x8-v1"


def recorded(results, name, preset, task, seeds, settings=None):
    key = f"{name} on {task.name}, noise {task.noise:g}, {task.budget} steps"
    agent = preset(**settings or {})
    given = {"agent": agent, "task": task, "seeds": seeds}
    return results.get(key, lambda: measure(agent, task, seeds, settings), **given)


def longer(results):
    """Default settings for longer than they need, 16 seeds."""
    rows = []
    for preset, task in [
        (fj.fiac, Task(LAKE, 0, 3_000_000)),
        (fj.a2c, Task(LAKE, 0, 3_000_000)),
        (fj.fiac, Task("CartPole-v1", 0, 1_000_000)),
        (fj.a2c, Task("CartPole-v1", 0, 1_000_000)),
        (fj.ppo, Task("CartPole-v1", 0, 500_000)),
    ]:
        record = recorded(results, preset.__name__, preset, task, 16)
        rows.append([preset.__name__, task.name, f"{task.budget:,}", summary(record)])
    print_table(["agent", "task", "steps", "final return"], rows)


def against_rejax(results):
    """Both PPOs with the same settings; each final policy then plays 50 fresh episodes."""
    from benchmarks.peers import plain_ppo, rejax_ppo

    agent, seeds, episodes, steps = plain_ppo(entropy=0.01), 16, 50, 499_712

    def ours(name):
        run = fj.train(agent, fj.make_env(name), steps, seeds, progress=False)
        played = (run.policy(seed).evaluate(episodes=episodes) for seed in run.seeds)
        return [float(result["episode_return"].mean()) for result in played]

    def theirs(name):
        from rejax.evaluate import evaluate

        ppo = rejax_ppo(name, agent, steps)

        def score(key):
            act = ppo.make_act(ppo.train(key)[0])
            return evaluate(
                act, jax.random.fold_in(key, 9), ppo.env, ppo.env_params, episodes, 500
            )[1].mean()

        return jax.jit(jax.vmap(score))(jax.random.split(jax.random.key(0), seeds)).tolist()

    def cell(side, name):
        key, given = f"{side.__name__} PPO on {name}", {"agent": agent, "steps": steps}
        record = results.get(key, lambda: {"scores": side(name)}, seeds=seeds, **given)
        return summary(record | {"curves": np.tile(np.c_[record["scores"]], 40), "budget": steps})

    rows = ([name, cell(ours, name), cell(theirs, name)] for name in ("CartPole-v1", "Acrobot-v1"))
    print_table(["task", "fiac_jax", "rejax"], list(rows))


def noisy(results):
    """`factored_fiac` under noise, 32 seeds."""
    factored = functools.partial(recorded, results, "factored_fiac", fj.factored_fiac)
    short = {"num_envs": 1, "rollout": 50, "lam": 0.95, "entropy": 1e-3}
    short |= {"learning_rate": 1e-3, "critic_learning_rate": 1e-2}
    records = {
        "noisy FrozenLake": factored(Task(LAKE, 0.5, 2_000_000), 32),
        "Umbrella": factored(Task("Umbrella", 0, 80_000), 32, short),
        "noisy CartPole": factored(Task("CartPole-v1", 2, 500_000), 32),
    }
    print_table(
        ["task", "steps", "settings", "final return", "worst seed"],
        (
            [name, f"{r['budget']:,}", r["settings"], summary(r), worst(r)]
            for name, r in records.items()
        ),
    )


class EncodedLake(fj.Env):
    """gymnax's 8×8 lake, with each cell shown as a row of `codes` and some entries of noise."""

    action_space, time_limit = fj.Discrete(4), 200

    def __init__(self, codes, nuisances=0):
        self.lake = fj.make_env("FrozenLake-misc", map_name="8x8", time_limit=200)
        self.codes, self.nuisances = np.float32(codes), nuisances
        self.observation_space = fj.Box(shape=(codes.shape[1] + nuisances,))

    def reset(self, key):
        return self.lake.reset(key), jax.random.normal(key, (self.nuisances,))

    def observe(self, state):
        return jnp.concatenate([jnp.asarray(self.codes)[self.lake.observe(state[0])], state[1]])

    def step(self, key, state, action):
        key, other = jax.random.split(key)
        cell, *rest = self.lake.step(key, state[0], action)
        return (cell, jax.random.normal(other, (self.nuisances,))), *rest


def encodings(results):
    """The noisy lake in several forms, 1M steps and 16 seeds. All but the table are sampled."""
    places = np.stack(np.divmod(np.arange(64), 8), axis=-1)
    forms = {
        "table": lambda: LAKE,
        "index": lambda: EncodedLake(places).lake,
        "one-hot": lambda: EncodedLake(np.eye(64)),
        "row and column": lambda: EncodedLake(places),
        "16 random numbers": lambda: EncodedLake(np.random.default_rng(0).normal(size=(64, 16))),
        "one-hot, and 4 entries of noise": lambda: EncodedLake(np.eye(64), 4),
    }
    agents = {
        "factored_fiac": fj.factored_fiac(),
        "ppo with the model": fj.ppo(reward_model=fj.RewardModel()),
        "ppo": fj.ppo(),
    }

    def cell(form, label):
        if label == "ppo" and form not in ("table", "index"):  # It learns nothing even there.
            return ""

        def curves():
            env = fj.make_env(forms[form](), reward_noise=0.5)
            run = fj.train(agents[label], env, 10**6, 16, log_points=POINTS, progress=False)
            return of_run(run, "exact_return" if form == "table" else "discounted_return")

        given = {"agent": agents[label], "noise": 0.5, "steps": 10**6, "seeds": 16}
        return summary(results.get(f"{label} on the lake as {form}", curves, **given))

    rows = [[form, *(cell(form, label) for label in agents)] for form in forms]
    print_table(["observation", *agents], rows)


class BlindCartPole(fj.Env):
    """CartPole with its two velocities hidden."""

    observation_space, action_space, time_limit = fj.Box(shape=(2,)), fj.Discrete(2), 500

    def __init__(self):
        pole = fj.make_env("CartPole-v1")
        self.reset, self.step, self.whole = pole.reset, pole.step, pole.observe

    def observe(self, state):
        return self.whole(state)[::2]


def memory_and_masks(results):
    """Defaults but for the network, 8 seeds. On the first two tasks, the MLP is a control."""
    chain = fj.make_env("MemoryChain-bsuite", memory_length=10)
    tasks = {
        "CartPole, velocities hidden": (BlindCartPole(), 1_000_000),
        "MemoryChain 10": (chain, 500_000),
        "Taxi, masked": (fj.make_env("Taxi-v4", action_mask=True), 2_000_000),
        "Breakout-MinAtar": (fj.make_env("Breakout-MinAtar"), 100_000),
    }
    rows = []
    for task, preset, network in [
        ("CartPole, velocities hidden", fj.ppo, fj.GRU),
        ("CartPole, velocities hidden", fj.ppo, fj.MLP),
        *(("MemoryChain 10", preset, fj.GRU) for preset in (fj.ppo, fj.a2c, fj.fiac)),
        ("MemoryChain 10", fj.a2c, fj.MLP),
        ("Taxi, masked", fj.ppo, fj.MLP),
        ("Breakout-MinAtar", fj.ppo, fj.CNN),
    ]:
        env, steps = tasks[task]
        agent = preset(network=network())

        def curves(agent=agent, env=env, steps=steps):
            return of_run(fj.train(agent, env, steps, 8, log_points=POINTS, progress=False))

        key = f"{preset.__name__} with {network.__name__} on {task}"
        record = results.get(key, curves, agent=agent, steps=steps, seeds=8)
        scores = (summary(record), worst(record))
        rows.append([task, preset.__name__, network.__name__, f"{steps:,}", *scores])
    print_table(["task", "agent", "network", "steps", "final return", "worst seed"], rows)


def main(part: Literal["longer", "against_rejax", "noisy", "encodings", "memory_and_masks"], /):
    """Run one part."""
    parts = (longer, against_rejax, noisy, encodings, memory_and_masks)
    next(run for run in parts if run.__name__ == part)(Results("learning"))


if __name__ == "__main__":
    tyro.cli(main)
