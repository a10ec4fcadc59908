"""An agent's score term against the exact policy gradient."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_SIGN_FLIPS = 9999
_SIGNIFICANCE = 1e-3


class Estimate(NamedTuple):
    value: float
    standard_error: float

    def __str__(self) -> str:
        return f"{self.value:.3g} ± {self.standard_error:.2g}"


class ExactGradients(NamedTuple):
    """Each is `[parameters]`. From one to the next, one source of bias is added."""

    target: np.ndarray  # the policy gradient for the agent's horizon
    cut_off: np.ndarray  # without the steps after the time limit
    undiscounted: np.ndarray  # and without γᵗ, if the agent drops it
    rare: np.ndarray  # the part of the last that comes from actions too rare to sample


@dataclass(frozen=True)
class GradientAudit:
    """The score term of one episode, in the actor's parameters, against the exact gradient.

    The bias is the sum of three vectors. Their squared norms need not add up to its own.
    """

    squared_norm: float  # of the exact gradient
    squared_bias: Estimate  # from all three sources
    time_limit_squared_bias: float
    discount_squared_bias: float  # from dropping γᵗ
    critic_squared_bias: Estimate  # the rest: from the critic, its baseline or the reward model
    variance: Estimate  # of one episode's term, summed over the parameters
    cosine: Estimate  # of the sample mean with the exact gradient; noise pulls it towards 0
    signal_to_noise: Estimate  # the squared norm of the mean, over the variance
    p_value: float  # of the critic's bias, if there were none
    finding: str  # "biased", "no bias found" or "inconclusive", about the critic's part

    @property
    def critic_is_biased(self) -> bool:
        return self.finding == "biased"


def audit_gradient(samples: np.ndarray, episodes: int, exact: ExactGradients) -> GradientAudit:
    """Compare `[batches, parameters]` means, of `episodes` episodes each, with `exact`."""
    count = len(samples)
    # Everything follows from the inner products of the batches' errors and of three exact vectors.
    reference = exact.undiscounted
    vectors = np.vstack([samples - reference, reference - exact.target, reference, exact.target])
    gram = vectors @ vectors.T
    errors, squared_norm = gram[:count, :count], gram[-1, -1]

    def statistics(kept: np.ndarray) -> np.ndarray:
        n, products = len(kept), errors[np.ix_(kept, kept)]
        # The inner product of the errors of two independent halves, averaged over all halvings.
        critic = (products.sum() - np.trace(products)) / (n * (n - 1))
        along = gram[kept, count:].mean(axis=0)
        total, signal = critic + 2 * along[:2] + np.diag(gram)[count:-1]
        variance = episodes * (np.trace(products) / n - critic)
        mean_length = np.sqrt(max(signal + variance / (episodes * n), 0))
        with np.errstate(invalid="ignore", divide="ignore"):
            cosine = (along[2] + gram[-2, -1]) / (mean_length * np.sqrt(squared_norm))
            return np.array([total, critic, variance, cosine, signal / variance])

    everything = np.arange(count)
    jackknife = np.stack([statistics(np.delete(everything, i)) for i in everything])
    with np.errstate(invalid="ignore"):
        standard_errors = np.sqrt((count - 1) * jackknife.var(axis=0))
    total, critic, variance, cosine, ratio = map(
        Estimate, statistics(everything).tolist(), standard_errors.tolist()
    )
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_SIGN_FLIPS, count))
    p_value = (1 + (((signs @ errors) * signs).sum(axis=-1) >= errors.sum()).sum()) / (
        1 + _SIGN_FLIPS
    )
    rounding = 1e-9 * (gram[-2, -2] + variance.value)
    if p_value > _SIGNIFICANCE or critic.value <= rounding:
        finding = "no bias found"
    elif critic.value <= 4 * exact.rare @ exact.rare or critic.value < 1.5 * critic.standard_error:
        finding = "inconclusive"
    else:
        finding = "biased"
    return GradientAudit(
        squared_norm=float(squared_norm),
        squared_bias=total,
        time_limit_squared_bias=float(np.sum((exact.cut_off - exact.target) ** 2)),
        discount_squared_bias=float(np.sum((reference - exact.cut_off) ** 2)),
        critic_squared_bias=critic,
        variance=variance,
        cosine=cosine,
        signal_to_noise=ratio,
        p_value=float(p_value),
        finding=finding,
    )
