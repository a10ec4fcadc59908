"""Learning curves, and sensitivity to settings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.ticker import EngFormatter

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.finite.exact import optimal_return
from fiac_envs.finite.mdp import FiniteMDP
from fiac_jax.results.metrics import DISCOUNTED
from fiac_jax.results.points import Settings, grid_points, places, values_in
from fiac_jax.results.run import Run, shared_metric
from fiac_jax.results.statistics import iqm
from fiac_jax.results.style import band, canvas, legend, line_styles, plain, tidy

MAX_POINTS = 28
_MOST_BANDS = 6  # More would hide each other.


def plot_curves(
    runs: Mapping[str, Run] | Run, metric: str | None = None, x: str = "step", *, ax: Any = None
) -> Any:
    """Plot the IQM over seeds with its 90% interval, in a panel for each point of a grid.

    Args:
        runs: runs by their labels, or one run. One with no grid appears in every panel.
        metric: by default `exact_return` if every run has it with one discount, and otherwise
            `episode_return`. Returns with different discounts are refused.
        x: `"step"`, or `"live_steps"` to leave out the masked steps of episodic agents.
        ax: matplotlib axes to draw every curve in, in place of a new figure.

    Returns:
        The figure. A discounted return on a finite MDP has the optimum as a dotted line.
    """
    runs, metric = _labelled(runs, metric)
    checks.known("x axis", x, ("step", "live_steps"))
    if np.ndim(ax):
        raise InputError("ax must be one axes: for a panel of your own, plot run.sel(...) in each")
    curves = [
        (label, run, place, describe(point))
        for label, run in runs.items()
        for place, point in zip(places(run.grid), grid_points(run.grid), strict=True)
    ]
    titles = [*dict.fromkeys(title for _, run, _, title in curves if run.grid)] or [""]
    if len(titles) > MAX_POINTS:
        raise InputError(
            f"{len(titles)} points are over the limit of {MAX_POINTS}: try plot_sensitivity"
        )
    grid = next(iter(runs.values())).grid
    is_table = isinstance(grid, dict) and len(grid) > 1 and len(titles) == len(grid_points(grid))
    figure, panels = canvas(
        ax, len(titles), len([*values_in(grid).values()][-1]) if is_table else None
    )
    styles = dict(zip(runs, line_styles(), strict=False))
    for axes, title in zip(panels, [None] if ax else titles, strict=True):
        shown = [curve for curve in curves if ax or curve[3] == title or not curve[1].grid]
        for (label, run, place, point), style in zip(shown, line_styles(), strict=False):
            name = ", ".join(filter(None, [str(label), point * bool(ax)]))
            has_band = len(shown) <= _MOST_BANDS and not (ax and len(titles) > 3)
            _curve(axes, run, metric, x, place, name, style if ax else styles[label], has_band)
        _optimum(axes, [(run, place) for _, run, place, _ in shown], metric)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        tidy(axes, "Steps per seed" if x == "step" else "Live steps per seed", _name(runs, metric))
    tasks = "; ".join(dict.fromkeys(task_label(run) for run in runs.values()))
    heading = plain(f"{tasks}\nIQM over {_seeds(runs)}, with 90% intervals")
    if len(panels) > 1:
        figure.suptitle(heading, fontsize="medium")
        for axes, title in zip(panels, titles, strict=True):
            axes.set_title(plain(title.replace(", ", "\n")), fontsize="small")
            axes.label_outer()
    else:
        panels[0].set_title(
            heading + plain(f"\n{titles[0]}") * bool(titles[0] and not ax), fontsize="medium"
        )
    legend(ax or figure, panels)
    return figure


def plot_sensitivity(
    runs: Mapping[str, Run] | Run, metric: str | None = None, *, ax: Any = None
) -> Any:
    """Plot the final IQM against each setting of the grid, with the others at their best for it.

    Args:
        runs: runs with the same grid by their labels, or one run. A list is drawn as dots.
        metric: as in `plot_curves`.
        ax: matplotlib axes to draw in, one for each setting, in place of a new figure.
    """
    runs, metric = _labelled(runs, metric)
    grid = next(iter(runs.values())).grid
    if not values_in(grid) or any(run.grid != grid for run in runs.values()):
        raise InputError("plot_sensitivity needs runs trained with the same grid")
    names = list(values_in(grid))
    if ax is not None and np.size(ax) != len(names):
        raise InputError(f"ax must hold one axes for each of {names}")
    figure, panels = canvas(ax, len(names), min(len(names), 4), share="y")
    for (label, run), style in zip(runs.items(), line_styles(), strict=False):
        scores, ranks = iqm(run.final(metric)), run.ranking(metric).fillna(-np.inf)
        for axes, name in zip(panels, names, strict=True):
            if isinstance(grid, list):
                _dots(axes, scores.dropna("point", subset=[name]), name, label, style)
            else:
                others = [other for other in grid if other != name]
                curve = (scores.isel(ranks.argmax(others)) if others else scores).sortby(name)
                band(
                    axes,
                    np.arange(curve.sizes[name]),
                    _bounds(curve),
                    label,
                    style | {"marker": "o"},
                )
                axes.set_xticks(range(curve.sizes[name]), map(plain, curve[name].to_numpy()))
            tidy(axes, plain(name), _name(runs, metric) * (axes is panels[0]))
    if ax is None:
        how = ",\nwith any other settings at their best for each value" * isinstance(grid, dict)
        figure.suptitle(
            f"Final IQM over {_seeds(runs)}, and its 90% interval{how}", fontsize="medium"
        )
    legend(figure if ax is None else panels[0], panels)
    return figure


def task_label(run: Run) -> str:
    noise = 0 if "reward_noise" in values_in(run.grid) else run.env.reward_noise
    return f"{run.env.name}, reward noise {noise:g}" if noise else run.env.name


def describe(point: Settings) -> str:
    return ", ".join(
        f"{k}={x:.4g}" if isinstance(x, float) else f"{k}={x}" for k, x in point.items()
    )


def _curve(
    axes: Any,
    run: Run,
    metric: str,
    x: str,
    place: Settings,
    label: str,
    style: dict[str, Any],
    has_band: bool,
) -> None:
    curve = iqm(run.metric(metric).sel(place))
    steps = curve["step"] if x == "step" else run.metrics[x].sel(place).mean("seed")
    shown = (curve["n"] > 0).to_numpy()
    middle, *ends = _bounds(curve.isel(step=shown))
    style = style | {"marker": "o" * (int(shown.sum()) < 3)}
    if diverged := int(curve["diverged"][-1]):
        label += f" ({diverged} of {len(run.seeds)} seeds diverged)"
    band(axes, steps[shown], (middle, *(ends if has_band else [middle] * 2)), label, style)


def _optimum(axes: Any, members: list[tuple[Run, Settings]], metric: str) -> None:
    """A line, if every curve is of a finite MDP with one and the same optimum."""
    tasks = [run.member(run.seeds[0], **place)[1] for run, place in members]
    mdps = {id(task): task for task in tasks if isinstance(task, FiniteMDP)}
    gamma = members[0][0].score_gamma
    if metric in DISCOUNTED and gamma is not None and all(id(task) in mdps for task in tasks):
        first, *others = (optimal_return(mdp, gamma) for mdp in mdps.values())
        if np.allclose(others, first):
            axes.axhline(first, color="grey", linestyle=":", linewidth=1.2, label="optimum")


def _dots(axes: Any, scores: xr.Dataset, name: str, label: str, style: dict[str, Any]) -> None:
    values, (middle, low, high) = scores[name].to_numpy(), _bounds(scores)
    if values.dtype.kind not in "if":
        values = np.array([plain(value) for value in values])
    elif 0 < 10 * values.min() < values.max():
        axes.set_xscale("log")
    axes.plot(values, middle, "o", color=style["color"], label=plain(label))
    axes.vlines(values, low, high, color=style["color"], alpha=0.4)


def _bounds(estimates: xr.Dataset) -> list[np.ndarray]:
    return [estimates[name].where(np.isfinite).to_numpy() for name in ("iqm", "low", "high")]


def _labelled(runs: Any, metric: str | None) -> tuple[Mapping[str, Run], str]:
    if isinstance(runs, Run):
        runs = {runs.agent.preset: runs}
    if not (isinstance(runs, Mapping) and runs and all(isinstance(r, Run) for r in runs.values())):
        raise InputError('pass a Run, or runs by their labels, such as {"FIAC": run}')
    return runs, shared_metric(runs.values(), metric)


def _name(runs: Mapping[str, Run], metric: str) -> str:
    return plain(next(iter(runs.values())).metric(metric).attrs["long_name"])


def _seeds(runs: Mapping[str, Run]) -> str:
    counts = sorted({len(run.seeds) for run in runs.values()})
    return " or ".join(map(str, counts)) + (" seed" if counts == [1] else " seeds")
