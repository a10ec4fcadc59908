"""The migration from saves of format 1, which release 0.1.0 wrote."""

import re
from typing import Any

import jax
import numpy as np

from fiac_envs.spaces import Space

Arrays = dict[str, np.ndarray]

_TOTALS = (
    *("episodes", "episode_return", "discounted_return", "episode_length"),
    *("live_steps", "critic_loss", "entropy", "grad_norm"),
)
_NORMALIZERS = {"View": "Normalizer", "Standardized": "Standardizer", "StateIndex": "StateIndex"}
_RENAMED = {
    r"^view\.": "normalizer.",
    r"^(group\d+\.model)\.view\.": r"\1.normalizer.",
    r"^(group\d+)\.cursor\.": r"\1.running.",
}
_BOOTSTRAPPED = ("DiscountingChain", "BernoulliBandit", "GaussianBandit", "PointRobot", "MetaMaze")
# CartPole's derived fields kept these values, whatever was set.
_UNDERIVED = {
    "total_mass": (1.1, {"masscart", "masspole"}),
    "polemass_length": (0.05, {"masspole", "length"}),
}


def migrate(kind: str, settings: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """The settings and the arrays of a run or a policy, in format 2."""
    for old, new in _RENAMED.items():
        arrays = {re.sub(old, new, name): array for name, array in arrays.items()}
    for name, array in arrays.items():
        if re.search(r"^(group\d+\.model\.)?normalizer\.(mean|variance)$", name):
            arrays[name] = array.reshape(*array.shape[: kind == "run"], -1)
    settings = {**settings, "probes": {}}
    return (_run if kind == "run" else _policy)(settings, arrays)


def with_observations_in(space: Space, group: str, arrays: Arrays) -> Arrays:
    """The rest of the migration, which needs the task: gymnax's observations were flat floats."""
    arrays, name = dict(arrays), f"{group}.running.env_state.obs"
    if name in arrays and arrays[name].dtype == np.float32:
        flat = arrays.pop(name)
        for path, part in jax.tree.leaves_with_path(
            space.unflatten(flat.reshape(*flat.shape[:2], -1))
        ):
            arrays[".".join([name, *(str(step.key) for step in path)])] = part
    return arrays


def _policy(settings: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    def space(fields: dict[str, Any]) -> dict[str, Any]:
        kind = "Discrete" if "n" in fields else "Box"
        return {"space": kind} | {name: x for name, x in fields.items() if x is not None}

    settings["spaces"] = [space(fields) for fields in settings["spaces"]]
    settings["normalizer"] = _NORMALIZERS[settings.pop("view")]
    return settings | {"env": _env(settings["env"], {}), "is_masked": False}, arrays


def _run(settings: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    job = settings["job"]
    grid = dict(job["grid"])
    settings["job"] = job | {"agent": _agent(job["agent"], grid), "env": _env(job["env"], grid)}
    settings["mixes_discounts"] = "gamma" in grid
    settings["metrics"] = [name[8:] for name in arrays if name.startswith("metrics.")]
    for name in list(arrays):
        if match := re.fullmatch(r"tally(\d+)", name):
            columns = np.moveaxis(arrays.pop(name), -1, 0)
            totals = dict(zip(_TOTALS, columns, strict=True)) | {"invalid_steps": 0 * columns[0]}
            arrays |= {f"totals{match[1]}.{key}": x for key, x in totals.items()}
        elif name.endswith(".running.env_state.state_id"):  # The state of a finite MDP.
            state = name.removesuffix(".state_id")
            arrays[state], _ = arrays.pop(name), arrays.pop(f"{state}.time")
        elif name.endswith(".joined.Dense_0.kernel") and ".model.params." in name:
            arrays |= _unsqueezed(name, arrays)
    return settings, arrays


def _agent(agent: dict[str, Any], grid: dict[str, Any]) -> dict[str, Any]:
    agent, critic = dict(agent), dict(agent["critic"])
    clip = agent.pop("clip", None)
    loss = {"part": "PolicyGradientLoss"} if clip is None else {"part": "PPOLoss", "clip": clip}
    if critic.get("part") == "StateCritic":
        is_lessons = agent["preset"] == "one_step_ac" and critic["one_step"]
        if is_lessons or critic["bootstrap_offset"] or "bootstrap_offset" in grid:
            critic["part"] = "OffsetCritic"
        else:
            del critic["bootstrap_offset"]
    return agent | {"critic": critic, "actor_loss": loss, "score_gamma": None}


def _env(env: dict[str, Any], grid: dict[str, Any]) -> dict[str, Any]:
    """Spell out what the task was then, where the same call now builds another."""
    params, source = env["params"], env["source"]
    while isinstance(source, dict):
        source = source.get("wraps") or source.get("class", "")
    kind = source.partition("-")[0]
    if kind == "CartPole":
        kept = {k: x for k, (x, sources) in _UNDERIVED.items() if sources & {*params, *grid}}
        params = kept | params
    if kind in _BOOTSTRAPPED:
        params = params | {"ends_at_limit": False}
    return env | {"params": params}


def _unsqueezed(name: str, arrays: Arrays) -> Arrays:
    """F read the current frame through a projection. Fold that into the layer that followed it."""
    group, layer = name.removesuffix("kernel").split(".model.params.")
    projection = name.replace("joined.Dense_0.kernel", "frames.")
    kernel, bias = arrays[f"{projection}kernel"], arrays[f"{projection}bias"]
    width, squeezed = kernel.shape[1:]
    rows, others = np.split(arrays[name], [squeezed], axis=1)
    bias_name = name.removesuffix("kernel") + "bias"
    changed = {
        name: np.concatenate([kernel @ rows, others], axis=1),
        bias_name: arrays[bias_name] + (bias[:, None] @ rows)[:, 0],
    }
    # The optimiser's moments for the new rows start at the mean of those that they replace.
    for key, moments in arrays.items():
        is_moment = key.startswith(f"{group}.opt_state.critic.") and key.endswith(
            f"{layer.removeprefix('critic')}kernel"
        )
        if is_moment and moments.shape == arrays[name].shape:
            rows, others = np.split(moments, [squeezed], axis=1)
            mean = rows.mean(axis=1, keepdims=True)
            changed[key] = np.concatenate([mean.repeat(width, axis=1), others], axis=1)
    return changed
