"""Finding the numbered saves in a checkpoint folder, and opening the newest."""

import functools
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.outline import Outline
from fiac_jax.algorithms import own_parts
from fiac_jax.algorithms.state import init_model
from fiac_jax.results import behaviour, descriptions, storage
from fiac_jax.results.points import values_in
from fiac_jax.results.run import Run, Timing
from fiac_jax.results.storage import DamagedError, Saved
from fiac_jax.training.grid import Grid
from fiac_jax.training.restoring import as_run, for_group, saved_best, saved_log

_OWN_PARTS = (
    "env",
    "network",
    "feature",
    "critic",
    "reward_model",
    *descriptions.ONLY_FOR_TRAINING,
)


def load_run(folder: str | os.PathLike[str], **own: Any) -> Run:
    """Open the newest save in a checkpoint folder, with no training.

    Args:
        folder: what `train` was given as `checkpoint`.
        **own: your own `env`, `network`, `feature`, `critic` or `reward_model` again, if the run
            used one. Each must hold the values that it did, and behave as it did.
    """
    for name in own:
        checks.known("part", name, _OWN_PARTS)
    saved, _ = read_newest(checks.folder("folder", folder))
    if saved is None or not saved.settings["marks"]:
        raise InputError(f"{folder} holds no saved run that has reached a log point")
    job = saved.settings["job"]
    agent = descriptions.rebuild_agent(job["agent"], own)
    env = descriptions.rebuild_env(job["env"], own.get("env"))
    spec = job.get("points") or dict(job["grid"])
    if type(env) is Outline:  # It cannot say what settings it has, but the grid has shown some.
        swept = [
            name.removeprefix("env.") for name in values_in(spec) if name not in agent.keywords
        ]
        env = env.replace(settings=tuple(swept))
    grid = Grid(agent, env, job["seeds"], spec)
    # A stand-in for the user's loss may sort the points otherwise. Format 1 had no such loss.
    grid.groups = saved.settings.get("groups", grid.groups)
    log, models = saved_log(grid, saved), []
    best: dict[int, Any] = {}
    absent = [name for name in descriptions.ONLY_FOR_TRAINING if name not in own]
    for index, points in enumerate(grid.groups):
        point = grid.points[points[0]]
        version = own_parts.code_version(point.agent, point.env, skip=absent)
        shapes = jax.eval_shape(functools.partial(init_model, *point), jax.random.key(0))
        shapes, members = shapes.replace(version=version), len(points) * len(grid.seeds)
        migrated = for_group(saved, index, point)
        models.append(storage.unflatten(f"group{index}.model", shapes, migrated, (members,)))
        best |= saved_best(saved, index, shapes, members)
    now = {"agent": descriptions.describe_agent(agent)}
    if type(env) is not Outline:
        now["env"] = descriptions.describe_env(env)
    changed = descriptions.differences({name: job[name] for name in now}, now)
    probes = own_parts.probes(agent, env, skip=absent) | behaviour.env_probes(env)
    if changed := changed or behaviour.changes(saved, probes):
        raise InputError(f"the run was not trained with the parts given: {'; '.join(changed)}")
    return as_run(grid, log, Timing(**saved.settings["timing"]), models, best)


def save_path(folder: Path, steps: int) -> Path:
    return folder / f"step_{steps:019d}"


def complete_saves(folder: Path) -> list[Path]:
    """Newest first."""
    return sorted(_matching(folder, ""), reverse=True)


def unfinished_saves(folder: Path) -> list[Path]:
    return _matching(folder, r"\.orbax-checkpoint-tmp.*")


def read_newest(folder: Path) -> tuple[Saved | None, list[Path]]:
    """The newest save that is whole, if the folder has saves, and the damaged ones after it."""
    damaged: dict[Path, DamagedError] = {}
    for path in complete_saves(folder):
        try:
            saved = storage.read(path, "run")
        except DamagedError as error:
            damaged[path] = error
            continue
        for problem in damaged.values():
            warnings.warn(f"falling back to {path.name}, because {problem}", stacklevel=2)
        return saved, list(damaged)
    if damaged:
        raise next(iter(damaged.values()))
    return None, []


def _matching(folder: Path, ending: str) -> list[Path]:
    # Unlike `glob`, this does not take a folder that cannot be read for an empty one.
    paths = folder.iterdir() if folder.is_dir() else []
    return [path for path in paths if re.fullmatch(rf"step_\d{{19}}{ending}", path.name)]
