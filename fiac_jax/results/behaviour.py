"""What a user's own code did on seeded inputs, kept in a save, to tell later if it has changed."""

from importlib.metadata import distributions
from typing import Any

import jax
import numpy as np

from fiac_envs.adapters.foreign import Adapter
from fiac_envs.probes import Probe, differ
from fiac_envs.task import Task
from fiac_jax.results import storage
from fiac_jax.results.storage import Saved


def env_probes(env: Task) -> dict[str, Probe]:
    return {"env": env.probe()} if isinstance(env, Adapter) and env.version else {}


def record(probes: dict[str, Probe]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The settings and the arrays to add to a save."""
    digests = {
        part: {"identity": probe.identity, "constants": probe.constants, "traced_by": _tracer()}
        for part, probe in probes.items()
    }
    return {"probes": digests}, storage.flatten("probe", {k: x.outputs for k, x in probes.items()})


def changes(saved: Saved, probes: dict[str, Probe], to_train: bool = False) -> list[str]:
    """Name each part that no longer behaves as it did when `saved` was written."""
    found = []
    for part, probe in probes.items():
        earlier = saved.settings["probes"].get(part)
        if earlier is None or earlier["identity"] == probe.identity:
            continue
        now = storage.flatten("probe", {part: probe.outputs})
        names = [
            name for name in now if name in saved.arrays and differ(saved.arrays[name], now[name])
        ]
        # Only a schedule can be tried on nearly all of its inputs, so the constants of other code
        # are compared as well. Another release of JAX may trace other constants for the same code.
        is_comparable = to_train and part != "schedule" and earlier["traced_by"] == _tracer()
        if names:
            found.append(f"{part} gives other {names[0].split('.')[2]} on the same test inputs")
        elif is_comparable and earlier["constants"] != probe.constants:
            found.append(f"{part} has other constants in its code")
    return found


def _tracer() -> str:
    names = ("flax", "optax", "gymnax", "fiac-jax")
    others = (f"{name} {found.version}" for name in names for found in distributions(name=name))
    return ", ".join([f"jax {jax.__version__}", *others])
