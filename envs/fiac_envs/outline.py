"""A task that JAX cannot step."""

from typing import Any, NoReturn

from fiac_envs.checks import InputError
from fiac_envs.task import Task


class Outline(Task):
    """Only its spaces and its limit are known, which is enough to build and to load networks."""

    static_fields = (*Task.static_fields, "refusal")
    refusal: str = "this environment does not run in JAX"

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError(self.refusal)

    reset = observe = draw = transition = refuse
