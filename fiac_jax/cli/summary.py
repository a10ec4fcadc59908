"""What `compare` and `train` report about their runs."""

from typing import Any

import numpy as np
import pandas as pd

from fiac_envs.finite.exact import require_finite, share_of_optimum
from fiac_jax.cli.output import Output, cell, show_table
from fiac_jax.results.plots import (
    MAX_CURVES,
    plot_curves,
    plot_sensitivity,
    task_label,
)
from fiac_jax.results.run import Run, grid_points
from fiac_jax.results.statistics import iqm


def report(runs: dict[str, Run], output: Output) -> None:
    """Write the final scores, the curves and the figures, and then print the scores."""
    first = next(iter(runs.values()))
    # A grid over γ that was saved in format 1 has no one discount.
    metric = first.metric(None if first.score_gamma is not None else "episode_return")
    rows = [
        _row(label, run, point, str(metric.name))
        for label, run in runs.items()
        for point in grid_points(run.grid)
    ]
    output.write_csv("summary.csv", pd.DataFrame(rows))
    curves = {label: run.metrics.to_dataframe() for label, run in runs.items()}
    output.write_csv("curves.csv", pd.concat(curves, names=["agent"]).reset_index())
    if len(rows) <= MAX_CURVES:
        plot_curves(runs).savefig(output.path("curves.png"))
    if first.grid and all(np.isfinite(run.ranking()).any() for run in runs.values()):
        plot_sensitivity(runs).savefig(output.path("sensitivity.png"))
    show_table(
        f"{task_label(first)}, {len(first.seeds)} seeds: {metric.long_name.lower()} over "
        f"the last 5% of {int(first.metrics['step'][-1]):,} steps",
        ["agent", *first.grid, "IQM", "90% interval", "of optimum", "diverged", "steps/s"],
        (
            [
                *(row[name] for name in ("agent", *first.grid, "iqm")),
                f"{cell(row['low'])} to {cell(row['high'])}" if row["n"] > 1 else None,
                None if pd.isna(row["share_of_optimum"]) else f"{row['share_of_optimum']:z.1%}",
                row["diverged"],
                f"{row['steps_per_second']:,}",
            ]
            for row in rows
        ),
    )
    output.finish()


def _row(label: str, run: Run, point: dict[str, Any], metric: str) -> dict[str, Any]:
    scores = {str(name): x.item() for name, x in iqm(run.final(metric).sel(point)).items()}
    share = None
    if metric == "exact_return":
        agent, env, _ = run.member(run.seeds[0], **point)
        share = share_of_optimum(require_finite(env, metric), scores["iqm"], agent.reported_gamma)
    extras = {
        "share_of_optimum": share,
        "steps_per_second": round(run.steps_per_second),
        "score_gamma": run.score_gamma,
    }
    return {"agent": label, **point, "metric": metric, **scores, **extras}
