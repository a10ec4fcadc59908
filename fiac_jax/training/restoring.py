"""From a save's arrays back to logs, models and states, and from those to a `Run`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fiac_jax.algorithms.model import Model
from fiac_jax.results import format_1, format_3, storage
from fiac_jax.results.metrics import Log
from fiac_jax.results.run import Point, Run, Timing
from fiac_jax.results.storage import Saved
from fiac_jax.training.evaluations import Best, best_shapes
from fiac_jax.training.grid import Grid
from fiac_jax.training.group import Group

if TYPE_CHECKING:
    import xarray as xr


def saved_log(grid: Grid, saved: Saved) -> Log:
    """The log of a save. If that gave each point its own discount, `grid` is made to do so too."""
    if saved.settings["mixes_discounts"]:
        grid.score_by(None)
    log = Log()
    log.marks = saved.settings["marks"]
    log.rows = {name: list(saved.arrays[f"metrics.{name}"]) for name in saved.settings["metrics"]}
    return log


def saved_best(saved: Saved, index: int, shapes: Model, members: int) -> dict[int, Best]:
    """A group's best policies by its index, if the save has them."""
    if f"best{index}.score" not in saved.arrays:
        return {}
    return {index: storage.unflatten(f"best{index}", best_shapes(shapes), saved, (members,))}


def labelled(grid: Grid, log: Log, start: int = 0) -> "xr.Dataset":
    return log.dataset(grid.spec, grid.seeds, grid.batches, grid.score_gamma, start)


def as_run(grid: Grid, log: Log, timing: Timing, models: list[Model], best: dict[int, Best]) -> Run:
    given = (grid.agent, grid.env, grid.spec, grid.seeds)
    return Run(
        *given, labelled(grid, log), timing, grid.points, grid.groups, models, [*best.values()]
    )


def for_group(saved: Saved, index: int, point: Point) -> Saved:
    """A save with the migrations that need a group's agent and task."""
    arrays, name = saved.arrays, f"group{index}"
    if saved.written_in == 1:
        arrays = format_1.with_observations_in(point.env.observation_space, name, arrays)
    if saved.written_in <= 3:
        arrays = format_3.with_reward_model(*point, name, arrays)
    return saved._replace(arrays=arrays)


def saved_snapshot(saved: Saved, index: int, group: Group) -> tuple[Any, Any]:
    arrays, totals = for_group(saved, index, group.points[0]).arrays, group.total_shapes()
    # `info` may have gained or lost a number, and a release may log more than the last one did.
    # Such a sum is unknown for the steps and the episodes that are already counted.
    prefix = f"totals{index}."

    def unknown(name: str) -> np.ndarray:
        counted = arrays[
            prefix + ("episodes" if name.startswith(f"{prefix}info.") else "live_steps")
        ]
        return np.where(counted > 0, np.nan, 0).astype(np.float32)

    sums = {name: arrays.get(name, unknown(name)) for name in storage.flatten(prefix[:-1], totals)}
    others = {name: x for name, x in arrays.items() if not name.startswith(prefix)}
    saved = saved._replace(arrays=others | sums)
    return (
        storage.unflatten(f"group{index}", group.state_shapes, saved, (group.size,)),
        storage.unflatten(f"totals{index}", totals, saved, (group.size,)),
    )
