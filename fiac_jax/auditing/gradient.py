"""An agent's score term against the true policy gradient."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fiac_jax.auditing.estimates import Estimate, jackknife

_SIGN_FLIPS = 9999
_SIGNIFICANCE = 1e-3


class TrueGradients(NamedTuple):
    """From one to the next, one source of bias is added.

    Each is `[parameters]` if it is exact, or else `[batches, parameters]` of unbiased samples.
    """

    target: np.ndarray  # the policy gradient for the agent's horizon
    cut_off: np.ndarray  # without the steps after the time limit
    undiscounted: np.ndarray  # and without γᵗ, if the agent drops it
    rare: np.ndarray  # [parameters]: the part of the last from actions too rare to sample


@dataclass(frozen=True)
class GradientAudit:
    """The score term of one episode, in the actor's parameters, against the true gradient.

    The bias is the sum of three vectors. Their squared norms need not add up to its own.
    """

    squared_norm: float  # of the true gradient
    squared_bias: Estimate  # from all three sources
    time_limit_squared_bias: float
    discount_squared_bias: float  # from dropping γᵗ
    critic_squared_bias: Estimate  # the rest: from the critic, its baseline or the reward model
    variance: Estimate  # of one episode's term, summed over the parameters
    cosine: Estimate  # of the sample mean with the true gradient; noise pulls it towards 0
    signal_to_noise: Estimate  # the squared norm of the mean, over the variance
    p_value: float  # of the critic's bias, if there were none
    finding: str  # "biased", "no bias found" or "inconclusive", about the critic's part
    standard_errors: dict[str, float]  # of the three plain numbers; 0 where they are exact

    @property
    def critic_is_biased(self) -> bool:
        return self.finding == "biased"

    def estimate(self, name: str) -> Estimate:
        """One of the plain numbers with its standard error."""
        return Estimate(getattr(self, name), self.standard_errors[name])


def audit_gradient(samples: np.ndarray, episodes: int, true: TrueGradients) -> GradientAudit:
    """Compare `[batches, parameters]` means, of `episodes` episodes each, with `true`."""
    count = len(samples)

    def products(first: np.ndarray, second: np.ndarray | None = None) -> np.ndarray:
        """`[batches, batches]`: everything follows from such inner products."""
        pair = (np.atleast_2d(np.float64(x)) for x in (first, first if second is None else second))
        return np.broadcast_to(next(pair) @ next(pair).T, (count, count))

    errors = products(samples - true.undiscounted)
    spread = products(samples - samples.mean(axis=0))
    grams = [
        products(samples - true.target),
        errors,
        products(true.target),
        products(true.cut_off - true.target),
        products(true.undiscounted - true.cut_off),
        products(samples),
        products(samples, true.target),
        spread,
    ]

    def statistics(kept: np.ndarray) -> np.ndarray:
        n, blocks = len(kept), [gram[np.ix_(kept, kept)] for gram in grams]
        # The inner product of the means of two independent halves, averaged over all halvings.
        *squares, signal, along, shared = ((x.sum() - x.trace()) / (n * (n - 1)) for x in blocks)
        variance = episodes * (blocks[-1].trace() / n - shared)
        mean_length = np.sqrt(max(signal + variance / (episodes * n), 0))
        cosine = np.clip(along / (mean_length * np.sqrt(squares[2])), -1, 1)
        return np.array([*squares, variance, cosine, signal / variance])

    total, critic, norm, limit, discount, variance, cosine, ratio = jackknife(statistics, count)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_SIGN_FLIPS, count))
    as_large = (((signs @ errors) * signs).sum(axis=-1) >= errors.sum()).sum()
    p_value = (1 + as_large) / (1 + _SIGN_FLIPS)
    rounding = 1e-9 * (products(true.undiscounted).diagonal().mean() + variance.value)
    if p_value > _SIGNIFICANCE or critic.value <= rounding:
        finding = "no bias found"
    elif critic.value <= 4 * true.rare @ true.rare or critic.value < 1.5 * critic.standard_error:
        finding = "inconclusive"
    else:
        finding = "biased"
    plain = {
        "squared_norm": norm,
        "time_limit_squared_bias": limit,
        "discount_squared_bias": discount,
    }
    is_exact = true.target.ndim == 1
    return GradientAudit(
        **{name: x.value for name, x in plain.items()},
        squared_bias=total,
        critic_squared_bias=critic,
        variance=variance,
        cosine=cosine,
        signal_to_noise=ratio,
        p_value=float(p_value),
        finding=finding,
        standard_errors={k: 0.0 if is_exact else x.standard_error for k, x in plain.items()},
    )
