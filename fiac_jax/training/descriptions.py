"""Agents and environments as JSON. Built-in parts are rebuilt from it; a user's own are not."""

import dataclasses
import functools
import inspect
import zlib
from typing import Any

import jax
import numpy as np
import optax

from fiac_envs.checks import InputError
from fiac_envs.env import Env
from fiac_envs.make import make_env
from fiac_jax.agents.agent import Agent
from fiac_jax.agents.critics import FutureCritic, StateCritic
from fiac_jax.agents.features import FinalReward, Window
from fiac_jax.agents.networks import MLP, Table
from fiac_jax.agents.optimizers import LinearDecay
from fiac_jax.agents.presets import PRESETS
from fiac_jax.agents.reward_model import RewardModel
from fiac_jax.agents.settings import settings_of

PARTS = {
    part.__name__: part
    for part in (
        MLP,
        Table,
        Window,
        FinalReward,
        StateCritic,
        FutureCritic,
        LinearDecay,
        RewardModel,
    )
}
# Deep enough for a closure inside a chain of schedules, and it ends any cycle.
_MAX_DEPTH = 8


def describe_agent(agent: Agent) -> dict[str, Any]:
    fixed = {"preset": agent.preset, "rollout_is_default": agent.rollout_is_default}
    return fixed | describe(settings_of(agent))


def describe_env(env: Env) -> dict[str, Any]:
    source, params = env.recipe or (env, {})
    if not isinstance(source, str):
        tables = (np.ascontiguousarray(x) for x in jax.tree.leaves(env.replace(reward_noise=0.0)))
        checksum = functools.reduce(lambda crc, table: zlib.crc32(table.tobytes(), crc), tables, 0)
        attributes = {} if isinstance(source, Env) else _attributes(source)
        source = {"own": env.name, "checksum": checksum, "time_limit": env.time_limit, **attributes}
    return {"source": source, "reward_noise": env.reward_noise, "params": describe(params)}


def describe(value: Any, depth: int = 0) -> Any:
    """`value` as JSON. A user's own part becomes its name and whatever settings can be seen."""
    inner = functools.partial(describe, depth=depth + 1)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value) if np.isfinite(value) else str(value)
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return describe(value.tolist(), depth)
    name = getattr(value, "__name__", type(value).__name__)
    if depth > _MAX_DEPTH:
        return name
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, dict):
        return {str(key): inner(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (f.name for f in dataclasses.fields(value) if f.name not in ("parent", "name"))
        kind = "part" if PARTS.get(name) is type(value) else "own"
        return {kind: name} | {field: inner(getattr(value, field)) for field in fields}
    if getattr(optax, name, None) is value:
        return {"optax": name}
    if isinstance(value, functools.partial):
        return {"own": "partial", "of": inner([value.func, value.args, value.keywords])}
    if inspect.isfunction(value):
        code, closure = value.__code__, inspect.getclosurevars(value).nonlocals
        constants = [x for x in code.co_consts if isinstance(x, int | float | tuple)]
        captured = {**closure, "defaults": [value.__defaults__, value.__kwdefaults__]}
        seen = {"names": sorted(code.co_names), "constants": constants, "captured": captured}
        return {"own": name, **inner(seen)}
    return {"own": name}


def _attributes(env: Any) -> dict[str, Any]:
    """The class and the plain attributes of a gymnax environment, and of any that it wraps."""
    found = getattr(env, "__dict__", {})
    plain = {k: v for k, v in found.items() if isinstance(v, int | float | str | tuple)}
    wrapped = {"wraps": _attributes(found["_env"])} if "_env" in found else {}
    return {"class": type(env).__name__, "attributes": describe(plain), **wrapped}


def rebuild_agent(description: dict[str, Any], own: dict[str, Any]) -> Agent:
    """Build a described agent, taking a user's parts from `own` by their keywords."""
    settings = {name: rebuild(name, value, own) for name, value in description.items()}
    preset, is_default = PRESETS[settings.pop("preset")], settings.pop("rollout_is_default")
    return preset(**settings).replace(rollout_is_default=is_default)


def rebuild_env(description: dict[str, Any], own: Any) -> Env:
    """Build a described environment, or take the user's `own` with the saved settings."""
    source = description["source"]
    if isinstance(source, dict) and own is None:
        raise InputError(f"this was trained in your own {source['own']}: pass it again as env=")
    params = {name: rebuild(name, value, {}) for name, value in description["params"].items()}
    return make_env(source if own is None else own, description["reward_noise"], **params)


def rebuild(name: str, description: Any, own: dict[str, Any]) -> Any:
    """Build the described setting `name`, unless `own` has it."""
    if name in own:
        return own[name]
    if not isinstance(description, dict):
        return description
    if "optax" in description:
        return getattr(optax, description["optax"])
    if "part" in description:
        fields = {
            key: rebuild(key, value, own) for key, value in description.items() if key != "part"
        }
        return PARTS[description["part"]](**fields)
    if "own" not in description:
        return description
    error = InputError(
        f"this was trained with your own {name}, {description['own']}: pass it again as {name}="
    )
    if name not in ("optimizer", "schedule"):
        raise error

    def only_needed_to_train(*_: Any) -> Any:
        raise error

    return only_needed_to_train


def differences(saved: Any, now: Any, path: str = "") -> list[str]:
    """Name each place where two descriptions differ."""
    if isinstance(saved, dict) and isinstance(now, dict):
        if kinds := [k for k in ("preset", "part", "own") if saved.get(k) != now.get(k)]:
            return differences(saved.get(kinds[0], saved), now.get(kinds[0], str(now)), path)
        return [
            difference
            for key in saved | now
            for difference in differences(saved.get(key), now.get(key), f"{path}.{key}".lstrip("."))
        ]
    return [] if saved == now else [f"{path} was {saved!s:.100} and is now {now!s:.100}"]
