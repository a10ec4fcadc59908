"""The result of training."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.env import Env
from fiac_jax.agents.agent import Agent
from fiac_jax.agents.learner import Model, init_model
from fiac_jax.training import saves, storage
from fiac_jax.training.cohort import take
from fiac_jax.training.descriptions import rebuild_agent, rebuild_env
from fiac_jax.training.job import Timing, saved_log
from fiac_jax.training.metrics import LOWER_IS_BETTER
from fiac_jax.training.policy import Policy
from fiac_jax.training.sweep import Sweep

if TYPE_CHECKING:
    import xarray as xr

FINAL_SHARE = 0.05
_OWN_PARTS = ("env", "network", "feature", "critic", "reward_model", "optimizer", "schedule")


class Run:
    """What `train` returns.

    Attributes:
        metrics: an `xarray.Dataset` over `(*grid, seed, step)`.
        timing: `compile_s` and `train_s`.
        agent, env, grid, seeds: what was trained.
    """

    def __init__(
        self, sweep: Sweep, metrics: "xr.Dataset", timing: Timing, models: list[Model]
    ) -> None:
        self.agent, self.env, self.grid, self.seeds = (
            sweep.agent,
            sweep.env,
            sweep.grid,
            sweep.seeds,
        )
        self.metrics, self.timing = metrics, timing
        self._sweep, self._models = sweep, models

    def __repr__(self) -> str:
        return f"<Run of {self.agent.preset} on {self.env.name}: {dict(self.metrics.sizes)}>"

    @property
    def steps_per_second(self) -> float:
        """Simulated steps of all members together, for each second of training."""
        members = np.prod(self._sweep.shape)
        return float(members * float(self.metrics["step"][-1]) / self.timing.train_s)

    def metric(self, name: str | None = None) -> "xr.DataArray":
        """One metric: by default `exact_return` on a finite MDP, and otherwise `episode_return`."""
        if name is None:
            name = "exact_return" if "exact_return" in self.metrics else "episode_return"
        if name == "exact_return" and name not in self.metrics:
            raise InputError(f"exact_return needs a finite MDP, and {self.env.name} is not one")
        return self.metrics[checks.known("metric", name, list(map(str, self.metrics)))]

    def final(self, metric: str | None = None) -> "xr.DataArray":
        """Each member's mean over the log points in the last 5% of the run: `[*grid, seed]`."""
        values = self.metric(metric)
        is_late = values["step"] > (1 - FINAL_SHARE) * values["step"][-1]
        return values.isel(step=is_late).mean("step", keep_attrs=True)

    def best(self, metric: str | None = None) -> dict[str, Any]:
        """The point of the grid with the best final IQM: lowest for a loss, otherwise highest.

        Its score is flattered by having been picked, so confirm it on fresh seeds.
        """
        from fiac_jax.core.statistics import iqm

        final = self.final(metric).astype(float)
        scores = iqm(-final if metric in LOWER_IS_BETTER else final)["iqm"].to_numpy()
        if not np.isfinite(scores).any():
            raise InputError(
                f"no setting has a final {final.name}: all diverged, or no episode ended"
            )
        place = np.unravel_index(np.nanargmax(scores), scores.shape)
        return {name: values[i] for (name, values), i in zip(self.grid.items(), place, strict=True)}

    def member(self, seed: int | None = None, **settings: Any) -> tuple[Agent, Env, Model]:
        """The agent, environment and final model of one seed at one point of the grid."""
        point, group, index = self._sweep.locate(seed, settings)
        return point.agent, point.env, jax.tree.map(np.array, take(self._models[group], index))

    def policy(self, seed: int | None = None, **settings: Any) -> Policy:
        """The final policy of one seed. Name a value for each setting in the grid."""
        return Policy.of(*self.member(seed, **settings))


def load_run(folder: str | os.PathLike[str], **own: Any) -> Run:
    """Open the newest save in a checkpoint folder, with no training.

    Pass your own `env`, `network`, `feature`, `critic` or `reward_model` again by keyword, if the
    run used one. Each is checked against the shapes that were saved.
    """
    for name in own:
        checks.known("part", name, _OWN_PARTS)
    saved, _ = saves.read_newest(Path(folder).expanduser())
    if saved is None or not saved.settings["marks"]:
        raise InputError(f"{folder} holds no saved run that has reached a log point")
    job = saved.settings["job"]
    agent, env = rebuild_agent(job["agent"], own), rebuild_env(job["env"], own.get("env"))
    sweep = Sweep(agent, env, job["seeds"], dict(job["grid"]))
    models = []
    for group, points in enumerate(sweep.groups):
        shapes = jax.eval_shape(init_model, *sweep.points[points[0]], jax.random.key(0))
        members = (len(points) * len(sweep.seeds),)
        models.append(storage.unflatten(f"group{group}.model", shapes, saved, members))
    return Run(sweep, saved_log(sweep, saved).dataset(), Timing(**saved.settings["timing"]), models)
