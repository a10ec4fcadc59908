"""How the learning benchmarks tune and score. Every agent goes through the same code."""

from typing import NamedTuple

import jax
import numpy as np
import xarray as xr

import fiac_jax as fj
from benchmarks.records import is_stale

# Reported seeds count up from 0, so they never meet these.
FIRST_TUNING_SEED = 1000
POINTS = 40


class Task(NamedTuple):
    name: str
    noise: float
    budget: int  # live steps for each seed
    cap: int = 1  # an episodic agent may simulate this many times the budget

    @property
    def env(self):
        return fj.make_env(self.name, reward_noise=self.noise)


def curves(agent, task, seeds, grid=None):
    """Each member's return at 40 even marks of live steps, and whether it got to the last one.

    The return is exact on a finite MDP, and otherwise that of the episodes since the last mark.
    A member that hits the task's cap first keeps its last return.
    """

    def stop_once_spent(metrics):
        if agent.episodic and (metrics["live_steps"] >= task.budget).all():
            raise StopIteration

    cap = task.cap if agent.episodic else 1
    options = {"grid": grid, "log_points": POINTS * cap, "callback": stop_once_spent}
    metrics = fj.train(agent, task.env, task.budget * cap, seeds, progress=False, **options).metrics
    score = metrics["exact_return" if "exact_return" in metrics else "episode_return"]
    marks = np.arange(1, POINTS + 1) * task.budget / POINTS

    def at_marks(live, values):
        logged = ~np.isnan(values)
        return np.interp(marks, live[logged], values[logged])

    resampled = np.vectorize(at_marks, signature="(n),(n)->(m)")(metrics["live_steps"], score)
    return resampled, (metrics["live_steps"][..., -1] >= 0.99 * task.budget).to_numpy()


def measure(agent, task, seeds, settings=None):
    """Curves on the seeds `0 .. seeds - 1`, as a record for `Results`."""
    values, spent = curves(agent.replace(**settings or {}), task, seeds)
    rounded = [[float(f"{x:.4g}") for x in row] for row in values]
    return {
        "settings": settings,
        "budget": task.budget,
        "short": int((~spent).sum()),
        "curves": rounded,
    }


def tune(agent, task, points, seeds):
    """Each point's mean return over the last quarter, on tuning seeds, and the best point."""
    values, _ = curves(agent, task, range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + seeds), points)
    scores = values[..., -POINTS // 4 :].mean(axis=(-1, -2))
    return {"scores": scores.round(4).tolist(), "best": points[np.nanargmax(scores)]}


def as_array(record):
    values = np.array(record["curves"])
    steps = np.arange(1, POINTS + 1) * record["budget"] // POINTS
    return xr.DataArray(values, {"seed": np.arange(len(values)), "step": steps})


def final(record):
    """Each seed's mean over the last 5% of the budget."""
    return as_array(record)[:, -POINTS // 20 :].mean("step")


def final_iqm(record):
    return float(fj.iqm(final(record))["iqm"])


def summary(record):
    scores = fj.iqm(final(record))
    iqm, low, high = (float(scores[name]) for name in ("iqm", "low", "high"))
    digits = 3 if max(abs(low), abs(high)) < 10 else 0
    return f"{iqm:.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]" + "†" * is_stale(record)


def of_run(run, metric=None):
    """A run of `POINTS` log points, as a record for `Results`."""
    curves = [[float(f"{x:.4g}") for x in row] for row in run.metric(metric).values]
    return {"budget": int(run.metrics["step"][-1]), "curves": curves}


def random_return(env):
    """The mean return of a policy that is uniform over the legal actions, or a wide Gaussian."""
    agent = fj.ppo()
    model = fj.init(agent, env, jax.random.key(0)).model
    uniform = model.replace(params=jax.tree.map(np.zeros_like, model.params))
    return float(fj.Policy.of(agent, env, uniform).evaluate(episodes=200)["episode_return"].mean())


def worst(record):
    return f"{float(final(record).min()):.3g}"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
