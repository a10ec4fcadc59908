"""One update of one seed: collect a rollout, then learn from it.

"Memory" is a recurrent network's state, and is None for any other network. An `ActorCritic` is a
pair: the actor's parameters, memory or gradient, and the critic's.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fiac_envs.checks import InputError
from fiac_envs.task import Task
from fiac_jax.algorithms.agent import Agent, MinibatchAgent
from fiac_jax.algorithms.losses import Metrics, averaged
from fiac_jax.algorithms.minibatches import minibatches
from fiac_jax.algorithms.model import ActorCritic, Model, acting
from fiac_jax.algorithms.optimizers import descend
from fiac_jax.algorithms.state import RunnerState
from fiac_jax.core.arrays import Memory, Params
from fiac_jax.core.rollout import Episodes, invalid_steps, rollout, start
from fiac_jax.core.trajectory import Batch, Trajectory
from fiac_jax.critics.critic import Prediction
from fiac_jax.networks.distributions import Distribution, action_noise, overshoot
from fiac_jax.networks.network import Actor, bind, has_memory


class Moments(NamedTuple):
    """Sums over live steps of the critic's targets and errors, and of their squares."""

    returns: Array
    returns_squared: Array
    errors: Array
    errors_squared: Array

    @classmethod
    def of(cls, batch: Batch) -> "Moments":
        both = (jnp.where(batch.live, x, 0) for x in (batch.returns, batch.returns - batch.value))
        return cls(*(y.sum() for x in both for y in (x, x**2)))


class Info(NamedTuple):
    """Float32 scalars about one update. `train` sums them, and divides to get its metrics."""

    episodes: Array  # how many ended
    episode_return: Array  # summed over those episodes, free of reward noise
    discounted_return: Array  # likewise
    episode_length: Array  # likewise
    live_steps: Array  # how many steps counted (see `Trajectory.live`)
    critic_loss: Array  # summed over the live steps
    entropy: Array  # likewise
    grad_norm: Array  # the actor's, before clipping
    invalid_steps: Array  # how many had an index outside its space, or no action allowed
    moments: Moments  # for the explained variance
    metrics: Metrics  # what the losses logged, each a mean over this update
    info: Metrics  # the numbers in `info` at the last step of those episodes, summed


class LossStats(NamedTuple):
    """Means over a batch, and its moments."""

    critic_loss: Array
    entropy: Array
    metrics: Metrics
    moments: Moments


@jax.jit
def update(agent: Agent, env: Task, state: RunnerState) -> tuple[RunnerState, Info]:
    """Collect one rollout and learn from it. Use it under `jit`, `vmap` and `scan` as you like.

    Args:
        agent, env: as given to `init`, though their numbers may differ.
        state: from `init` or an earlier update.

    Returns:
        The new state, and the numbers that describe this update.
    """
    with state.model.version.active():  # If a user's code has changed, JAX must trace it anew.
        return learn(agent, *collect(agent, env, state))


def collect(
    agent: Agent, env: Task, state: RunnerState
) -> tuple[RunnerState, Trajectory, Episodes]:
    """Run the current policy for one rollout."""
    key, start_key, action_key, env_key = state.keys(4)
    running = state.running
    if agent.episodic:
        running = start(env, start_key, agent.num_envs, running.memory)
    running, trajectory, ended = rollout(
        env,
        acting(agent.network, state.model, agent.batch_in(env)),
        action_noise(action_key, env.action_space, (agent.rollout_in(env), agent.num_envs)),
        running,
        env_key,
        jnp.float32(agent.reported_gamma),
        agent.rollout_in(env) if agent.episodic else None,
    )
    return state.replace(running=running, key=jax.random.key_data(key)), trajectory, ended


def learn(
    agent: Agent, state: RunnerState, raw: Trajectory, ended: Episodes
) -> tuple[RunnerState, Info]:
    """Update the networks from one rollout, and the statistics that they depend on."""
    agent, model, size = as_float32(agent), state.model, raw.reward.size
    optimize = _ppo_epochs if isinstance(agent, MinibatchAgent) else _single_step
    trajectory, scales = preprocessed(agent, model, raw), model.scales
    if scales is not None:  # They take this rollout in first, so even a first reward has a unit.
        scales = scales.updated(trajectory, agent.gamma)
        trajectory = scales.attached_to(trajectory)
    params, opt_state, critic_memory, stats, grad_norm = optimize(agent, state, trajectory)
    state = state.counted(size).replace(
        model=model.replace(
            params=params._replace(critic=agent.critic.refresh(params.critic)),
            normalizer=model.normalizer.updated(raw),
            scales=scales,
            reward_stats=agent.reward_model and agent.reward_model.updated(model.reward_stats, raw),
        ),
        opt_state=opt_state,
        memory=ActorCritic(state.running.memory, critic_memory),
    )
    return state, Info(
        episodes=((raw.terminated | raw.truncated) & raw.live).sum(dtype=jnp.float32),
        **jax.tree.map(jnp.sum, ended)._asdict(),
        live_steps=raw.live.sum(dtype=jnp.float32),
        critic_loss=size * stats.critic_loss,
        entropy=size * stats.entropy,
        grad_norm=grad_norm,
        invalid_steps=invalid_steps(raw).sum(dtype=jnp.float32),
        moments=stats.moments,
        metrics=stats.metrics,
    )


def preprocessed(agent: Agent, model: Model, raw: Trajectory) -> Trajectory:
    """A rollout as the networks get it: normalised, and with the reward model's mean rewards."""
    normalize, reward_model = model.normalizer, agent.reward_model
    return raw.replace(
        obs=normalize(raw.obs),
        next_obs=normalize(raw.next_obs),
        observation_space=normalize.space,
        action_space=model.action_space,
        reward=raw.reward
        if reward_model is None
        else reward_model.predict(model.reward_stats, raw),
    )


def with_advantages(agent: Agent, prediction: Prediction, trajectory: Trajectory) -> Batch:
    """Add the critic's targets and the actor's advantages, both constant in every gradient."""
    prediction = jax.lax.stop_gradient(prediction)
    returns, q, baseline = agent.critic.assess(prediction, trajectory, agent.gamma, agent.lam)
    advantage = q - baseline if agent.baseline and baseline is not None else q
    advantage /= trajectory.reward_scale
    if agent.discount_weighting:
        advantage *= agent.gamma ** trajectory.time.astype(jnp.float32)
    advantage, weight = jnp.where(trajectory.live, advantage, 0), jnp.float32(trajectory.live)
    value = next(x for x in (prediction.value, prediction.action_value, q) if x is not None)
    return Batch(
        **vars(trajectory), returns=returns, advantage=advantage, weight=weight, value=value
    )


def policy_on(agent: Agent, params: Params, data: Trajectory, memory: Memory) -> Distribution:
    """The actor's distribution at each step of `data`."""
    actor = Actor(agent.network, data.observation_space, data.action_space)
    apply = bind(actor, params, steps=data.reward.size)  # A look-up table, if that is faster.
    _, policy = apply(memory, data.obs, data.first)
    return policy.masked(data.action_mask)


def gradients(
    agent: Agent, params: ActorCritic, data: Trajectory | Batch, memory: ActorCritic
) -> tuple[ActorCritic, tuple[Memory, LossStats]]:
    """The gradients of both losses, from one pass and from the same parameters.

    PPO passes a `Batch`, whose advantages were computed before its first step. Other agents pass
    the `Trajectory`, so that one forward pass of the critic serves its loss and the advantages.
    """

    def total_loss(params: ActorCritic) -> tuple[Array, tuple[Memory, LossStats]]:
        prediction = agent.critic.predict(params.critic, agent.network, data, memory.critic)
        batch = data if isinstance(data, Batch) else with_advantages(agent, prediction, data)
        policy = policy_on(agent, params.actor, batch, memory.actor)
        critic_loss, critic_metrics = averaged(
            "the critic's loss", agent.critic.loss(prediction, batch.returns), batch
        )
        actor_loss, actor_metrics = averaged("actor_loss", agent.actor_loss(policy, batch), batch)
        for name in critic_metrics.keys() & actor_metrics.keys():
            raise InputError(f"the critic and the actor loss both log {name}: rename one")
        metrics = critic_metrics | actor_metrics
        stats = LossStats(critic_loss, batch.mean(policy.entropy), metrics, Moments.of(batch))
        actor_loss += batch.mean(overshoot(batch.action_space, policy))
        actor_loss -= agent.entropy * stats.entropy
        unit = jnp.where(batch.value_scale > 0, batch.value_scale, 1)[0, 0]
        return critic_loss / unit**2 + actor_loss, (prediction.memory, stats)

    return jax.grad(total_loss, has_aux=True)(params)


def as_float32(agent: Agent) -> Agent:
    return jax.tree.map(jnp.float32, agent)


def _single_step(agent: Agent, state: RunnerState, trajectory: Trajectory) -> Any:
    params = state.model.params
    grads, (critic_memory, stats) = gradients(agent, params, trajectory, state.memory)
    params, opt_state, norm = descend(agent, params, state.opt_state, grads, state.steps)
    return params, opt_state, critic_memory, stats, norm


def _ppo_epochs(agent: Any, state: RunnerState, trajectory: Trajectory) -> Any:
    params, memory = state.model.params, state.memory
    prediction = agent.critic.predict(params.critic, agent.network, trajectory, memory.critic)
    batch = with_advantages(agent, prediction, trajectory)
    order, minibatch = minibatches(
        state.keys(5)[-1],  # A fifth key, because the next `collect` derives four.
        batch,
        memory,
        agent.epochs,
        agent.minibatches,
        in_sequences=has_memory(agent.network) or agent.critic.needs_sequences,
    )

    def step(carry: tuple[ActorCritic, ActorCritic], indices: Array) -> tuple[Any, Any]:
        grads, (_, stats) = gradients(agent, carry[0], *minibatch(indices))
        params, opt_state, norm = descend(agent, *carry, grads, state.steps)
        return (params, opt_state), (stats, norm)

    (params, opt_state), measured = jax.lax.scan(step, (params, state.opt_state), order)
    stats, norm = jax.tree.map(jnp.mean, measured)
    return params, opt_state, prediction.memory, stats._replace(moments=Moments.of(batch)), norm
