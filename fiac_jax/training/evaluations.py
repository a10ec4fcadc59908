"""Greedy episodes at each log point, and the best policy that they have found."""

from typing import Any, NamedTuple

import jax
import numpy as np

from fiac_jax.algorithms.model import Model
from fiac_jax.core.arrays import Tree
from fiac_jax.results.metrics import EVAL, INFO

# Far from the few streams that a seed's key is split into for training.
_STREAM = 2**31


class Best(NamedTuple):
    """For each member, its policy at the latest log point with its highest `eval_return`."""

    score: np.ndarray  # [members] float32: −inf if it has had none
    model: Model  # [members, ...]

    def updated(self, score: np.ndarray, model: Model) -> "Best":
        score = score.astype(np.float32)
        is_better = score >= self.score  # False for NaN

        def pick(new: np.ndarray, old: np.ndarray) -> np.ndarray:
            return np.where(is_better.reshape(-1, *[1] * (new.ndim - 1)), new, old)

        return jax.tree.map(pick, Best(score, model), self)


def best_shapes(model: Model) -> Best:
    score: Any = jax.ShapeDtypeStruct((), np.float32)
    return Best(score, model.for_acting())


@jax.jit
def keys_at(seeds: Any, updates: Any) -> Any:
    """Each member's key for one log point. It follows from nothing that training draws."""

    def key_of(seed: Any) -> Any:
        stream = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), np.uint32(_STREAM))
        return jax.random.fold_in(stream, updates)

    return jax.vmap(key_of)(seeds)


def as_metrics(episodes: Tree) -> dict[str, np.ndarray]:
    """Means over `[members, episodes]`. A number in `info` may be missing from some."""
    names = {"episode_return": "return", "episode_length": "length"}
    with np.errstate(invalid="ignore"):
        return {
            EVAL + names.get(name, name): np.nansum(x, 1, np.float64) / (~np.isnan(x)).sum(axis=1)
            for name, x in episodes.items()
            if name in names or name.startswith(INFO)
        }
