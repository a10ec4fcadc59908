"""Opening a saved policy."""

import dataclasses
import os
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.probes import CodeVersion
from fiac_jax.algorithms.model import ActorCritic, Model
from fiac_jax.networks import normalizers
from fiac_jax.networks.actions import as_unit_box
from fiac_jax.networks.network import Actor
from fiac_jax.results import behaviour, descriptions, evaluation, storage
from fiac_jax.results.policy import Policy, has_diverged, network_probes


def load_policy(
    path: str | os.PathLike[str], network: nn.Module | None = None, env: Any = None
) -> Policy:
    """Open a saved policy.

    Args:
        path: the folder that `Policy.save` made.
        network: your own network again, if it was trained with one. It must behave as it did.
        env: your own environment again, to evaluate in.
    """
    saved = storage.read(checks.folder("path", path), "policy")
    settings, own = saved.settings, {} if network is None else {"network": network}
    torso = descriptions.rebuild("network", settings["network"], own)
    observations, actions = map(descriptions.rebuild_space, settings["spaces"])
    kind = getattr(normalizers, settings["normalizer"])
    names = [field.name for field in dataclasses.fields(kind)[1:]]
    normalizer = kind(observations, *(saved.arrays[f"normalizer.{name}"] for name in names))
    seen = normalizer.space
    chosen = as_unit_box(actions) if settings["normalize_actions"] else actions
    actor, step = Actor(torso, seen, chosen), (seen.zeros(1, 1), np.ones((1, 1), bool))
    shapes = jax.eval_shape(actor.init, jax.random.key(0), None, *step)
    params, probes = storage.unflatten("actor", shapes, saved), network_probes(torso, seen)
    changed = descriptions.differences(settings["network"], descriptions.describe(torso), "network")
    if changed := changed or behaviour.changes(saved, probes):
        raise InputError(f"this is not the network that was saved: {'; '.join(changed)}")
    version = CodeVersion.of(probes.values())
    model = Model(ActorCritic(params, None), normalizer, chosen, version=version)
    if env is not None:
        env = descriptions.rebuild_env(settings["env"], env)
        evaluation.fitted_to(env, model, (observations, actions))
    return Policy(
        torso,
        (observations, actions),
        jax.device_put(model),
        settings["gamma"],
        settings["env"],
        env,
        settings["is_masked"],
        saved.arrays.get("masks"),
        has_diverged(model),
    )
