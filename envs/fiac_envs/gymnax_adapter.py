"""gymnax environments behind the `Env` interface. Importing this module starts JAX's backend."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces
from gymnax.environments.environment import Environment
from jax import Array

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.env import Env, Observation, Outcome
from fiac_envs.spaces import Box, Discrete, Space, clip_to

NAMES: list[str] = gymnax.registered_envs
_MEMBERS = ("default_params", "reset", "step", "action_space", "observation_space")


class GymnaxState(NamedTuple):
    obs: Array
    inner: Any


class GymnaxEnv(Env):
    """A gymnax environment and its parameters."""

    leaf_fields = (*Env.leaf_fields, "params")
    static_fields = (*Env.static_fields, "inner", "layout")

    def __init__(self, source: Any, **keywords: Any) -> None:
        if isinstance(source, str):
            self.inner, keywords = _construct(source, keywords)
        else:
            self.inner = _with_members(source)
        self.name = source if isinstance(source, str) else getattr(source, "name", "environment")
        self.params = _override(self.inner.default_params, keywords)
        limit = getattr(self.params, "max_steps_in_episode", None)
        self.time_limit = None if limit is None else checks.integer("max_steps_in_episode", limit)
        if getattr(self.params, "chain_length", 0) > (limit or math.inf):
            raise InputError(
                f"{self.name} would be cut off before its deciding reward: "
                "raise max_steps_in_episode to chain_length"
            )
        self.action_space = _action_space(_space(self.inner, "action_space", self.params))
        self.layout = _layout(_space(self.inner, "observation_space", self.params))
        observed = self._check_one_step()
        is_index = isinstance(self.layout, int)
        self.observation_space = Discrete(self.layout) if is_index else Box(observed.shape)

    def reset(self, key: Array) -> GymnaxState:
        obs, state = self.inner.reset(_threefry_keys(key, ()), self.params)
        return GymnaxState(self._observation(obs), _strongly_typed(state))

    def observe(self, state: GymnaxState) -> Observation:
        return Observation(state.obs, None)

    def draw(self, key: Array, shape: tuple[int, ...]) -> tuple[Array, GymnaxState | None]:
        step_key, reset_key = jax.random.split(key)
        step_keys, reset_keys = _threefry_keys(step_key, shape), jax.random.split(reset_key, shape)
        reset = self.reset
        for _ in shape:
            reset = jax.vmap(reset)
        return step_keys, reset(reset_keys) if self._has_plain_step else None

    def advance(self, draws: Any, state: GymnaxState, action: Array) -> tuple[GymnaxState, Outcome]:
        key, fresh = draws
        action = clip_to(self.action_space, jnp.asarray(action))
        if fresh is None:
            obs, inner, reward, terminated, truncated, info = self.inner.step(
                key, state.inner, action, self.params
            )
            successor = self._observation(info["final_observation"])
            state = GymnaxState(self._observation(obs), _strongly_typed(inner))
        else:
            obs, inner, reward, terminated, _ = self.inner.step_env(
                key, state.inner, action, self.params
            )
            truncated = self.inner.is_truncated(inner, self.params)
            successor = self._observation(obs)
            done = jnp.logical_or(terminated, truncated).reshape(())
            state = jax.tree.map(
                lambda first, later: jnp.where(done, first, later).astype(first.dtype),
                fresh,
                GymnaxState(successor, inner),
            )
        terminated, truncated = (jnp.bool_(end).reshape(()) for end in (terminated, truncated))
        reward = jnp.float32(reward).reshape(())
        return state, Outcome(Observation(successor, None), reward, terminated, truncated)

    @property
    def _has_plain_step(self) -> bool:
        """Whether `step` is just `step_env` and a reset. A wrapper or an override is more."""
        return all(
            getattr(type(self.inner), method, None) is getattr(Environment, method)
            for method in ("step", "reset")
        )

    def _observation(self, obs: Any) -> Array:
        if isinstance(self.layout, int):
            return jnp.int32(obs).reshape(())
        return _as_floats(self.layout, obs)

    def _check_one_step(self) -> jax.ShapeDtypeStruct:
        """Trace a reset and a step, so that a fault is named here and not deep inside training."""
        key = jax.random.key(0)
        is_discrete = isinstance(self.action_space, Discrete)
        action = jnp.zeros(self.action_space.shape, jnp.int32 if is_discrete else jnp.float32)
        obs, before = _trace(self.inner, "reset", key, self.params)
        method = "step_env" if self._has_plain_step else "step"
        result = _trace(self.inner, method, key, before, action, self.params)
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
        _check_same_types({"obs": obs, "state": before}, {"obs": result[0], "state": result[1]})
        if np.prod(result[2].shape) != 1:
            raise InputError(f"the reward must be one number, not of shape {result[2].shape}")
        return jax.eval_shape(self._observation, obs)


def _construct(name: str, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Build a registered environment, and return it with the keywords meant for its params."""
    default = _make(name)
    accepted = inspect.signature(type(default)).parameters
    for keyword in keywords:
        checks.known(f"setting of {name}", keyword, [*accepted, *_fields(default.default_params)])
    mine = {key: value for key, value in keywords.items() if key in accepted}
    make = (
        _make if all(isinstance(value, Hashable) for value in mine.values()) else _make.__wrapped__
    )
    return make(name, **mine), {key: keywords[key] for key in keywords.keys() - mine.keys()}


@functools.cache  # Environments compare by identity, so a second copy would recompile.
def _make(name: str, **keywords: Any) -> Any:
    return gymnax.make(name, **keywords)[0]


def _with_members(env: Any) -> Any:
    missing = [member for member in _MEMBERS if not hasattr(env, member)]
    if missing or isinstance(env, type):
        cause = f"it lacks {', '.join(missing)}" if missing else "it is a class, not an instance"
        raise InputError(f"{env!r:.60} is not a name, a FiniteMDP or a gymnax environment: {cause}")
    return env


def _fields(params: Any) -> list[str]:
    return [f.name for f in dataclasses.fields(params)] if dataclasses.is_dataclass(params) else []


def _override(params: Any, keywords: dict[str, Any]) -> Any:
    for name, value in keywords.items():
        default = getattr(params, checks.known("environment setting", name, _fields(params)))
        if isinstance(default, bool):
            value = checks.flag(name, value)
        elif isinstance(default, float):
            value = checks.number(name, value)
        elif isinstance(default, int) and not isinstance(value, float):
            value = checks.integer(name, value, low=-math.inf)
        elif isinstance(default, Array | np.ndarray):
            value = checks.finite_array(name, value).astype(default.dtype)
        params = dataclasses.replace(params, **{name: value})
    return params


def _space(env: Any, member: str, params: Any) -> Any:
    try:
        return getattr(env, member)(params)
    except NotImplementedError as error:
        raise InputError(f"the environment must implement {member}(params)") from error


def _trace(env: Any, method: str, *arguments: Any) -> Any:
    try:
        return jax.eval_shape(getattr(env, method), *arguments)
    except NotImplementedError as error:
        missing = inspect.trace()[-1].function
        raise InputError(f"the environment must implement {missing}") from error


def _check_same_types(from_reset: Any, from_step: Any) -> None:
    structure: Any = jax.tree.structure(from_reset)
    if structure != jax.tree.structure(from_step):
        raise InputError("reset and step must return observations and states of one structure")
    pairs = zip(jax.tree.leaves_with_path(from_reset), jax.tree.leaves(from_step), strict=True)
    for (path, first), later in pairs:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if jnp.issubdtype(first.dtype, jax.dtypes.prng_key):
            raise InputError(f"{name} is a typed key, which cannot be saved: keep its key_data")
        kinds_differ = jnp.issubdtype(first.dtype, jnp.inexact) != jnp.issubdtype(
            later.dtype, jnp.inexact
        )
        if first.shape != later.shape or kinds_differ:
            raise InputError(
                f"{name} is {first.dtype}{list(first.shape)} after reset but "
                f"{later.dtype}{list(later.shape)} after step: they must agree in dtype and shape"
            )


def _action_space(space: Any) -> Space:
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n))
    if isinstance(space, spaces.Box):
        bounds = (np.broadcast_to(bound, space.shape) for bound in (space.low, space.high))
        low, high = (tuple(bound.astype(float).ravel().tolist()) for bound in bounds)
        return Box(tuple(space.shape), low, high)
    raise InputError(f"actions must be Discrete or Box, not {type(space).__name__}")


def _layout(space: Any) -> Any:
    """Hashable: a size for an index, None for an array, `(key, layout)` pairs for parts."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.Dict):
        return tuple((key, _layout(part)) for key, part in space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return tuple(enumerate(map(_layout, space.spaces)))
    return None


def _as_floats(layout: Any, obs: Any) -> Array:
    if layout is None:
        return jnp.atleast_1d(jnp.float32(obs))
    if isinstance(layout, int):
        return jax.nn.one_hot(obs, layout, dtype=jnp.float32)
    return jnp.concatenate([_as_floats(part, obs[key]).ravel() for key, part in layout])


def _threefry_keys(key: Array, shape: tuple[int, ...]) -> Array:
    """Keys of JAX's default kind, the only one that all of its samplers accept."""
    bits = jax.random.bits(key, (*shape, 2), jnp.uint32)
    return jax.random.wrap_key_data(bits, impl="threefry2x32")


def _strongly_typed(state: Any) -> Any:
    """A weak type would change after the first step, or in a checkpoint, and recompile."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), state)
