"""The pure layer: `init`, and `update`, which is `learn` after `collect`."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.env import Env, Observation
from fiac_envs.spaces import Discrete, Space
from fiac_jax.agents.agent import Agent, Heads
from fiac_jax.agents.distributions import Distribution, action_noise
from fiac_jax.agents.networks import Actor, Table
from fiac_jax.agents.optimizers import check_optimizer, init_optimizers
from fiac_jax.agents.views import Standardized, StateIndex, View
from fiac_jax.core.rollout import Act, Cursor, Episodes, rollout, start
from fiac_jax.core.trajectory import Trajectory, look_up


class Model(struct.PyTreeNode):
    """All that one seed has learned."""

    params: Heads
    view: View
    reward_stats: Any  # the reward model's state, if there is one


class State(struct.PyTreeNode):
    """All that one seed needs to carry on."""

    model: Model
    opt_state: Heads
    cursor: Cursor
    key: Array  # [2] uint32
    step_count: Array  # [2] uint32: the high and the low word of the steps simulated

    @property
    def steps(self) -> Array:
        """The steps simulated so far, as a float32."""
        words = self.step_count.astype(jnp.float32)
        return words[..., 0] * 2.0**32 + words[..., 1]


class Info(NamedTuple):
    """Float32 scalars about one update. They add up across updates."""

    episodes: Array  # how many ended
    episode_return: Array  # summed over those episodes, free of reward noise
    discounted_return: Array  # likewise
    episode_length: Array  # likewise
    live_steps: Array  # how many steps were not masked
    critic_loss: Array  # summed over the live steps
    entropy: Array  # likewise
    grad_norm: Array  # the actor's, before clipping


def init(agent: Agent, env: Env, key: Array) -> State:
    """The state of one seed before training. Use it under `jit` and `vmap` as you like."""
    check(agent, env)
    check_optimizer(agent)
    return _init(agent, env, checks.key(key))


@jax.jit
def update(agent: Agent, env: Env, state: State) -> tuple[State, Info]:
    """Collect one rollout and learn from it. Use it under `jit`, `vmap` and `scan` as you like."""
    return learn(agent, *collect(agent, env, state))


@jax.jit
def collect(agent: Agent, env: Env, state: State) -> tuple[State, Trajectory, Episodes]:
    """Run the current policy for one rollout."""
    key, start_key, action_key, env_key = _streams(state.key, 4)
    shape = (agent.rollout_in(env), agent.num_envs)
    cursor, trajectory, ended = rollout(
        env,
        acting(agent.network, env, state.model, agent.batch_in(env)),
        action_noise(action_key, env.action_space, shape),
        start(env, start_key, agent.num_envs) if agent.episodic else state.cursor,
        env_key,
        jnp.float32(agent.gamma),
        agent.episodic,
    )
    return state.replace(cursor=cursor, key=jax.random.key_data(key)), trajectory, ended


@jax.jit
def learn(agent: Agent, state: State, raw: Trajectory, ended: Episodes) -> tuple[State, Info]:
    """Update the model from one trajectory."""
    agent = jax.tree.map(jnp.float32, agent)
    model, batch = state.model, raw.reward.size
    rule_key = _streams(state.key, 5)[-1]  # The next `collect` takes the first four.
    params, opt_state, losses, grad_norm = agent.rule.apply(
        agent, model.params, state.opt_state, as_learned(agent, model, raw), rule_key, state.steps
    )
    model = Model(
        params._replace(critic=agent.critic.refresh(params.critic)),
        model.view.updated(raw),
        agent.reward_model and agent.reward_model.updated(model.reward_stats, raw),
    )
    high, low = state.step_count
    step_count = jnp.stack([high + (low + jnp.uint32(batch) < low), low + jnp.uint32(batch)])
    info = Info(
        episodes=((raw.terminated | raw.truncated) & raw.live).sum(dtype=jnp.float32),
        **{name: total.sum() for name, total in ended._asdict().items()},
        live_steps=raw.live.sum(dtype=jnp.float32),
        critic_loss=batch * losses.critic_loss,
        entropy=batch * losses.entropy,
        grad_norm=grad_norm,
    )
    return state.replace(model=model, opt_state=opt_state, step_count=step_count), info


def as_learned(agent: Agent, model: Model, raw: Trajectory) -> Trajectory:
    """A trajectory as the networks get it: through the view, and with the reward model's means."""
    trajectory = model.view.show(raw)
    if agent.reward_model is None:
        return trajectory
    return trajectory.replace(reward=agent.reward_model.predict(model.reward_stats, raw))


def policy_at(
    network: nn.Module, spaces: tuple[Space, Space], model: Model, obs: Array
) -> Distribution:
    """The policy at raw observations `[batch, ...]`, given the observation and action spaces."""
    actor: Any = Actor(network, model.view.space(spaces[0]), spaces[1])
    return actor.apply(model.params.actor, model.view(obs))


def policy_by_state(network: nn.Module, env: Env, model: Model) -> Any:
    """The policy at every state of a finite MDP."""
    spaces = (env.observation_space, env.action_space)
    return policy_at(network, spaces, model, jnp.asarray(env.all_observations))


def acting(network: nn.Module, env: Env, model: Model, steps: int, greedy: bool = False) -> Act:
    """The policy for a rollout of `steps` steps: a look-up, if there are fewer states than that."""
    spaces, all_obs = (env.observation_space, env.action_space), env.all_observations
    by_state = None
    if all_obs is not None and len(all_obs) < steps:
        by_state = policy_by_state(network, env, model)

    def act(seen: Observation, noise: Array) -> tuple[Array, Array]:
        if by_state is None or seen.state_id is None:
            policy = policy_at(network, spaces, model, seen.value)
        else:
            policy = look_up(by_state, seen.state_id)
        action = policy.sample(noise, greedy)
        return action, policy.log_prob(action)

    return act


def check(agent: Agent, env: Env) -> None:
    """Raise unless `agent` can train in `env`."""
    if not isinstance(agent, Agent):
        raise InputError(f"agent must be an Agent, such as fiac() with its brackets, not {agent!r}")
    if not isinstance(env, Env):
        raise InputError(f"env must come from make_env or FiniteMDP, not be {env!r:.60}")
    agent.rule.check(agent.batch_in(env))
    is_table, is_index = (
        isinstance(agent.network, Table),
        isinstance(env.observation_space, Discrete),
    )
    has_states = is_index or jax.eval_shape(lambda: env.all_observations) is not None
    if is_table and not (has_states and isinstance(env.action_space, Discrete)):
        raise InputError(f"a table needs a finite MDP, and {env.name} is not one")
    if agent.normalize_obs and (is_table or is_index):
        raise InputError("normalize_obs needs continuous observations and a network, not an index")


def init_model(agent: Agent, env: Env, key: Array) -> Model:
    view, raw = _view(agent, env), _blank_trajectory(agent, env)

    # Batched QR factorisations can deadlock in LAPACK, so seeds take turns even under `vmap`.
    @jax.custom_batching.sequential_vmap
    def init_params(agent: Agent, blank: Trajectory, keys: Array) -> Heads:
        actor = Actor(agent.network, blank.observation_space, blank.action_space)
        return Heads(actor.init(keys[0], blank.obs[0]), agent.critic.init(keys[1], agent, blank))

    keys = jax.random.split(key, 3)
    reward_stats = agent.reward_model and agent.reward_model.init(keys[2], env, raw)
    return Model(init_params(agent, view.show(raw), keys[:2]), view, reward_stats)


@jax.jit
def _init(agent: Agent, env: Env, key: Array) -> State:
    key_data = jax.random.bits(key, (2,), jnp.uint32)
    state_key, start_key, model_key = _streams(key_data, 3)
    model = init_model(agent, env, model_key)
    return State(
        model,
        init_optimizers(agent, model.params),
        start(env, start_key, agent.num_envs),
        jax.random.key_data(state_key),
        jnp.zeros(2, jnp.uint32),
    )


def _view(agent: Agent, env: Env) -> View:
    if agent.normalize_obs:
        return Standardized.of(env.observation_space.shape)
    if isinstance(agent.network, Table) and not isinstance(env.observation_space, Discrete):
        return StateIndex(jnp.asarray(env.all_observations))
    return View()


def _blank_trajectory(agent: Agent, env: Env) -> Trajectory:
    def act(seen: Observation, noise: Array) -> tuple[Array, Array]:
        is_index = isinstance(env.action_space, Discrete)
        return jnp.int32(noise) if is_index else noise, jnp.zeros(len(noise), jnp.float32)

    def collected(key: Array) -> Trajectory:
        noise = action_noise(key, env.action_space, (agent.rollout_in(env), agent.num_envs))
        return rollout(env, act, noise, start(env, key, agent.num_envs), key, 1.0, agent.episodic)[
            1
        ]

    shapes = jax.eval_shape(collected, jax.ShapeDtypeStruct((2,), jnp.uint32))
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


def _streams(key_data: Array, count: int) -> list[Array]:
    """Independent keys. On a CPU, Philox compiles several times faster than JAX's default."""
    key = jax.random.wrap_key_data(key_data, impl="philox4x32")
    return [jax.random.fold_in(key, stream) for stream in range(count)]
