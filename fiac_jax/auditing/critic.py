"""The critic against the exact value function."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class CriticAudit:
    """Root-mean-square gaps, weighted by how often episodes visit each state (and action).

    The critic aims at the value with no horizon, or for an episodic agent the value up to its
    horizon. `total_gap` is against the other of the two: it mixes `error` and `horizon_gap`.
    """

    kind: str  # "V", or "Q" for a critic that sees the action; F enters by its mean given s and a
    error: float  # the critic against the value that it aims at
    mean_error: float  # the same gap, signed: positive if the critic is too optimistic
    horizon_gap: float  # the value with no horizon against the value that an episode has left
    total_gap: float
    scale: float  # the size of the value that it aims at
    coverage: float  # the share of all visits that goes to cells that were sampled
    estimate: np.ndarray  # [states, actions or 1], NaN where never sampled
    exact: np.ndarray  # [states, actions or 1]
    weight: np.ndarray  # [states, actions or 1]


def audit_critic(
    predicted: np.ndarray,
    visits: np.ndarray,
    expected_visits: np.ndarray,
    aim: np.ndarray,
    other: np.ndarray,
    probs: np.ndarray,
) -> CriticAudit:
    """Compare batches of summed predictions with the exact `[states, actions]` values."""
    kind, weight = "Q", expected_visits[:, None] * probs
    if predicted.shape[-1] == 1:
        kind, weight = "V", expected_visits[:, None]
        aim, other = ((probs * q).sum(axis=-1, keepdims=True) for q in (aim, other))
    with np.errstate(invalid="ignore"):
        estimate, *halves = (
            predicted[part].sum(axis=0) / visits[part].sum(axis=0)
            for part in (slice(None), slice(0, None, 2), slice(1, None, 2))
        )
    sampled = ~np.isnan(halves).any(axis=0)

    def mean(cells: np.ndarray) -> float:
        return float(np.average(cells[sampled], weights=weight[sampled]))

    def gap(exact: np.ndarray) -> float:
        # Independent halves, so that the sampling noise in a mean of F does not count as error.
        return max(mean((halves[0] - exact) * (halves[1] - exact)), 0) ** 0.5

    return CriticAudit(
        kind=kind,
        error=gap(aim),
        mean_error=mean(estimate - aim),
        horizon_gap=mean((aim - other) ** 2) ** 0.5,
        total_gap=gap(other),
        scale=mean(aim**2) ** 0.5,
        coverage=float(weight[sampled].sum() / weight.sum()),
        estimate=estimate,
        exact=aim,
        weight=weight / weight.sum(),
    )
