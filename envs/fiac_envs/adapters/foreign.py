"""What the adapters share: holding another program's state, and checking and probing its code."""

import dataclasses
import inspect
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fiac_envs import checks
from fiac_envs.adapters import resets
from fiac_envs.checks import InputError
from fiac_envs.env import State
from fiac_envs.probes import CodeVersion, Probe, seeded
from fiac_envs.spaces import Dict, Space, Value
from fiac_envs.task import Task

_PROBE_STEPS, _PROBE_ENVS = 32, 32


@dataclass(frozen=True, eq=False)
class Held:
    """A user's object as a static field. It compares by identity, whatever its own `==` does."""

    value: Any
    original: Any  # of which `value` is a copy with another time limit, or else `value` itself

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and self.original is other.original

    def __hash__(self) -> int:
        return id(self.original)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _KeyData:
    data: Array
    impl: str = field(metadata={"static": True})


class _Deferred(NamedTuple):
    """A reset that waits until an episode ends. The key gives the state that it would have now."""

    key: Array


class Adapter(Task):
    """A task that calls the methods of `source`, whose states it keeps as plain arrays."""

    static_fields = (*Task.static_fields, "source")
    source: Held

    def draw(self, key: Array, shape: tuple[int, ...]) -> tuple[Array, Any]:
        step_key, reset_key = jax.random.split(key)
        reset: Any = _Deferred if resets.is_costly(lambda: self.reset(probe_key())) else self.reset
        for _ in shape:
            reset = jax.vmap(reset)
        return threefry_keys(step_key, shape), reset(jax.random.split(reset_key, shape))

    def restarted(self, restart: Any, is_over: Array) -> State:
        if not isinstance(restart, _Deferred):
            return restart
        return resets.only_if(is_over, type(self).reset, self, restart.key)

    def probe(self) -> Probe:
        """Short episodes in which each environment leans towards other actions."""
        shape, size = (_PROBE_STEPS, _PROBE_ENVS), self.action_space.size
        leanings = (seeded(*shape, size) + seeded(_PROBE_ENVS, size, seed=1)) / 2
        return Probe(Adapter._play, self.replace(version=CodeVersion(), reward_noise=0.0), leanings)

    def call(self, method: str, *arguments: Any) -> Any:
        """Call the source as its code stood at `version`, converting states on the way."""
        with self.version.active():
            return _as_arrays(getattr(self.source.value, method)(*_with_keys(arguments)))

    def for_source(self, state: State) -> State:
        """`state` as the source's own methods take it."""
        return _with_keys(state)

    def observation(self, obs: Any) -> Value:
        return self.observation_space.one(obs, f"the observation of {self.name}")

    def shapes(self, method: str, *arguments: Any) -> Any:
        """What a method of the source returns, so that a fault is named before training."""
        try:
            return jax.eval_shape(lambda *inputs: self.call(method, *inputs), *arguments)
        except NotImplementedError as error:
            raise InputError(
                f"{self.name} must implement {inspect.trace()[-1].function}"
            ) from error
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
            raise InputError(
                f"{self.name}.{method} must be written in JAX, with jnp.where in place of `if` "
                f"and jax.numpy in place of NumPy: {str(error).splitlines()[0]}"
            ) from error

    def _play(self, leanings: Array) -> dict[str, Array]:
        weights = seeded(self.observation_space.size) - 0.5

        def step(carry: tuple[State, Array], inputs: Any) -> tuple[Any, dict[str, Array]]:
            (state, time), (draws, leaning) = carry, inputs
            mask = self.action_mask(state)
            allowed = True if mask is None else mask
            action = self.action_space.pick(jnp.where(allowed, leaning, -1))
            state, outcome = self.advance(draws, state, action, time)
            seen = {
                "observations": self.observation_space.flatten(outcome.obs) @ weights,
                "rewards": outcome.reward,
                "terminations": outcome.terminated,
                "action masks": (allowed * leaning).sum(),
            }
            return (state, jnp.where(outcome.terminated | outcome.truncated, 0, time + 1)), seen

        def episode(key: Array, leanings: Array) -> dict[str, Array]:
            start = (self.reset(key), jnp.int32(0))
            return jax.lax.scan(step, start, (self.draw(key, (len(leanings),)), leanings))[1]

        return jax.vmap(episode, (0, 1))(jax.random.split(probe_key(), _PROBE_ENVS), leanings)


def probe_key() -> Array:
    return jax.random.key(0, impl="philox4x32")


def threefry_keys(key: Array, shape: tuple[int, ...]) -> Array:
    """Keys of JAX's default kind, the only one that all of its samplers accept."""
    bits = jax.random.bits(key, (*shape, 2), jnp.uint32)
    return jax.random.wrap_key_data(bits, impl="threefry2x32")


def as_action_space(space: Space) -> Space:
    if isinstance(space, Dict):
        raise InputError("actions must be Discrete, MultiDiscrete or Box, not a dict")
    return space


def fields_of(params: Any) -> list[str]:
    return [f.name for f in dataclasses.fields(params)] if dataclasses.is_dataclass(params) else []


def overridden(params: Any, settings: dict[str, Any]) -> Any:
    """A dataclass of parameters with other values, each checked against the kind of its default."""
    for name, value in settings.items():
        default = getattr(params, checks.known("environment setting", name, fields_of(params)))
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


def check_step(from_reset: Any, from_step: Any, reward: Any, terminated: Any) -> None:
    """Raise unless the shapes that a step gave can go round a loop."""
    structure: Any = jax.tree.structure(from_reset)
    if structure != jax.tree.structure(from_step):
        raise InputError("reset and step must return observations and states of one structure")
    pairs = zip(jax.tree.leaves_with_path(from_reset), jax.tree.leaves(from_step), strict=True)
    for (path, first), later in pairs:
        # A step's values are cast to the types of the reset's, which must not lose any.
        if first.shape != later.shape or _kind(first) < _kind(later):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            raise InputError(
                f"{name} is {first.dtype}{list(first.shape)} after reset but "
                f"{later.dtype}{list(later.shape)} after step: they must agree in dtype and shape"
            )
    for name, value in {"the reward": reward, "terminated": terminated}.items():
        if getattr(value, "size", 0) != 1:
            raise InputError(f"{name} must be one number, not {value}")


def _kind(array: Any) -> int:
    return (array.dtype != bool) + jnp.issubdtype(array.dtype, jnp.inexact)


def _as_arrays(tree: Any) -> Any:
    """A typed key cannot be saved, and a weak type would change in a checkpoint and recompile."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, str):  # A label in `info`.
            return None
        array = jnp.asarray(leaf)
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            return _KeyData(jax.random.key_data(array), str(jax.random.key_impl(array)))
        return jnp.asarray(array, array.dtype)

    return jax.tree.map(convert, tree)


def _with_keys(tree: Any) -> Any:
    def is_key(node: Any) -> bool:
        return isinstance(node, _KeyData)

    def convert(node: Any) -> Any:
        return jax.random.wrap_key_data(node.data, impl=node.impl) if is_key(node) else node

    return jax.tree.map(convert, tree, is_leaf=is_key)
