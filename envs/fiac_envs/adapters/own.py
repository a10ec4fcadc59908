"""A user's own `Env` as a task."""

import copy
import dataclasses
import inspect
from typing import Any

import jax
from jax import Array

from fiac_envs import checks
from fiac_envs.adapters.foreign import Adapter, Held, as_action_space, check_step, threefry_keys
from fiac_envs.checks import InputError
from fiac_envs.env import Env, State
from fiac_envs.probes import CodeVersion
from fiac_envs.spaces import Value, as_mask, as_space
from fiac_envs.task import Transition


class OwnTask(Adapter):
    """An instance of `Env`, or its class. Settings go to the constructor, so all that follows from
    them is worked out again."""

    def __init__(self, source: Env | type[Env], **settings: Any) -> None:
        kind = source if isinstance(source, type) else type(source)
        self.name = str(getattr(source, "name", kind.__name__))
        can_rebuild = source is kind or dataclasses.is_dataclass(source)
        self.settings = tuple(inspect.signature(kind).parameters) if can_rebuild else ()
        limit = {} if "time_limit" in self.settings else _take(settings, "time_limit")
        env = self._built(source, settings)
        for member in ("observation_space", "action_space"):
            if not hasattr(env, member):
                raise InputError(f"{self.name} must have an {member}")
        original = env
        if limit:  # The environment may read its own limit.
            env = copy.copy(env)
            vars(env).update(time_limit=checks.time_limit(limit["time_limit"]))
        self.source = Held(env, original)
        self.version = CodeVersion() if getattr(env, "is_built_in", False) else CodeVersion.fresh()
        self.observation_space = as_space("observation_space", env.observation_space)
        self.action_space = as_action_space(as_space("action_space", env.action_space))
        self.time_limit = checks.time_limit(env.time_limit)
        self.ends_at_limit = checks.flag("ends_at_limit", env.ends_at_limit)
        self._check_shapes()

    def with_limit(self, params: dict[str, Any]) -> "OwnTask":
        """The same instance, read again. Its constructor, which may be random, does not rerun."""
        is_ours = "time_limit" in params and "time_limit" not in self.settings
        limit = {"time_limit": params["time_limit"]} if is_ours else {}
        return OwnTask(self.source.original, **limit).replace(settings=self.settings)

    def reset(self, key: Array) -> State:
        return self.call("reset", threefry_keys(key, ()))

    def observe(self, state: State) -> Value:
        return self.observation(self.call("observe", state))

    def action_mask(self, state: State) -> Any:
        mask = self.call("action_mask", state)
        return None if mask is None else as_mask(self.action_space, mask).reshape(-1)

    def render(self, state: State) -> Any:
        return self.source.value.render(self.for_source(state))

    def transition(self, draws: Any, state: State, action: Array, time: Array | int) -> Transition:
        key, restart = draws
        state, reward, terminated, info = self.call("step", key, state, action)
        return Transition(state, reward, terminated, self.is_last_step(time), restart, info)

    def _built(self, source: Any, settings: dict[str, Any]) -> Env:
        for name in settings:
            if not self.settings and hasattr(source, name):
                raise InputError(
                    f"{name} cannot be set on an instance of {self.name}, because other values may "
                    "follow from it: make it an argument of the constructor, and pass the class"
                )
            checks.known(f"setting of {self.name}", name, [*self.settings, "time_limit"])
        if not isinstance(source, type):
            return dataclasses.replace(source, **settings) if settings else source
        checks.arguments(self.name, source, settings)
        return source(**settings)

    def _check_shapes(self) -> None:
        key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
        state = self.shapes("reset", key)
        result = self.shapes("step", key, state, self.action_space.zeros())
        if not isinstance(result, tuple) or len(result) != 4:
            raise InputError(
                f"{self.name}.step must return (state, reward, terminated, info); "
                "the library adds the time limit"
            )
        check_step({"state": state}, {"state": result[0]}, *result[1:3])
        obs = self.shapes("observe", state)
        kept = jax.eval_shape(self.observation, obs)
        for given, cast in zip(jax.tree.leaves(obs), jax.tree.leaves(kept), strict=True):
            if given.dtype.kind == "f" != cast.dtype.kind:
                raise InputError(
                    f"{self.name}.observe gives {given.dtype} where {self.observation_space} "
                    "holds whole numbers"
                )
        masks = jax.tree.leaves(self.shapes("action_mask", state))
        if any(mask.dtype.kind == "f" for mask in masks):
            raise InputError("the action mask must hold booleans, True where an action is allowed")
        self.is_masked = bool(masks)
        if (
            self.is_masked
            and jax.eval_shape(self.action_mask, state).size != self.action_space.size
        ):
            raise InputError(f"the action mask must have one entry for each of {self.action_space}")


def _take(settings: dict[str, Any], name: str) -> dict[str, Any]:
    return {name: settings.pop(name)} if name in settings else {}
