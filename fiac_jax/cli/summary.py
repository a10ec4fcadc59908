"""What `compare` and `train` report about their runs."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fiac_envs.finite.exact import optimal_return, require_finite, share_of_optimum, uniform_return
from fiac_jax.cli.output import Output, cell, show_table
from fiac_jax.results.aggregate import aggregate, observed_range
from fiac_jax.results.plots import MAX_POINTS, describe, plot_curves, plot_sensitivity, task_label
from fiac_jax.results.points import grid_points, values_in
from fiac_jax.results.profiles import draw_intervals, plot_profiles
from fiac_jax.results.run import Run, shared_metric
from fiac_jax.results.statistics import iqm
from fiac_jax.results.style import canvas, legend

Runs = dict[str, Run]  # by agent


def report(by_task: dict[str, Runs], output: Output) -> None:
    """Write the final scores, the curves and the figures, and then print the scores."""
    rows = {task: _rows(runs) for task, runs in by_task.items()}
    frames = {
        "summary.csv": {task: pd.DataFrame(x).set_index("agent") for task, x in rows.items()},
        "curves.csv": {
            task: pd.concat({k: x.metrics.to_dataframe() for k, x in runs.items()}, names=["agent"])
            for task, runs in by_task.items()
        },
    }
    for name, parts in frames.items():
        whole = pd.concat(parts, names=["env"])
        output.write_csv(name, (whole if len(parts) > 1 else whole.droplevel("env")).reset_index())
    overall = None
    if len(by_task) > 1:
        overall = _write_aggregate(by_task, output)
    else:
        _write_figures(next(iter(by_task.values())), output)
    for task, runs in by_task.items():
        _show_task(runs, rows[task])
    if overall is not None:
        _show_aggregate(overall)
    output.finish()


def _rows(runs: Runs) -> list[dict[str, Any]]:
    metric = shared_metric(runs.values(), None)
    return [_row(k, run, x, metric) for k, run in runs.items() for x in grid_points(run.grid)]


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


def _write_figures(runs: Runs, output: Output) -> None:
    first = next(iter(runs.values()))
    if len(grid_points(first.grid)) <= MAX_POINTS:
        output.write_figure("curves", plot_curves(runs))
    if first.grid and all(np.isfinite(run.ranking()).any() for run in runs.values()):
        output.write_figure("sensitivity", plot_sensitivity(runs))


def _write_aggregate(by_task: dict[str, Runs], output: Output) -> xr.Dataset | None:
    """Each point of a grid competes as an agent. A task with no score for some is left out."""
    scores: dict[str, dict[str, np.ndarray]] = {}
    ranges = {}
    for task, runs in by_task.items():
        metric, first = shared_metric(runs.values(), None), next(iter(runs.values()))
        finals = {
            ", ".join(filter(None, [label, describe(point)])): run.final(metric).sel(point).values
            for label, run in runs.items()
            for point in grid_points(run.grid)
        }
        if not any(np.isnan(x).all() for x in finals.values()):
            ranges[task] = _known_range(first, metric) or observed_range([*finals.values()])
            for label, x in finals.items():
                scores.setdefault(label, {})[task] = x
    found = aggregate(scores, ranges) if scores else None
    figure, panels = canvas(None, len(by_task) + bool(scores), share="", size=(4.4, 3.4))
    if len(grid_points(first.grid)) <= MAX_POINTS:
        for axes, runs in zip(panels, by_task.values(), strict=False):
            plot_curves(runs, ax=axes)
            axes.get_legend().remove()
        legend(figure, panels)
        if found is not None:
            draw_intervals(panels[-1], found)
            output.write_figure("profiles", plot_profiles(scores, ranges))
        output.write_figure("curves", figure)
    if found is not None:
        output.write_csv("aggregate.csv", found.to_dataframe(["agent", "other"]).reset_index())
        output.record["ranges"] = found.attrs["ranges"] = ranges
    return found


def _known_range(run: Run, metric: str) -> tuple[float, float] | None:
    """From the uniform policy to the optimum, if those can be found and all points share them."""
    if metric != "exact_return" or (gamma := run.score_gamma) is None:
        return None
    mdps = (require_finite(run.sel(**point).env, metric) for point in grid_points(run.grid))
    (low, high), *others = {(uniform_return(x, gamma), optimal_return(x, gamma)) for x in mdps}
    return (low, high) if low < high and not others else None


def _show_task(runs: Runs, rows: list[dict[str, Any]]) -> None:
    first = next(iter(runs.values()))
    metric, swept = first.metric(rows[0]["metric"]), values_in(first.grid)
    show_table(
        f"{task_label(first)}, {len(first.seeds)} seeds: {metric.long_name.lower()} over "
        f"the last 5% of {int(first.metrics['step'][-1]):,} steps",
        ["agent", *swept, "IQM", "90% interval", "of optimum", "diverged", "steps/s"],
        (
            [
                *(row[name] for name in ("agent", *swept, "iqm")),
                _interval(row["low"], row["high"]),
                None if pd.isna(row["share_of_optimum"]) else f"{row['share_of_optimum']:z.1%}",
                row["diverged"],
                f"{row['steps_per_second']:,}",
            ]
            for row in rows
        ),
    )


def _show_aggregate(found: xr.Dataset) -> None:
    leader = found["agent"][found["iqm"].argmax("agent")].item()
    rows = found.sel(other=leader).to_dataframe().itertuples()
    ranges = "; ".join(f"{k} from {cell(a)} to {cell(b)}" for k, (a, b) in found.ranges.items())
    show_table(
        f"Together, with scores from 0 to 1: {ranges}",
        ["agent", "IQM", "90% interval", f"P(above {leader})"],
        ([x.Index, x.iqm, _interval(x.low, x.high), x.probability] for x in rows),
    )


def _interval(low: float, high: float) -> str | None:
    return None if np.isnan(low) else f"{cell(low)} to {cell(high)}"
