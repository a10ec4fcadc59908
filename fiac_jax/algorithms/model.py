"""What one seed has learned, and the policy that it stands for."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_envs.finite.mdp import FiniteMDP
from fiac_envs.probes import CodeVersion
from fiac_envs.spaces import Discrete, Space, Value
from fiac_envs.task import Task
from fiac_jax.algorithms.agent import Agent
from fiac_jax.algorithms.scales import Scales
from fiac_jax.core.arrays import Memory, take
from fiac_jax.core.rollout import Act
from fiac_jax.networks.actions import as_unit_box
from fiac_jax.networks.distributions import Categorical, Distribution
from fiac_jax.networks.encoders import reads_images
from fiac_jax.networks.network import Actor, bind, initial_memory
from fiac_jax.networks.normalizers import ImageStandardizer, Normalizer, Standardizer, StateIndex
from fiac_jax.networks.torsos import Table


class ActorCritic(NamedTuple):
    """Something that the actor and the critic each have: parameters, a gradient, a memory."""

    actor: Any
    critic: Any


class Model(struct.PyTreeNode):
    """All that one seed has learned."""

    params: ActorCritic
    normalizer: Normalizer  # of observations
    action_space: Space = struct.field(pytree_node=False)  # as the networks see it
    scales: Scales | None = None  # of rewards and returns, with `normalize_returns`
    reward_stats: Any = None  # the reward model's state, if there is one
    version: CodeVersion = CodeVersion()  # of the user's own parts; it holds no array

    def for_acting(self) -> "Model":
        """Without what only learning needs."""
        params = ActorCritic(self.params.actor, None)
        return self.replace(params=params, scales=None, reward_stats=None)


def step_policy(network: nn.Module, model: Model, steps: int = 0) -> Any:
    """The policy for one step of `[N]` raw observations, to be used on `steps` of them in all."""
    module = Actor(network, model.normalizer.space, model.action_space)
    actor = bind(module, model.params.actor, steps)

    def step(
        memory: Memory, obs: Value, first: Array, mask: Array | None
    ) -> tuple[Memory, Distribution]:
        memory, policy = take(actor(memory, take(model.normalizer(obs), None), first[None]), 0)
        return memory, policy.masked(mask)

    return step


def acting(network: nn.Module, model: Model, steps: int, greedy: bool = False) -> Act:
    """The policy as a rollout of `steps` steps takes it."""
    step = step_policy(network, model, steps)

    def act(memory: Memory, obs: Value, first: Array, mask: Array | None, noise: Array) -> Any:
        memory, policy = step(memory, obs, first, mask)
        return memory, policy.sample(noise, greedy), policy

    return act


def fresh_memory(network: nn.Module, model: Model, count: int) -> Memory:
    """The actor's memory at the start of `count` episodes."""
    return initial_memory(network, model.normalizer.space, count)


def policy_by_state(network: nn.Module, mdp: FiniteMDP, model: Model) -> Categorical:
    """The policy at every state of a finite MDP, for a network with no memory."""
    states = jnp.arange(mdp.num_states, dtype=jnp.int32)
    step = step_policy(network, model)
    return step(None, mdp.observe(states), states < 0, mdp.action_mask(states))[1]


def normalizer_for(agent: Agent, env: Task) -> Normalizer:
    """The normaliser before any data."""
    space = env.observation_space
    if isinstance(agent.network, Table) and isinstance(env, FiniteMDP) and env.features is not None:
        return StateIndex(space, jnp.asarray(env.features))
    if not agent.normalize_obs or isinstance(space, Discrete):
        return Normalizer(space)
    return (ImageStandardizer if reads_images(agent.network, space) else Standardizer).of(space)


def action_space_for(agent: Agent, env: Task) -> Space:
    """The action space as the networks see it."""
    return as_unit_box(env.action_space) if agent.normalize_actions else env.action_space
