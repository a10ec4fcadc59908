"""The public names that come from `fiac_envs`."""

from fiac_envs.checks import InputError
from fiac_envs.env import Env
from fiac_envs.finite.exact import evaluate_exact
from fiac_envs.finite.mdp import FiniteMDP
from fiac_envs.make import make_env
from fiac_envs.spaces import Box, Discrete, MultiDiscrete

__all__ = [
    "Box",
    "Discrete",
    "Env",
    "FiniteMDP",
    "InputError",
    "MultiDiscrete",
    "evaluate_exact",
    "make_env",
]
