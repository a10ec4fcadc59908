"""Agents, tasks and spaces as JSON. Built-in parts are rebuilt from it; a user's own are not."""

import dataclasses
import functools
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from fiac_envs import checks, spaces, starts
from fiac_envs.adapters.own import OwnTask
from fiac_envs.checks import InputError
from fiac_envs.finite.mdp import FiniteMDP
from fiac_envs.host.task import HostTask
from fiac_envs.make import build
from fiac_envs.outline import Outline
from fiac_envs.task import Recipe, Task
from fiac_jax.algorithms.agent import Agent
from fiac_jax.algorithms.losses import PolicyGradientLoss, PPOLoss
from fiac_jax.algorithms.optimizers import LinearDecay
from fiac_jax.algorithms.presets import PRESETS
from fiac_jax.core.settings import values_of
from fiac_jax.critics.features import FinalReward
from fiac_jax.critics.future import FutureCritic
from fiac_jax.critics.rewards.model import RewardModel
from fiac_jax.critics.state import OffsetCritic, StateCritic
from fiac_jax.networks.torsos import CNN, GRU, MLP, Table
from fiac_jax.networks.window import Window

Description = Any  # JSON

PARTS = {
    part.__name__: part
    for part in (
        *(MLP, CNN, GRU, Table, Window, FinalReward, StateCritic, OffsetCritic, FutureCritic),
        *(PolicyGradientLoss, PPOLoss, LinearDecay, RewardModel),
    )
}
ONLY_FOR_TRAINING = ("optimizer", "schedule", "actor_loss")
_MAX_DEPTH = 8  # It ends any cycle among a user's attributes.
_MAX_LISTED = 100
_SPACES = ("observation_space", "action_space")
_DATA = (int, float, str, list, tuple, dict, np.ndarray, jax.Array)


def describe_agent(agent: Agent) -> Description:
    fixed = {"preset": agent.preset, "rollout_is_default": agent.rollout_is_default}
    return fixed | describe(values_of(agent))


def describe_env(env: Task) -> Description:
    source, params = env.recipe or (env, {})
    extra = {}
    if isinstance(source, str) and "::" in source:
        lossy = [name for name, value in params.items() if not _survives_json(value)]
        extra = {"outline": _outline(env), "lossy": sorted(lossy)}
    if isinstance(env, HostTask):
        if "workers" not in env.maker.keywords:  # It changes no result.
            params = {name: x for name, x in params.items() if name != "workers"}
        own = {"own": env.name, "identity": describe(env.identity), **_outline(env)}
        source = source if isinstance(source, str) else own
    elif isinstance(env, FiniteMDP) and not isinstance(source, str):
        tables = (0.0, env.outcomes, env.start, env.reward_std, env.features, env.mask)
        source = {"own": env.name, "checksum": _checksum(tables), "time_limit": env.time_limit}
    elif not isinstance(source, str):
        source = {
            "own": env.name,
            "checksum": _checksum(env.replace(reward_noise=0.0)),
            "time_limit": env.time_limit,
            "ends_at_limit": env.ends_at_limit,
            **_attributes(vars(env)["source"].value),
        }
    return {"source": source, "reward_noise": env.reward_noise, "params": describe(params)} | extra


def describe_space(space: spaces.Space) -> Description:
    if isinstance(space, spaces.Dict):
        return {"space": "Dict", "parts": [[key, describe_space(x)] for key, x in space.parts]}
    fields = describe(values_of(space)) | (
        {"dtype": space.dtype.name} if hasattr(space, "low") else {}
    )
    return {"space": type(space).__name__, **fields}


def describe(value: Any, depth: int = 0) -> Description:
    """`value` as JSON. A user's own part becomes its name, and its fields if it has any."""
    inner = functools.partial(describe, depth=depth + 1)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value) if np.isfinite(value) else str(value)
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return describe(_plain(value).tolist(), depth)
    name = getattr(value, "__name__", type(value).__name__)
    if depth > _MAX_DEPTH:
        return name
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=str)
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if getattr(optax, name, None) is value:
        return {"optax": name}
    kind = "part" if PARTS.get(name) is type(value) else "own"
    return {kind: name} | inner(values_of(value))


def rebuild_agent(description: Description, own: dict[str, Any]) -> Agent:
    """Build a described agent, taking a user's parts from `own` by their keywords."""
    settings = {name: rebuild(name, value, own) for name, value in description.items()}
    preset, is_default = settings.pop("preset"), settings.pop("rollout_is_default")
    agent = PRESETS.get(preset, Agent)().replace(**settings)
    return dataclasses.replace(agent, rollout_is_default=is_default)


def rebuild_env(description: Description, own: Any) -> Task:
    """Build a described task, or take the user's `own` with the saved settings."""
    source = description["source"]
    if isinstance(source, dict) and own is None:
        raise InputError(f"this was trained in your own {source['own']}: pass it again as env=")
    given = own.recipe.params if isinstance(own, Task) and own.recipe else {}
    params = {
        k: x for k, x in description["params"].items() if k not in given or describe(given[k]) != x
    }
    if callable(own) or isinstance(own, OwnTask | HostTask) or dataclasses.is_dataclass(own):
        # JSON does not say what a list or an object was, and a user's constructor would mind.
        for name in (name for name, value in params.items() if isinstance(value, list | dict)):
            raise InputError(f"{name} cannot be rebuilt: pass env=make_env(..., {name}=...) again")
    noise, outline = description["reward_noise"], description.get("outline")
    if own is not None or outline is None:
        return build(source if own is None else own, reward_noise=noise, **params)
    # A suite may be absent here, or may have retired or changed the task. The save still opens.
    try:
        for name in description["lossy"]:
            raise InputError(f"a save cannot hold its {name}: pass env=make_env(...) again")
        task = build(source, reward_noise=noise, **params)
        if changed := differences(outline, _outline(task), "its"):
            raise InputError(changed[0])
        return task
    except Exception as error:
        return Outline(
            **outline | {name: rebuild_space(outline[name]) for name in _SPACES},
            name=source.partition("::")[2],
            refusal=f"{source} cannot be built as it was: {error}",
            reward_noise=noise,
            recipe=Recipe(source, params),
        )


def rebuild_space(description: Description) -> spaces.Space:
    fields = dict(description)
    kind = (vars(spaces) | vars(starts))[fields.pop("space")]
    if kind is spaces.Dict:
        return kind(tuple((key, rebuild_space(x)) for key, x in fields["parts"]))
    for end in fields.keys() & {"low", "high"}:
        fields[end] = np.resize(np.array(fields[end], float), fields["shape"])
    return kind(**fields)


def rebuild(keyword: str, description: Description, own: dict[str, Any]) -> Any:
    """Build the described setting, unless `own` has it under its keyword."""
    if keyword in own:
        return own[keyword]
    if not isinstance(description, dict):
        return description
    if "optax" in description:
        return getattr(optax, description["optax"])
    if "part" in description:
        fields = {
            name: rebuild(name if name == "feature" else keyword, value, own)
            for name, value in description.items()
            if name != "part"
        }
        return PARTS[description["part"]](**fields)
    if "own" not in description:
        return description
    error = InputError(
        f"this was trained with your own {keyword}, {description['own']}: "
        f"pass it again as {keyword}="
    )
    if keyword not in ONLY_FOR_TRAINING:
        raise error
    return _stand_in(description, error)


def differences(saved: Description, now: Description, path: str = "") -> list[str]:
    """Name each place where two descriptions differ.

    Of a user's own code they compare only the values that both hold. Probes judge the rest.
    """
    if not (isinstance(saved, dict) and isinstance(now, dict)):
        return [] if saved == now else [f"{path} was {_shown(saved)} and is now {_shown(now)}"]
    keys = list(saved | now)
    if ("own" in saved and "own" in now) or path.endswith("attributes"):
        keys = [key for key in saved if key in now and key not in ("own", "class")]
    elif any(saved.get(kind) != now.get(kind) for kind in ("preset", "part", "own", "optax")):
        return [f"{path} was {_shown(saved)} and is now {_shown(now)}"]
    return [
        difference
        for key in keys
        for difference in differences(saved.get(key), now.get(key), f"{path}.{key}".lstrip("."))
    ]


def _survives_json(value: Any) -> bool:
    if isinstance(value, list | dict):
        pairs = value.items() if isinstance(value, dict) else (("", item) for item in value)
        return all(isinstance(key, str) and _survives_json(item) for key, item in pairs)
    return isinstance(value, str | int | float | np.generic | None) and describe(value) == value


def _outline(env: Task) -> Description:
    """As much of a task as its networks depend on."""
    facts = {name: getattr(env, name) for name in ("time_limit", "ends_at_limit", "is_masked")}
    return {name: describe_space(getattr(env, name)) for name in _SPACES} | facts


def _shown(value: Description) -> str:
    if isinstance(value, dict):
        value = next((value[k] for k in ("preset", "part", "own", "optax") if k in value), value)
    return value if isinstance(value, str) else checks.short(value)


def _stand_in(description: Description, error: InputError) -> Any:
    """A part that has the saved fields, so that a grid can set them, and that cannot be called."""

    def refuse(*_: Any) -> Any:
        raise error

    fields = {
        name: value for name, value in description.items() if name.isidentifier() and name != "own"
    }
    return dataclasses.make_dataclass("NotLoaded", fields, namespace={"__call__": refuse})(**fields)


def _attributes(env: Any) -> dict[str, Description]:
    """The class and the data of a user's environment, and of any that it wraps."""
    of_classes = (item for kind in reversed(type(env).__mro__) for item in vars(kind).items())
    found = {k: x for k, x in of_classes if isinstance(x, _DATA) and not k.startswith("_")}
    found |= getattr(env, "__dict__", {})
    wrapped = {"wraps": _attributes(found.pop("_env"))} if "_env" in found else {}

    def summary(value: Any) -> Description:
        if isinstance(value, Task):
            return describe_env(value)
        is_large = isinstance(value, np.ndarray | jax.Array) and value.size > _MAX_LISTED
        return f"an array with checksum {_checksum(value)}" if is_large else describe(value)

    data = {name: summary(value) for name, value in found.items()}
    return {"class": type(env).__name__, "attributes": data, **wrapped}


def _plain(array: Any) -> np.ndarray:
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(
        array.dtype, jax.dtypes.prng_key
    )
    return np.asarray(jax.random.key_data(array) if is_key else array)


def _checksum(tree: Any) -> int:
    tables = (_plain(leaf).tobytes() for leaf in jax.tree.leaves(tree))
    return functools.reduce(lambda crc, table: zlib.crc32(table, crc), tables, 0)
