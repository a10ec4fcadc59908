"""From the sums that the compiled program reports to one log point's metrics."""

import itertools
from concurrent.futures import Executor
from typing import Any

import numpy as np

from fiac_envs.finite.exact import start_values
from fiac_jax.algorithms.update import Info, Moments
from fiac_jax.results.metrics import INFO
from fiac_jax.results.run import Point

_STATES_PER_SOLVE = 4096


def measure(total: Info, finite: np.ndarray, updates: int) -> dict[str, np.ndarray]:
    """Each metric `[members]`, from the sum of `Info` over `updates` updates."""
    with np.errstate(invalid="ignore", divide="ignore"):
        metrics = {
            "episode_return": total.episode_return / total.episodes,
            "discounted_return": total.discounted_return / total.episodes,
            "episode_length": total.episode_length / total.episodes,
            "episodes": total.episodes.round(),
            "critic_loss": total.critic_loss / total.live_steps,
            "entropy": total.entropy / total.live_steps,
            "explained_variance": _explained_variance(total.moments, total.live_steps),
            "grad_norm": total.grad_norm / updates,
            "live_steps": total.live_steps.round(),
            "diverged": ~(finite & np.isfinite(np.array(total[:-3])).all(axis=0)),
            **{name: values / updates for name, values in total.metrics.items()},
            **{f"{INFO}{name}": x / total.episodes for name, x in total.info.items()},
        }
    return {name: np.asarray(values) for name, values in metrics.items()}


def _explained_variance(sums: Moments, count: Any) -> np.ndarray:
    of_returns = sums.returns_squared - sums.returns**2 / count
    of_errors = sums.errors_squared - sums.errors**2 / count
    varies = of_returns > 1e-6 * sums.returns_squared  # Less is only float32's rounding.
    return np.where(varies, 1 - np.maximum(of_errors, 0) / of_returns, np.nan)


def exact_returns(points: list[Point], probs: np.ndarray, pool: Executor) -> np.ndarray:
    """The discounted return of each policy in `[members, states, actions]`, point by point."""
    seeds, per_solve = len(probs) // len(points), max(1, _STATES_PER_SOLVE // probs.shape[1])
    gamma = np.repeat([point.agent.reported_gamma for point in points], seeds)

    def solve(mdp: Any, members: slice) -> np.ndarray:
        policies = probs[members].astype(np.float64)
        is_finite = np.isfinite(policies).all(axis=(1, 2))
        policies[~is_finite] = 1
        policies /= policies.sum(axis=-1, keepdims=True)
        return np.where(is_finite, start_values(mdp, policies, gamma[members]), -np.inf)

    solves, end = [], 0
    for env, alike in itertools.groupby(point.env for point in points):
        start, end = end, end + seeds * len(list(alike))
        firsts = range(start, end, per_solve)
        solves += [pool.submit(solve, env, slice(i, min(i + per_solve, end))) for i in firsts]
    return np.concatenate([task.result() for task in solves])
