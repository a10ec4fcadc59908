"""Jumanji."""

import copy
import math
import warnings
from typing import Any, Self

import jax.numpy as jnp
import jumanji
import numpy as np
from jax import Array
from jumanji import registration, specs
from jumanji.viewer import MatplotlibViewer

from fiac_envs import checks, pictures
from fiac_envs.checks import InputError
from fiac_envs.env import State
from fiac_envs.spaces import Box, Discrete, MultiDiscrete, Space, Value
from fiac_envs.suites.bridge import NO_LIMIT, Bridge, as_dicts, one_episode


class Suite(Bridge):
    """A state is an observation and Jumanji's own state. The rewards of several agents are summed.

    A mask over combinations of choices, as in Sudoku, makes each combination one `Discrete` action.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(one_episode(env, "_env", lambda _: None))
        self.time_limit = getattr(env, "time_limit", None)
        parts = self.observation_space if isinstance(self.observation_space, dict) else {}
        mask = parts.get("action_mask")
        self.action_space, self._combined = _actions(env.action_spec, mask and mask.shape)
        for name, spec in getattr(env.observation_spec, "_specs", {}).items():
            # These two leave the range that they declare.
            is_wrong = name == "step_count" or (self.name, name) == ("TSP", "position")
            if isinstance(spec, specs.DiscreteArray) and not is_wrong:
                parts[name] = Discrete(spec.num_values)

    @staticmethod
    def names() -> list[str]:
        return sorted(jumanji.registered_environments())

    @staticmethod
    def keywords(name: str) -> tuple[str, ...]:
        return checks.keywords_of(registration.load(registration._REGISTRY[name].entry_point))

    @classmethod
    def load(cls, name: str, **settings: Any) -> Self:
        return cls(jumanji.make(name, **settings))

    @staticmethod
    def needs_files(name: str) -> bool:
        return name.startswith("Sokoban")

    def first(self, key: Array) -> State:
        state, timestep = self.env.reset(key)
        return as_dicts(timestep.observation), state

    def observe(self, state: State) -> Value:
        return state[0]

    def action_mask(self, state: State) -> Any:
        if not (isinstance(state[0], dict) and "action_mask" in state[0]):
            return None
        mask = state[0]["action_mask"].reshape(*self.action_space.shape, -1)
        return (mask | ~mask.any(axis=-1, keepdims=True)).ravel()  # An agent may be stuck or done.

    def render(self, state: State) -> Any:
        env = copy.copy(self.env.unwrapped)
        for name, viewer in vars(env).items():
            if isinstance(viewer, MatplotlibViewer):  # By default it would open a window.
                vars(env)[name] = copy.copy(viewer)
                vars(env)[name]._display = pictures.of_figure
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of no window
            return env.render(state[1])

    def step(self, key: Array, state: State, action: Array) -> tuple[State, Any, Any, Any]:
        if self._combined:
            action = jnp.stack(jnp.unravel_index(action, self._combined))
        action = action.astype(self.env.action_spec.dtype)
        world, timestep = self._limited_to(self.time_limit).step(state[1], action)
        # Jumanji reports a limit as an end, and some rewards depend on the limit. So the step is
        # taken again with none, and the compiler shares the work.
        again = self._limited_to(None).step(state[1], action)[1] if self.time_limit else timestep
        state = as_dicts(timestep.observation), world
        return state, timestep.reward.sum(), again.last(), timestep.extras

    def _limited_to(self, steps: int | None) -> Any:
        def change(layer: Any) -> None:
            if "time_limit" in vars(layer):
                layer.time_limit = steps or NO_LIMIT

        return one_episode(self.env, "_env", change)


def _actions(spec: Any, mask: tuple[int, ...] | None) -> tuple[Space, tuple[int, ...]]:
    """The action space, and the sizes of the choices if each combination of them is one action."""
    if isinstance(spec, specs.DiscreteArray):
        return Discrete(spec.num_values), ()
    if mask is not None and mask[:-1] == spec.shape:
        return MultiDiscrete((mask[-1],) * math.prod(spec.shape)), ()
    if not isinstance(spec, specs.MultiDiscreteArray):
        return Box(spec.minimum, spec.maximum, spec.shape, spec.dtype), ()
    sizes = tuple(np.asarray(spec.num_values).tolist())
    if mask not in (None, sizes):
        raise InputError(f"an action mask of shape {mask} does not fit the choices {sizes}")
    return (Discrete(math.prod(sizes)), sizes) if mask else (MultiDiscrete(sizes), ())
