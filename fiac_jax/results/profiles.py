"""Figures of several tasks at once."""

from typing import Any

import numpy as np
import xarray as xr

from fiac_jax.results.aggregate import Ranges, Results, normalized, resampled
from fiac_jax.results.statistics import interval
from fiac_jax.results.style import band, canvas, legend, line_styles, plain, tidy


def plot_profiles(
    runs: Results, ranges: Ranges | None = None, metric: str | None = None, *, ax: Any = None
) -> Any:
    """Plot, for each agent, the share of its seeds on all tasks that score above each level.

    Args:
        runs, ranges, metric: as for `aggregate`.
        ax: matplotlib axes to draw in, in place of a new figure.

    Returns:
        The figure. Its bands are 90% intervals from a bootstrap that is stratified by task.
    """
    scores = normalized(runs, ranges, metric)
    everything = np.concatenate([[0, 1], *(x for tasks in scores.values() for x in tasks)])
    finite = everything[np.isfinite(everything)]
    levels = np.linspace(finite.min(), finite.max(), 201)
    figure, (axes,) = canvas(ax)
    for (label, tasks), style in zip(scores.items(), line_styles(), strict=False):
        drawn = resampled(tasks, seed=0)
        shares = np.stack([np.heaviside(drawn - x, 0).mean(axis=1) for x in levels], axis=1)
        share = (np.concatenate(tasks)[:, None] > levels).mean(axis=0)
        band(axes, levels, (share, *interval(shares, 0.05)), label, style)
    tidy(axes, "Normalised score τ", "Share of seeds that score above τ")
    seeds = sorted({len(x) for tasks in scores.values() for x in tasks})
    title = f"{len(tasks)} tasks, {' or '.join(map(str, seeds))} seeds each, with 90% intervals"
    axes.set_title(title, fontsize="medium")
    axes.set_ylim(-0.02, 1.02)
    legend(ax or figure, [axes])
    return figure


def draw_intervals(axes: Any, found: xr.Dataset) -> None:
    """Each agent's aggregate IQM, in the colour that its curves have."""
    rows = zip(
        *(found[name].values for name in ("iqm", "low", "high")), line_styles(), strict=False
    )
    for row, (middle, low, high, style) in enumerate(rows):
        axes.plot([low, high], [row, row], color=style["color"], linewidth=6, alpha=0.4)
        axes.plot(middle, row, "o", color=style["color"])
    axes.set_yticks(range(found.sizes["agent"]), map(plain, found["agent"].values))
    axes.set_ylim(found.sizes["agent"] - 0.5, -0.5)
    tidy(axes, "IQM of normalised scores", "")
    axes.set_title("All tasks", fontsize="medium")
