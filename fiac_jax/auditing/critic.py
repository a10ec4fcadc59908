"""The critic against the true value function."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fiac_jax.auditing.estimates import Estimate


@dataclass(frozen=True)
class CriticAudit:
    """Root-mean-square gaps, weighted by how often episodes visit each state (and action).

    The critic aims at the value with no horizon, or for an episodic agent the value up to its
    horizon. `total_gap` is against the other of the two: it mixes `error` and `horizon_gap`.
    """

    kind: str  # "V", or "Q" for a critic that sees the action; F enters by its mean given s and a
    error: float  # the critic against the value that it aims at
    look_alike_error: float  # the part that states with one observation force on any critic
    mean_error: float  # the gap of `error`, signed: positive if the critic is too optimistic
    horizon_gap: float  # the value with no horizon against the value that an episode has left
    total_gap: float
    scale: float  # the size of the value that it aims at
    standard_errors: dict[str, float]  # of those six, from a reference that is sampled
    squares: dict[str, Estimate]  # of all but `mean_error`, as they were estimated
    coverage: float  # the share of all visits that goes to cells that were sampled
    # Each is [states, actions or 1], or with no tables [sampled states, 1].
    estimate: np.ndarray  # NaN where never sampled
    exact: np.ndarray  # with no tables, the mean of a few returns
    weight: np.ndarray

    @classmethod
    def of(cls, squares: dict[str, Estimate], mean_error: Estimate, **rest: Any) -> "CriticAudit":
        figures = {name: x.root() for name, x in squares.items()} | {"mean_error": mean_error}
        errors = {name: x.standard_error for name, x in figures.items()}
        values: dict[str, Any] = {name: x.value for name, x in figures.items()}
        return cls(**values, standard_errors=errors, squares=squares, **rest)
