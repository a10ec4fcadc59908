"""Whole episodes at frozen parameters, passed through the training code's own functions."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from fiac_envs.finite.mdp import FiniteMDP
from fiac_jax.algorithms.agent import Agent
from fiac_jax.algorithms.losses import PolicyGradientLoss
from fiac_jax.algorithms.model import Model, acting, policy_by_state
from fiac_jax.algorithms.update import as_float32, policy_on
from fiac_jax.auditing.steps import as_in_training
from fiac_jax.core.rollout import rollout, start
from fiac_jax.networks.distributions import action_noise


class Batches(NamedTuple):
    """Independent batches of episodes, each summed up."""

    gradient: Array  # [batches, parameters]: the score term of an episode, averaged
    predicted: Array  # [batches, states, actions or 1]: the critic's predictions, summed
    visits: Array  # [batches, states, actions or 1]


@functools.partial(jax.jit, static_argnames=("length", "episodes"))
def sample_batches(
    agent: Agent, mdp: FiniteMDP, model: Model, keys: Array, length: int, episodes: int
) -> Batches:
    """For each key, play `episodes` episodes of at most `length` steps."""
    agent = as_float32(agent)
    act = acting(agent.network, model, length * episodes)

    def batch(key: Array) -> Batches:
        start_key, action_key, env_key, phase_key = jax.random.split(key, 4)
        noise = action_noise(action_key, mdp.action_space, (length, episodes))
        running = start(mdp, start_key, episodes)
        _, raw, _ = rollout(mdp, act, noise, running, env_key, agent.gamma, horizon=length)
        steps, prediction = as_in_training(agent, model, raw, phase_key)

        def summed_score(params: Any) -> Array:
            loss, _ = PolicyGradientLoss()(policy_on(agent, params, steps, None), steps)
            return -loss.sum() / episodes

        if prediction.action_value is None:
            estimate, column, columns = prediction.value, 0 * raw.action, 1
        else:
            estimate, column, columns = prediction.action_value, raw.action, mdp.num_actions
        cells = jnp.zeros((mdp.num_states, columns), jnp.float32).at[raw.state_id, column]
        return Batches(
            ravel_pytree(jax.grad(summed_score)(model.params.actor))[0],
            cells.add(jnp.where(raw.live, jnp.asarray(estimate), 0)),
            cells.add(raw.live.astype(jnp.float32)),
        )

    return jax.lax.map(batch, keys)


@jax.jit
def log_probs(agent: Agent, mdp: FiniteMDP, model: Model) -> Array:
    """The policy at every state, `[states, actions]`."""
    return policy_by_state(agent.network, mdp, model).log_probs


@jax.jit
def expected_scores(agent: Agent, mdp: FiniteMDP, model: Model, weights: Array) -> Array:
    """`Σ weights[k, s, a] · ∇ log π(a|s)` for each k, as `[k, parameters]`."""

    def at(params: Any) -> Array:
        return log_probs(agent, mdp, model.replace(params=model.params._replace(actor=params)))

    _, pull_back = jax.vjp(at, model.params.actor)
    return jax.vmap(lambda weight: ravel_pytree(pull_back(weight))[0])(jnp.float32(weights))
