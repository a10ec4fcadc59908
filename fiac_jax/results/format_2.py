"""The migration from saves of format 2, whose agents learned in the task's own units."""

import re
from typing import Any

import numpy as np

from fiac_jax.results.format_1 import Arrays

_AS_IT_WAS = {"normalize_returns": False, "normalize_actions": False, "critic_rate_ratio": 1.0}


def migrate(kind: str, settings: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """The settings and the arrays of a run or a policy, in format 3."""
    # The normaliser used to add this to the variance itself.
    floored = {
        name: array + np.float32(1e-8)
        for name, array in arrays.items()
        if re.fullmatch(r"(group\d+\.model\.)?normalizer\.variance", name)
    }
    if kind == "policy":
        return settings | {"normalize_actions": False}, arrays | floored
    job = settings["job"]
    return settings | {"job": job | {"agent": job["agent"] | _AS_IT_WAS}}, arrays | floored
