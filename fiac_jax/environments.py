"""The public names that come from `fiac_envs`."""

from fiac_envs.checks import InputError
from fiac_envs.exact import evaluate_exact
from fiac_envs.finite import FiniteMDP
from fiac_envs.make import make_env

__all__ = ["FiniteMDP", "InputError", "evaluate_exact", "make_env"]
