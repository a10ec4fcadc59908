"""gymnax environments as tasks. Importing this module starts JAX's backend."""

import dataclasses
import functools
import inspect
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces
from gymnax.environments.environment import Environment
from jax import Array

from fiac_envs import checks, pictures
from fiac_envs.adapters import gymnax_checks
from fiac_envs.adapters.foreign import (
    Adapter,
    Held,
    as_action_space,
    check_step,
    fields_of,
    overridden,
    threefry_keys,
)
from fiac_envs.checks import InputError
from fiac_envs.probes import CodeVersion
from fiac_envs.spaces import Box, Discrete, Space, Value, as_space
from fiac_envs.task import Transition

_MEMBERS = ("default_params", "reset", "step", "action_space", "observation_space")
_LIMIT = "max_steps_in_episode"
_BOOKKEEPING = ("discount", "terminated", "truncated", "final_observation")


class GymnaxState(NamedTuple):
    obs: Value
    inner: Any


class GymnaxTask(Adapter):
    """A gymnax environment and its parameters."""

    leaf_fields = (*Adapter.leaf_fields, "params")

    def __init__(self, source: Any, **settings: Any) -> None:
        if not hasattr(Environment, "is_truncated"):
            raise InputError(
                "the installed gymnax has a single `done`, which cannot tell a time limit from an "
                "end; another package, such as stable-gymnax, may have overwritten it. "
                "Run: pip install --force-reinstall --no-deps 'gymnax>=1.1'"
            )
        if "time_limit" in settings:
            if _LIMIT in settings:
                raise InputError(f"give time_limit or {_LIMIT}, not both")
            settings[_LIMIT] = settings.pop("time_limit")
        if isinstance(source, str):
            self.name, (env, own) = source, _construct(source, settings)
        else:
            env, own, self.version = _with_members(source), (), CodeVersion.fresh()
            self.name = getattr(source, "name", "environment")
        self.source, self.settings = Held(env, env), (*own, *fields_of(env.default_params))
        given = {name: value for name, value in settings.items() if name not in own}
        self.params = gymnax_checks.with_derived(overridden(env.default_params, given), given)
        self.time_limit = checks.time_limit(getattr(self.params, _LIMIT, None))
        self.ends_at_limit = gymnax_checks.ends_at_limit(env)
        self.steps_to_reward = gymnax_checks.steps_to_reward(env, self.params)
        self.action_space = as_action_space(_space(self._declared("action_space")))
        self.observation_space = _space(self._declared("observation_space"), self._check_shapes())

    @property
    def has_plain_step(self) -> bool:
        """Whether `step` is just `step_env` and a reset. A wrapper or an override is more."""
        return all(
            getattr(type(self.source.value), method, None) is getattr(Environment, method)
            for method in ("step", "reset")
        )

    def reset(self, key: Array) -> GymnaxState:
        obs, state = self.call("reset", threefry_keys(key, ()), self.params)
        return GymnaxState(self.observation(obs), state)

    def observe(self, state: GymnaxState) -> Value:
        return state.obs

    def observation(self, obs: Any) -> Value:
        return super().observation(_reshaped(self.observation_space, obs))

    def transition(
        self, draws: Any, state: GymnaxState, action: Array, time: Array | int
    ) -> Transition:
        key, restart = draws
        arguments = (key, state.inner, action, self.params)
        if self.has_plain_step:
            obs, inner, reward, terminated, info = self.call("step_env", *arguments)
            truncated = self.call("is_truncated", inner, self.params)
        else:
            onward, inner, reward, terminated, truncated, info = self.call("step", *arguments)
            obs, restart = info["final_observation"], GymnaxState(self.observation(onward), inner)
        successor = GymnaxState(self.observation(obs), inner)
        info = {name: x for name, x in (info or {}).items() if name not in _BOOKKEEPING}
        return Transition(successor, reward, terminated, truncated, restart, info)

    def render(self, state: GymnaxState) -> Any:
        """gymnax has three ways to draw. With none, an observation that is an image will do."""
        from gymnax.visualize import vis_gym

        env, inner = self.source.value, self.for_source(state.inner)
        while hasattr(inner, "env_state"):  # A wrapper keeps the state of what it wraps there.
            inner = inner.env_state
        if hasattr(env, "render"):
            drawn = env.render(inner, self.params)
            artist = drawn[0] if isinstance(drawn, tuple) else drawn
            return pictures.of_figure(artist.figure) if hasattr(artist, "figure") else drawn
        if self.name in vis_gym.SUPPORTED_GYM_ENVS:
            return vis_gym.render_gym_frame(self.name, inner, self.params)
        if self.name.startswith("FrozenLake"):
            return pictures.grid(np.array([*"SFHG"])[np.asarray(env.desc)].tolist(), inner.position)
        return pictures.channels(state.obs) if len(self.observation_space.shape) in (2, 3) else None

    def unlimited(self) -> Self:
        if self.time_limit is None:
            return self
        params = dataclasses.replace(self.params, **{_LIMIT: 2**31 - 1})
        return self.replace(params=params, time_limit=None)

    def check_code(self) -> None:
        given = self.recipe.params if self.recipe else {}
        gymnax_checks.check_read(self, (given.keys() - {_LIMIT}) & set(fields_of(self.params)))
        if self.version:
            gymnax_checks.check_episode_ends(self)

    def _declared(self, member: str) -> Any:
        try:
            return getattr(self.source.value, member)(self.params)
        except NotImplementedError as error:
            raise InputError(f"the environment must implement {member}(params)") from error

    def _check_shapes(self) -> Any:
        """Trace a reset and a step, and return the shapes of an observation."""
        key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
        obs, before = self.shapes("reset", key, self.params)
        method = "step_env" if self.has_plain_step else "step"
        result = self.shapes(method, key, before, self.action_space.zeros(), self.params)
        if method == "step" and (len(result) != 6 or "final_observation" not in result[-1]):
            raise InputError(
                f"{self.name}.step must return (obs, state, reward, terminated, truncated, info), "
                "with the true successor in info['final_observation'], as in gymnax 1.1: "
                "a single `done` cannot tell a time limit from an end"
            )
        if method == "step_env" and len(result) != 5:
            raise InputError(
                f"{self.name}.step_env must return (obs, state, reward, terminated, info)"
            )
        check_step(
            {"obs": obs, "state": before}, {"obs": result[0], "state": result[1]}, *result[2:4]
        )
        if method == "step":
            gymnax_checks.check_final_observation(self.name, obs, result[-1]["final_observation"])
        return obs


def _construct(name: str, settings: dict[str, Any]) -> tuple[Any, tuple[str, ...]]:
    """Build a registered environment, and return it with the keywords of its constructor."""
    default = _make(name)
    accepted = tuple(inspect.signature(type(default)).parameters)
    for keyword in settings:
        checks.known(f"setting of {name}", keyword, [*accepted, *fields_of(default.default_params)])
    mine = {key: value for key, value in settings.items() if key in accepted}
    is_hashable = all(isinstance(value, Hashable) for value in mine.values())
    return (_make if is_hashable else _make.__wrapped__)(name, **mine), accepted


@functools.cache  # Environments compare by identity, so a second copy would recompile.
def _make(name: str, **keywords: Any) -> Any:
    return gymnax.make(name, **keywords)[0]


def _with_members(env: Any) -> Any:
    missing = [member for member in _MEMBERS if not hasattr(env, member)]
    if missing:
        raise InputError(
            f"{checks.short(env)} is not a name, an Env, a function that builds one, or an "
            f"environment of a known suite: as one of gymnax's, it lacks {', '.join(missing)}"
        )
    return env


def _space(space: Any, observed: Any = None) -> Space:
    """Our form of a gymnax space. What is `observed` overrules a Box, which is often wrong."""
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n))
    if isinstance(space, spaces.Dict | spaces.Tuple) and observed is not None:
        parts = space.spaces if isinstance(space, spaces.Dict) else dict(enumerate(space.spaces))
        return as_space("a Dict", {key: _space(x, observed[key]) for key, x in parts.items()})
    if observed is not None:
        shape = observed.shape or (1,)
        if observed.dtype == np.uint8:
            return Box(0, min(np.max(getattr(space, "high", 255)), 255), shape, np.uint8)
        return Box(shape=shape)
    if isinstance(space, spaces.Box):
        return Box(space.low, space.high, space.shape, space.dtype)
    if isinstance(space, Space):
        return space
    raise InputError(f"actions must be gymnax's Discrete or Box, not {type(space)}")


def _reshaped(space: Any, obs: Any) -> Value:
    if hasattr(space, "parts"):
        return {key: _reshaped(part, obs[key]) for key, part in space.parts}
    return jnp.reshape(obs, space.shape)
