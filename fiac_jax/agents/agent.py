"""The agent: its parts and its numbers, as one frozen pytree."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import flax.linen as nn
import optax
from flax import struct

from fiac_envs.checks import InputError
from fiac_envs.env import Env
from fiac_jax.agents.networks import MLP

if TYPE_CHECKING:
    from fiac_jax.agents.critics import Critic
    from fiac_jax.agents.reward_model import RewardModel
    from fiac_jax.agents.rules import Rule


def _static(default: Any) -> Any:
    return struct.field(pytree_node=False, default=default)


class Heads(NamedTuple):
    """Something that the actor and the critic each have: parameters, a gradient, an optimiser."""

    actor: Any
    critic: Any


class Agent(struct.PyTreeNode):
    """An actor-critic algorithm with its settings. Presets such as `fiac` build one.

    Numbers are leaves, so they can be vmapped and never recompile; shapes and modules are static.

    Attributes:
        critic: what estimates returns.
        rule: how a trajectory becomes optimiser steps.
        reward_model: if given, it replaces each reward with its estimated mean.
        learning_rate: the actor's rate.
        critic_learning_rate: the critic's rate. None follows `learning_rate`.
        gamma: the discount.
        lam: the λ of the λ-return.
        entropy: the weight of the entropy bonus.
        max_grad_norm: the actor's and the critic's gradients are each clipped to it. None: never.
        num_envs: environments that each seed steps side by side.
        rollout: steps in each environment between two updates.
        baseline: subtract V(s) from q̂.
        episodic: each rollout starts afresh and holds one episode, whose horizon is `rollout`
            (by default the time limit). Otherwise environments carry on across updates.
        discount_weighting: weight step t of an episode by γᵗ.
        network: the torso of every network.
        optimizer: a function from a rate to an optax transformation.
        schedule: a function from the steps simulated so far to a factor on both rates.
        normalize_obs: standardise observations by their running mean and variance.
    """

    critic: Critic
    rule: Rule
    reward_model: RewardModel | None = None
    learning_rate: float = 1e-3
    critic_learning_rate: float | None = None
    gamma: float = 0.99
    lam: float = 0.9
    entropy: float = 2.5e-3
    max_grad_norm: float | None = 0.5
    num_envs: int = _static(4)
    rollout: int = _static(64)
    baseline: bool = _static(True)
    episodic: bool = _static(False)
    discount_weighting: bool = _static(False)
    network: nn.Module = _static(MLP())
    optimizer: Callable[[Any], optax.GradientTransformation] = _static(optax.adam)
    schedule: Callable[[Any], Any] | None = _static(None)
    normalize_obs: bool = _static(False)
    preset: str = _static("agent")
    rollout_is_default: bool = _static(True)

    def rollout_in(self, env: Env) -> int:
        """The length of a rollout in `env`."""
        if not (self.episodic and self.rollout_is_default):
            return self.rollout
        if env.time_limit is None:
            raise InputError(f"{env.name} has no time limit, so episodic=True needs a rollout")
        return env.time_limit

    def batch_in(self, env: Env) -> int:
        """The steps simulated for one update in `env`."""
        return self.rollout_in(env) * self.num_envs
