"""navix."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import navix
from jax import Array

from fiac_envs import checks
from fiac_envs.env import State
from fiac_envs.spaces import Discrete, Value
from fiac_envs.suites.bridge import NO_LIMIT, Bridge

_rgb = jax.jit(navix.observations.rgb)
_FUNCTIONS = {
    "observation_fn": navix.observations,
    "reward_fn": navix.rewards,
    "termination_fn": navix.terminations,
    "transitions_fn": navix.transitions,
}


class Suite(Bridge):
    """A state is navix's `Timestep`."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.action_space, self.time_limit = Discrete(len(env.action_set)), env.max_steps

    @staticmethod
    def names() -> list[str]:
        return list(navix.registry())

    @staticmethod
    def keywords(name: str) -> tuple[str, ...]:
        return (*_FUNCTIONS, "max_steps", "action_set", "observation_space")

    @classmethod
    def load(cls, name: str, **settings: Any) -> Self:
        """One of navix's own functions may be given by its name, which a save can hold."""
        for keyword, module in _FUNCTIONS.items():
            if isinstance(word := settings.get(keyword), str):
                own = [k for k, x in vars(module).items() if _is_from(module, x)]
                settings[keyword] = getattr(module, checks.known(keyword, word, own))
        return cls(navix.make(name, **settings))

    def first(self, key: Array) -> State:
        return self.env.reset(key)

    def observe(self, state: State) -> Value:
        return state.observation

    def render(self, state: State) -> Any:
        return _rgb(state.state)

    def step(self, key: Array, state: State, action: Array) -> tuple[State, Any, Any, Any]:
        # With a constant here, the compiler drops the reset that navix's step holds.
        going_on = state.replace(step_type=jnp.zeros((), state.step_type.dtype))
        state = self.env.replace(max_steps=self.time_limit or NO_LIMIT).step(going_on, action)
        info = {name: x for name, x in state.info.items() if name != "return"}
        return state, state.reward, state.is_termination(), info


def _is_from(module: Any, value: Any) -> bool:
    return getattr(value, "__module__", None) == module.__name__
