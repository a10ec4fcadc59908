"""An audit's figure."""

import math
from typing import Any

import numpy as np
from matplotlib.ticker import PercentFormatter

from fiac_jax.auditing.critic import CriticAudit
from fiac_jax.auditing.estimates import Share
from fiac_jax.results.style import COLOURS, Figure, plain, tidy


def figure_of(
    title: str, critic: CriticAudit, of_values: dict[str, Share], of_gradient: dict[str, Share]
) -> Figure:
    figure = Figure(width=11, height=4.6)
    figure.suptitle(plain(title))
    axes = figure.subplot_mosaic("vc;vg")
    values, seen = axes["v"], ~np.isnan(critic.estimate)
    most = 200 if seen.sum() < 200 else 20
    area = 4 + most * critic.weight[seen] / critic.weight.max()
    values.scatter(critic.exact[seen], critic.estimate[seen], area, color=COLOURS[0], alpha=0.5)
    ends = [critic.exact[seen].min(), critic.exact[seen].max()]
    values.plot(ends, ends, color="black", linewidth=1, linestyle="--", label="a perfect critic")
    values.legend(frameon=False)
    values.set_title("Larger points are visited more", fontsize="medium")
    is_sampled = critic.standard_errors["scale"] > 0
    true = f"True {critic.kind}" + ", as the noisy mean of a few returns" * is_sampled
    tidy(values, true, "The critic's estimate")
    _bars(axes["c"], of_values, COLOURS[0], "Share of the true values' size")
    _bars(axes["g"], of_gradient, COLOURS[1], "Share of the true gradient's norm")
    return figure


def _bars(axes: Any, shares: dict[str, Share], colour: str, label: str) -> None:
    """A share that has only a lower bound is drawn at that bound."""
    bounded = (Share(x.low, x.low, x.low) if math.isnan(x.value) else x for x in shares.values())
    low, value, high = np.nan_to_num(np.array(list(bounded)), posinf=0).T
    axes.barh(list(shares), value, xerr=[value - low, high - value], color=colour)
    for row, (share, end) in enumerate(zip(shares.values(), high, strict=True)):
        axes.annotate(str(share), (end, row), (5, 0), textcoords="offset points", va="center")
    axes.set_xlim(0, 1.7 * max(high.max(), 0.1))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.locator_params(axis="x", nbins=5)
    axes.invert_yaxis()
    tidy(axes, label, "")
