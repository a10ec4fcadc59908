"""Statistics over several tasks, after Agarwal et al. (2021), *Deep Reinforcement Learning at the
Edge of the Statistical Precipice*."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from scipy.stats import trim_mean

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.results.metrics import LOWER_IS_BETTER
from fiac_jax.results.run import Run, shared_metric
from fiac_jax.results.statistics import RESAMPLES, improvement, interval, tail_of

Results = Mapping[str, Mapping[str, Any]]  # by agent and task: a run, or each seed's score
Ranges = Mapping[str, tuple[float, float]]
Scores = dict[str, list[np.ndarray]]  # by agent: `[seeds]` for each task


def aggregate(
    runs: Results,
    ranges: Ranges | None = None,
    metric: str | None = None,
    confidence: float = 0.9,
    seed: int = 0,
) -> xr.Dataset:
    """Compare agents over several tasks, with a bootstrap that resamples the seeds of each task.

    Args:
        runs: for each agent and then each task, a `Run` with no grid, or each seed's score.
        ranges: for each task, the two scores that become 0 and 1. By default they are the worst
            and the best of any seed, which makes each agent's figures depend on its rivals.
        metric: as in `Run.final`.
        confidence, seed: of the percentile intervals.

    Returns:
        Over `agent`: `iqm`, of all its normalised scores together, with `low` and `high`; their
        number `n`; and how many `diverged`, which rank last. Over `agent` and `other`:
        `probability`, the mean over tasks of the chance that a seed of the one beats a seed of the
        other, with `probability_low` and `probability_high`.

    Example:
        >>> import fiac_jax as fj
        >>> scores = {"new": {"a": [3, 4], "b": [50, 70]}, "old": {"a": [1, 2], "b": [40, 60]}}
        >>> found = fj.aggregate(scores, {"a": (0, 5), "b": (0, 100)})
        >>> found["iqm"].values, float(found["probability"].sel(agent="new", other="old"))
        (array([0.65, 0.4 ]), 0.875)
    """
    scores, tail = normalized(runs, ranges, metric), tail_of(confidence)
    pooled = [np.concatenate(tasks) for tasks in scores.values()]
    iqms = [
        (trim_mean(all_seeds, 0.25), *interval(trim_mean(resampled(tasks, seed), 0.25, 1), tail))
        for all_seeds, tasks in zip(pooled, scores.values(), strict=True)
    ]
    chances = [[improvement(x, y, tail, seed) for y in scores.values()] for x in scores.values()]
    by_agent = dict(zip(("iqm", "low", "high"), np.transpose(iqms), strict=True))
    by_agent |= {"n": [*map(len, pooled)], "diverged": [np.isinf(x).sum() for x in pooled]}
    names = ("probability", "probability_low", "probability_high")
    by_pair = zip(names, np.moveaxis(np.array(chances), -1, 0), strict=True)
    return xr.Dataset(
        {name: ("agent", x) for name, x in by_agent.items()}
        | {name: (("agent", "other"), x) for name, x in by_pair},
        {"agent": list(scores), "other": list(scores)},
    )


def resampled(tasks: list[np.ndarray], seed: int) -> np.ndarray:
    """`[resamples, seeds of all tasks]`. With one seed a task there is no spread to find: NaN."""
    rng = np.random.default_rng(seed)
    drawn = np.concatenate([rng.choice(x, (RESAMPLES, len(x))) for x in tasks], axis=1)
    return drawn if drawn.shape[1] > len(tasks) else drawn * np.nan


def normalized(runs: Results, ranges: Ranges | None, metric: str | None) -> Scores:
    if not (
        isinstance(runs, Mapping)
        and runs
        and all(isinstance(x, Mapping) and x for x in runs.values())
    ):
        raise InputError('pass runs by agent and then by task, as in {"PPO": {"CartPole": run}}')
    scores: Scores = {agent: [] for agent in runs}
    for task in dict.fromkeys(task for by_task in runs.values() for task in by_task):
        for agent in (agent for agent in runs if task not in runs[agent]):
            raise InputError(f"{agent} has no result on {task}, and every agent needs every task")
        given = {agent: runs[agent][task] for agent in runs}
        trained = [x for x in given.values() if isinstance(x, Run)]
        name = shared_metric(trained, metric) if trained else None
        raw = {agent: _seeds(f"{agent} on {task}", x, name) for agent, x in given.items()}
        low, high = observed_range([*raw.values()]) if ranges is None else _range(ranges, task)
        if ranges is None and name in LOWER_IS_BETTER:
            low, high = high, low
        for agent, x in raw.items():
            scores[agent].append(np.where(np.isinf(x), -np.inf, (x - low) / (high - low)))
    return scores


def observed_range(scores: list[np.ndarray]) -> tuple[float, float]:
    """The worst and the best finite score. If they are equal, every seed scores 1."""
    finite = np.concatenate([x[np.isfinite(x)] for x in scores])
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0, 0)
    return low if low < high else high - 1, high


def _seeds(label: str, result: Any, metric: str | None) -> np.ndarray:
    final = result.final(metric) if isinstance(result, Run) else result
    if isinstance(final, xr.DataArray) and "seed" in final.dims:
        final = final.squeeze(
            [name for name, size in final.sizes.items() if size == 1 and name != "seed"]
        )
    values = np.asarray(final)
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise InputError(
            f"{label} must be one score for each seed: for a run with a grid, train its best "
            "point on fresh seeds, or pass run.sel(...)"
        )
    if np.isnan(values).all():
        raise InputError(f"{label} has no score: no episode ended in the last 5% of the run")
    return values[~np.isnan(values)].astype(float)


def _range(ranges: Ranges, task: str) -> tuple[float, float]:
    ends = ranges.get(task) if isinstance(ranges, Mapping) else None
    if ends is None or np.shape(ends) != (2,) or ends[0] == ends[1]:
        raise InputError(f"ranges needs two different scores for {task}, such as (0, 500)")
    low, high = (checks.number(f"the range of {task}", x) for x in ends)
    return low, high
