"""The runner state of one seed, and how it starts."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.env import Env
from fiac_envs.finite.mdp import FiniteMDP
from fiac_envs.make import versioned
from fiac_envs.probes import CodeVersion
from fiac_envs.spaces import Discrete, Space
from fiac_envs.task import Task
from fiac_jax.algorithms.agent import Agent, MinibatchAgent
from fiac_jax.algorithms.model import (
    ActorCritic,
    Model,
    action_space_for,
    fresh_memory,
    normalizer_for,
)
from fiac_jax.algorithms.optimizers import init_optimizers
from fiac_jax.algorithms.own_parts import code_version, made_up_trajectory
from fiac_jax.algorithms.scales import Scales
from fiac_jax.core.arrays import Memory, take
from fiac_jax.core.keys import independent_keys
from fiac_jax.core.rollout import Running, start
from fiac_jax.core.trajectory import Trajectory
from fiac_jax.networks.network import Actor, has_memory
from fiac_jax.networks.torsos import Table

_MAX_BATCH = 2**31 - 1


class RunnerState(struct.PyTreeNode):
    """All that one seed needs to carry on."""

    model: Model
    opt_state: ActorCritic
    running: Running  # the episodes under way
    memory: ActorCritic  # as it was before the rollout that is to be learned from next
    key: Array  # [2] uint32
    step_count: Array  # [2] uint32: the high and the low word of the steps simulated

    @property
    def steps(self) -> Array:
        """The steps simulated so far, as a float32."""
        words = self.step_count.astype(jnp.float32)
        return words[..., 0] * 2.0**32 + words[..., 1]

    def counted(self, steps: int) -> "RunnerState":
        high, low = self.step_count
        later = low + jnp.uint32(steps)
        return self.replace(step_count=jnp.stack([high + (later < low), later]))

    def keys(self, count: int) -> list[Array]:
        return independent_keys(self.key, count)


def init(agent: Agent, env: Task, key: Array) -> RunnerState:
    """The state of one seed before training. Use it under `jit` and `vmap` as you like.

    Args:
        agent: from a preset. Your own parts are read as their code stands now.
        env: from `make_env` or `FiniteMDP`.
        key: the seed's random key.

    Example:
        >>> import jax, fiac_jax as fj
        >>> agent, env = fj.one_step_ac(), fj.make_env("HazardGrid")
        >>> state, info = fj.update(agent, env, fj.init(agent, env, jax.random.key(0)))
        >>> int(state.steps)
        1
    """
    check(agent, env)
    version = CodeVersion(code_version(agent, env) + versioned(env).version)
    return initial_state(agent, env, checks.key(key), version)


def check(agent: Agent, env: Task) -> None:
    """Raise unless `agent` can train in `env`."""
    if not isinstance(agent, Agent):
        raise InputError(
            f"agent must be an Agent, such as fiac() with its brackets, not {checks.short(agent)}"
        )
    if not isinstance(env, Task):
        hint = "pass it through make_env" if isinstance(env, Env) else "use make_env or FiniteMDP"
        raise InputError(f"{checks.short(env)} is not ready to train in: {hint}")
    batch = checks.integer("rollout × num_envs", agent.batch_in(env), high=_MAX_BATCH)
    if isinstance(agent, MinibatchAgent) and (
        batch % agent.minibatches or batch < 2 * agent.minibatches
    ):
        raise InputError(
            f"minibatches={agent.minibatches} must split rollout × num_envs = {batch} "
            "into equal parts of at least 2 steps"
        )
    is_table = isinstance(agent.network, Table)
    is_index = isinstance(env.observation_space, Discrete)
    if is_table and not (is_index or isinstance(env, FiniteMDP)):
        raise InputError(f"a table needs a finite MDP, and {env.name} is not one")
    if agent.reward_model is not None and has_memory(agent.network):
        raise InputError(
            "a reward_model cannot be used with a network that has memory: it sees one transition, "
            "so it would erase any reward that depends on the history"
        )


@jax.jit
def initial_state(agent: Agent, env: Task, key: Array, version: CodeVersion) -> RunnerState:
    with version.active():
        state_key, start_key, model_key = independent_keys(jax.random.bits(key, (2,), "uint32"), 3)
        model = init_model(agent, env, model_key).replace(version=version)
        memory = fresh_memory(agent.network, model, agent.num_envs)
        return RunnerState(
            model,
            init_optimizers(agent, model.params),
            start(env, start_key, agent.num_envs, memory),
            ActorCritic(memory, _critic_memory(agent, env, model)),
            jax.random.key_data(state_key),
            jnp.zeros(2, jnp.uint32),
        )


def init_model(agent: Agent, env: Task, key: Array) -> Model:
    normalizer, actions = normalizer_for(agent, env), action_space_for(agent, env)

    # Batched QR factorisations can deadlock in LAPACK, so seeds take turns even under `vmap`.
    @jax.custom_batching.sequential_vmap
    def init_params(agent: Agent, blank: Trajectory, keys: Array) -> ActorCritic:
        actor = Actor(agent.network, blank.observation_space, blank.action_space)
        critic = agent.critic.for_agent(agent.baseline, agent.episodic)
        return ActorCritic(
            actor.init(keys[0], None, *take((blank.obs, blank.first), slice(1))),
            critic.init(keys[1], agent.network, blank),
        )

    keys = jax.random.split(key, 3)
    raw = _blank(agent, env, env.observation_space, env.action_space)
    return Model(
        init_params(agent, _blank(agent, env, normalizer.space, actions), keys[:2]),
        normalizer,
        actions,
        Scales.of(agent.num_envs) if agent.normalize_returns else None,
        agent.reward_model and agent.reward_model.init(keys[2], env, raw),
    )


def _blank(agent: Agent, env: Task, *spaces: Space) -> Trajectory:
    """A rollout of zeros, for its shapes."""
    steps = (agent.rollout_in(env), agent.num_envs)
    return made_up_trajectory(env, spaces, steps, lambda *shape: jnp.zeros(shape, "f4"))


def _critic_memory(agent: Agent, env: Task, model: Model) -> Memory:
    """Zeros of the right shape will do, because every episode's first step resets it."""
    if not has_memory(agent.network):
        return None
    blank = _blank(agent, env, model.normalizer.space, model.action_space)
    shapes = jax.eval_shape(
        lambda: agent.critic.predict(model.params.critic, agent.network, blank, None).memory
    )
    if shapes is None:
        raise InputError(
            f"the network has memory, so {type(agent.critic).__name__}.predict must return the "
            "critic's in Prediction.memory, or () if it has none"
        )
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
