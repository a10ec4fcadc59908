"""What environments on the host give back."""

from typing import Any, NamedTuple

import numpy as np


class Seen(NamedTuple):
    """What an agent acts on."""

    obs: Any
    mask: Any  # None if every action is always allowed


class Step(NamedTuple):
    """One step of `N` environments."""

    seen: Seen  # [N, ...]: after the reset, where an episode ended
    reward: np.ndarray  # [N]
    terminated: np.ndarray  # [N] bool
    truncated: np.ndarray  # [N] bool


class Ending(NamedTuple):
    """The last step of an episode."""

    obs: Any
    info: dict[str, float]
