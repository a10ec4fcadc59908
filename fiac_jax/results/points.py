"""A grid is a dict of values to combine, or a list of points over one dimension, `point`."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from fiac_envs import checks
from fiac_envs.checks import InputError

Settings = dict[str, Any]
GridSpec = dict[str, list[Any]] | list[Settings]


def axes_of(grid: GridSpec) -> dict[str, list[Any]]:
    """The dimensions that a grid adds to a run, with their labels."""
    return grid if isinstance(grid, dict) else {"point": list(range(len(grid)))}


def grid_points(grid: GridSpec) -> list[Settings]:
    """The settings of each point. In a dict, the last setting varies fastest."""
    if isinstance(grid, list):
        return [dict(settings) for settings in grid]
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def places(grid: GridSpec) -> list[Settings]:
    """What selects each point from a run's metrics."""
    return grid_points(axes_of(grid))


def values_in(grid: GridSpec) -> dict[str, list[Any]]:
    """The distinct values of each setting."""
    if isinstance(grid, dict):
        return grid
    names = dict.fromkeys(itertools.chain(*grid))
    return {name: list(dict.fromkeys(x[name] for x in grid if name in x)) for name in names}


def coordinates(grid: GridSpec) -> dict[str, Any]:
    """For xarray. A setting that a listed point leaves out reads NaN there."""
    if isinstance(grid, dict):
        return dict(grid)
    columns = {name: [x.get(name, np.nan) for x in grid] for name in values_in(grid)}
    kinds = {
        name: object if any(isinstance(x, str) for x in column) else None
        for name, column in columns.items()
    }
    return axes_of(grid) | {
        name: ("point", np.array(x, kinds[name])) for name, x in columns.items()
    }


def index_of(grid: GridSpec, settings: Mapping[str, Any]) -> int:
    """The position in `grid_points` of the point that `settings` name."""
    values, axes = values_in(grid), axes_of(grid)
    for name in settings:
        checks.known("setting of the grid", name, axes | values)
    if isinstance(grid, dict) or "point" in settings or len(grid) == 1:
        place = [position(name, settings.get(name), labels) for name, labels in axes.items()]
        index = int(np.ravel_multi_index(place, [*map(len, axes.values())])) if place else 0
        if all(grid_points(grid)[index].get(k) == x for k, x in settings.items() if k not in axes):
            return index
    elif dict(settings) in grid:
        return grid.index(dict(settings))
    raise InputError(
        f"this run has no point {dict(settings)}: give point=0 to {len(grid) - 1}, "
        "or all the settings of one"
    )


def position(name: str, value: Any, values: list[Any]) -> int:
    if value is None and len(values) == 1:
        return 0
    if value not in values:
        problem = f"say which {name}" if value is None else f"this run has no {name}={value}"
        raise InputError(f"{problem}: it holds {checks.short(values, 200)}")
    return values.index(value)
