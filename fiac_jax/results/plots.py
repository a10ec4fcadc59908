"""Learning curves, and sensitivity to settings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.ticker import EngFormatter

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.results.metrics import DISCOUNTED
from fiac_jax.results.run import Run, grid_points
from fiac_jax.results.statistics import iqm
from fiac_jax.results.style import Figure, line_styles, plain, tidy

MAX_CURVES = 28


def plot_curves(
    runs: Mapping[str, Run] | Run, metric: str | None = None, x: str = "step"
) -> Figure:
    """Plot the IQM over seeds, with its 90% interval, for each run and each point of its grid.

    Args:
        runs: runs by their labels, or one run.
        metric: by default `exact_return` if every run has it with one discount, and otherwise
            `episode_return`. Returns with different discounts are refused.
        x: `"step"`, or `"live_steps"` to leave out the masked steps of episodic agents.
    """
    runs, metric = _labelled(runs, metric)
    checks.known("x axis", x, ("step", "live_steps"))
    curves = [(label, run, point) for label, run in runs.items() for point in grid_points(run.grid)]
    if len(curves) > MAX_CURVES:
        raise InputError(
            f"{len(curves)} curves are over the limit of {MAX_CURVES}: try plot_sensitivity"
        )
    figure = Figure(height=4 + 0.2 * len(curves))
    axes: Any = figure.subplots()
    for (label, run, point), style in zip(curves, line_styles(), strict=False):
        curve = iqm(run.metric(metric).sel(point))
        steps = curve["step"] if x == "step" else run.metrics[x].sel(point).mean("seed")
        label = ", ".join([str(label), *(f"{name}={value}" for name, value in point.items())])
        if diverged := int(curve["diverged"][-1]):
            label += f" ({diverged} of {len(run.seeds)} seeds diverged)"
        shown = (curve["n"] > 0).to_numpy()
        _band(
            axes, steps[shown], curve.isel(step=shown), label, style, "o" * (int(shown.sum()) < 3)
        )
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    tidy(axes, "Steps per seed" if x == "step" else "Live steps per seed", _name(runs, metric))
    tasks = dict.fromkeys(task_label(run) for run in runs.values())
    axes.set_title(
        plain(f"{'; '.join(tasks)}\nIQM over seeds, with 90% intervals"), fontsize="medium"
    )
    _legend(figure, axes)
    return figure


def plot_sensitivity(runs: Mapping[str, Run] | Run, metric: str | None = None) -> Figure:
    """Plot the final IQM against each setting of the grid, with the others at their best for it."""
    runs, metric = _labelled(runs, metric)
    grid: Any = next(iter(runs.values())).grid
    if not grid or any(run.grid != grid for run in runs.values()):
        raise InputError("plot_sensitivity needs runs trained with the same grid")
    figure = Figure(width=1.5 + 3.6 * len(grid))
    panels = figure.subplots(1, len(grid), sharey=True, squeeze=False)[0]
    for (label, run), style in zip(runs.items(), line_styles(), strict=False):
        scores, ranks = iqm(run.final(metric)), run.ranking(metric).fillna(-np.inf)
        for axes, name in zip(panels, grid, strict=True):
            others = [other for other in grid if other != name]
            curve = (scores.isel(ranks.argmax(others)) if others else scores).sortby(name)
            _band(axes, np.arange(curve.sizes[name]), curve, label, style, "o")
            axes.set_xticks(range(curve.sizes[name]), map(plain, curve[name].to_numpy()))
            tidy(axes, plain(name), _name(runs, metric) * (axes is panels[0]))
    figure.suptitle(
        "Final IQM and 90% interval,\nwith any other settings at their best for each value",
        fontsize="medium",
    )
    _legend(figure, panels[0])
    return figure


def task_label(run: Run) -> str:
    noise = 0 if "reward_noise" in run.grid else run.env.reward_noise
    return f"{run.env.name}, reward noise {noise:g}" if noise else run.env.name


def _labelled(runs: Any, metric: str | None) -> tuple[Mapping[str, Run], str]:
    if isinstance(runs, Run):
        runs = {runs.agent.preset: runs}
    if not (isinstance(runs, Mapping) and runs and all(isinstance(r, Run) for r in runs.values())):
        raise InputError('pass a Run, or runs by their labels, such as {"FIAC": run}')
    discounts = {run.score_gamma for run in runs.values()}
    are_alike = len(discounts) == 1 and None not in discounts
    if metric in DISCOUNTED and not are_alike:
        raise InputError(
            f"these runs report {metric} with different discounts, which cannot share an axis: "
            'plot "episode_return", or give the agents the same score_gamma'
        )
    are_exact = are_alike and all("exact_return" in run.metrics for run in runs.values())
    return runs, metric or ("exact_return" if are_exact else "episode_return")


def _name(runs: Mapping[str, Run], metric: str) -> str:
    return plain(next(iter(runs.values())).metric(metric).attrs["long_name"])


def _band(
    axes: Any, x: Any, curve: xr.Dataset, label: str, style: dict[str, Any], marker: str
) -> None:
    curve = curve.where(np.isfinite(curve))
    axes.plot(x, curve["iqm"], label=plain(label), marker=marker, **style)
    axes.fill_between(x, curve["low"], curve["high"], color=style["color"], alpha=0.18, linewidth=0)


def _legend(figure: Figure, axes: Any) -> None:
    labels = [line.get_label() for line in axes.lines]
    columns = int(np.clip(12 * figure.get_figwidth() // (max(map(len, labels)) + 8), 1, 4))
    figure.legend(axes.lines, labels, loc="outside lower center", ncols=columns, frameon=False)
