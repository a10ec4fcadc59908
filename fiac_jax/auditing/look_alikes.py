"""Finding, for a state, other visits at which the critic saw the same thing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

_NEIGHBOURS = 32
_NEAR = 0.1  # standard deviations for each entry
_FEW_ENTRIES = 8  # With more, one entry can matter and yet hardly move the distance.
_SAME = 1e-4


class Visits(NamedTuple):
    """Steps drawn from a batch of episodes."""

    looks: np.ndarray  # [steps, size]
    estimate: np.ndarray  # [steps]: the critic's
    returns: np.ndarray  # [steps]


def at_look_alikes(looks: np.ndarray, visits: Sequence[Visits]) -> np.ndarray:
    """For `[batches, states, size]`, the mean estimate and the mean return at like visits.

    The two come from different visits, and from other episodes than the state's own, so that no
    noise is shared. They are `[2, batches, states]`, and NaN where there are no such visits.
    """
    rng, found = np.random.default_rng(0), np.full((2, *looks.shape[:2]), np.nan)
    size = looks.shape[-1]
    reach = (_NEAR if size <= _FEW_ENTRIES else _SAME) * size**0.5
    for half in (0, 1):
        others, *values = map(np.concatenate, zip(*visits[1 - half :: 2], strict=True))
        unit = np.where(np.ptp(others, axis=0) > 0, others.std(axis=0, dtype=float), 1)
        # A tiny random entry makes each state pick its own few among equal observations.
        points, asked = (
            np.concatenate([x / unit, rng.uniform(0, _SAME / 2, (*x.shape[:-1], 1))], axis=-1)
            for x in (others, looks[half::2])
        )
        distance, index = KDTree(points).query(asked, _NEIGHBOURS, distance_upper_bound=reach)
        for turn, of_visits in enumerate(values):
            is_near = np.isfinite(distance[..., turn::2])
            near = of_visits[np.where(is_near, index[..., turn::2], 0)]
            with np.errstate(invalid="ignore"):
                found[turn, half::2] = near.sum(axis=-1, where=is_near) / is_near.sum(axis=-1)
    return found
