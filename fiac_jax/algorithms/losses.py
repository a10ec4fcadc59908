"""The actor's losses.

An actor loss takes the current policy's distribution at each step of a `Batch`, and that batch. It
returns the loss of each step, `[T, N]`, and a dict of metrics to log. The library averages them,
and adds the entropy bonus.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.core.settings import setting
from fiac_jax.core.trajectory import Batch
from fiac_jax.networks.distributions import Distribution

Metrics = dict[str, Array]
ActorLoss = Callable[[Distribution, Batch], tuple[Array, Metrics]]


class PolicyGradientLoss(struct.PyTreeNode):
    """`−advantage · log π(a|s)`, whose gradient estimates the policy gradient."""

    def __call__(self, distribution: Distribution, batch: Batch) -> tuple[Array, Metrics]:
        return -batch.advantage * distribution.log_prob(batch.action), {}


class PPOLoss(struct.PyTreeNode):
    """`−min(ratio · advantage, clip(ratio) · advantage)` (Schulman et al., 2017)."""

    clip: float = setting(0.2, checks.positive, "How far the probability ratio may move from 1.")

    def __call__(self, distribution: Distribution, batch: Batch) -> tuple[Array, Metrics]:
        log_ratio = distribution.log_prob(batch.action) - batch.log_prob
        ratio = jnp.exp(log_ratio)
        clipped = jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
        metrics = {"approx_kl": ratio - 1 - log_ratio, "clip_fraction": clipped != ratio}
        return -jnp.minimum(ratio * batch.advantage, clipped * batch.advantage), metrics


def averaged(source: str, result: Any, batch: Batch) -> tuple[Array, Metrics]:
    """The means of what a loss returned. A single number is taken as a mean already."""
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(metrics, dict) or not all(isinstance(name, str) for name in metrics):
        raise InputError(f"{source} must return (loss, metrics), with metrics a dict by name")

    def mean(name: str, values: Any, divisor: Any = 1) -> Array:
        shape = getattr(values, "shape", () if isinstance(values, int | float) else None)
        if shape not in ((), batch.reward.shape):
            raise InputError(
                f"{source} must give {name} as one number or one for each step, "
                f"{batch.reward.shape}, not as {type(values).__name__ if shape is None else shape}"
            )
        return batch.mean(jnp.float32(values)) / divisor if shape else jnp.float32(values)

    # A metric is a true mean over the live steps. Only a loss needs `Batch.mean`'s fixed divisor.
    live_share = jnp.maximum(batch.weight.mean(), 1e-30)
    return mean("its loss", loss), {name: mean(name, x, live_share) for name, x in metrics.items()}
