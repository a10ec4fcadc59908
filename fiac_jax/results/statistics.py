"""Statistics over seeds."""

from typing import Any

import numpy as np
import xarray as xr

from fiac_envs import checks
from fiac_envs.checks import InputError

RESAMPLES = 2000


def iqm(values: xr.DataArray, confidence: float = 0.9, seed: int = 0) -> xr.Dataset:
    """The interquartile mean over `seed`, with a seeded percentile-bootstrap interval.

    Returns `iqm`, `low`, `high`, `n` and `diverged` over the other dimensions. A NaN (no episode
    ended) is left out of `n`. A diverged seed, which reads ±inf, ranks last and is counted in both
    `n` and `diverged`. One seed has no interval, so its `low` and `high` are NaN.
    """
    tail = tail_of(confidence)
    estimates = xr.apply_ufunc(
        _iqm_along_last_axis,
        _over_seeds(values),
        input_core_dims=[["seed"]],
        output_core_dims=[[], [], []],
        kwargs={"tail": tail, "seed": seed},
    )
    counts = {"n": values.notnull().sum("seed"), "diverged": (abs(values) == np.inf).sum("seed")}
    return xr.Dataset(dict(zip(("iqm", "low", "high"), estimates, strict=True)) | counts)


def probability_of_improvement(
    values: xr.DataArray, others: xr.DataArray, confidence: float = 0.9, seed: int = 0
) -> xr.Dataset:
    """The chance that a seed of `values` scores above an independent seed of `others`.

    Ties count a half, and NaNs are left out. Returns `probability` and its seeded bootstrap
    interval, `low` and `high`, over the other dimensions.
    """
    estimates = xr.apply_ufunc(
        _improvement,
        _over_seeds(values),
        _over_seeds(others).rename(seed="other"),
        input_core_dims=[["seed"], ["other"]],
        output_core_dims=[[], [], []],
        kwargs={"tail": tail_of(confidence), "seed": seed},
        vectorize=True,
        join="inner",
    )
    return xr.Dataset(dict(zip(("probability", "low", "high"), estimates, strict=True)))


def _over_seeds(values: Any) -> xr.DataArray:
    if not isinstance(values, xr.DataArray) or "seed" not in values.dims:
        raise InputError('pass one metric with a seed dimension, such as run.metrics["entropy"]')
    return values


def tail_of(confidence: float) -> float:
    return (1 - checks.number("confidence", confidence, 0, 1)) / 2


def _iqm_along_last_axis(values: np.ndarray, tail: float, seed: int) -> tuple[np.ndarray, ...]:
    ranked = np.sort(values.reshape(-1, values.shape[-1]))  # NaNs sort last
    present = (~np.isnan(ranked)).sum(axis=-1)
    result = np.full((3, len(ranked)), np.nan)
    for n in np.unique(present[present > 0]):
        # The IQM of a resample is a weighted sum of the ranked values, so that one matrix product
        # resamples every point.
        drawn = np.random.default_rng(seed).integers(n, size=(RESAMPLES, n))
        middle = np.sort([np.arange(n), *drawn])[:, n // 4 : n - n // 4]
        cell = middle + n * np.arange(len(middle))[:, None]
        weights = np.bincount(cell.ravel(), minlength=n * len(middle)).reshape(-1, n)
        sample = ranked[present == n, :n].T
        means = (weights / middle.shape[1]) @ np.where(np.isinf(sample), 0, sample)
        for worst in np.unique(sample[np.isinf(sample)]):
            means[weights @ (sample == worst).astype(float) > 0] = worst
        result[0, present == n] = means[0]
        if n > 1:
            result[1:, present == n] = interval(means[1:], tail)
    return tuple(result.reshape(3, *values.shape[:-1]))


def improvement(
    ours: list[np.ndarray], theirs: list[np.ndarray], tail: float, seed: int
) -> tuple[float, ...]:
    """The mean over tasks of the chance that a seed of ours wins, and its stratified interval."""
    rng, estimates = np.random.default_rng(seed), []
    for x, y in zip(ours, theirs, strict=True):
        wins = (x[:, None] > y) + 0.5 * (x[:, None] == y)
        x_weights, y_weights = (rng.multinomial(n, [1 / n] * n, RESAMPLES) / n for n in wins.shape)
        estimates.append([wins.mean(), *((x_weights @ wins) * y_weights).sum(axis=-1)])
    chance, *resampled = np.mean(estimates, axis=0)
    has_spread = min(max(map(len, side)) for side in (ours, theirs)) > 1
    return chance, *(np.quantile(resampled, [tail, 1 - tail]) if has_spread else [np.nan] * 2)


def interval(resampled: np.ndarray, tail: float) -> np.ndarray:
    """`[2, ...]`, over the first axis. Interpolating would make NaN of a diverged seed's −inf."""
    return np.quantile(resampled, [tail, 1 - tail], 0, method="nearest")


def _improvement(x: np.ndarray, y: np.ndarray, tail: float, seed: int) -> tuple[float, ...]:
    x, y = x[~np.isnan(x)], y[~np.isnan(y)]
    return improvement([x], [y], tail, seed) if len(x) and len(y) else (np.nan,) * 3
