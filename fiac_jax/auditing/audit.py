"""`audit`: is the critic right, and is the gradient that it gives biased?"""

from typing import Any

import jax
import numpy as np

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.finite import exact
from fiac_envs.finite.mdp import FiniteMDP
from fiac_jax.algorithms.agent import Agent
from fiac_jax.algorithms.model import Model
from fiac_jax.auditing.critic import audit_critic
from fiac_jax.auditing.episodes import expected_scores, log_probs, sample_batches
from fiac_jax.auditing.gradient import ExactGradients, audit_gradient
from fiac_jax.auditing.report import Audit
from fiac_jax.networks.network import has_memory
from fiac_jax.results.run import Run

MAX_EPISODES = 2**20
_BATCHES = 128
_LONGEST_EPISODE = 2000
_RARE_VISITS = 10
_MAX_STEPS_PER_BATCH = 2**20


def audit(
    run: Run,
    seed: int | None = None,
    *,
    episodes: int = 8192,
    sample_seed: int = 0,
    **settings: Any,
) -> Audit:
    """Check one seed's final critic and policy gradient against exact dynamic programming.

    Args:
        run: trained on a finite MDP.
        seed: which seed, if the run has several.
        episodes: whole episodes to sample at frozen parameters, rounded down to a multiple of 128.
        sample_seed: seeds those episodes.
        **settings: a value for each setting in the run's grid.
    """
    if not isinstance(run, Run):
        raise InputError(f"audit needs a Run, from train or load_run, not {checks.short(run)}")
    exact.require_finite(run.env, "an audit")
    if has_memory(run.agent.network):
        raise InputError("an audit needs a policy of the state alone, and this network has memory")
    agent, env, model = run.member(seed, **settings)
    per_batch = episodes_per_batch(episodes)
    key = checks.seed("sample_seed", sample_seed)
    return audit_model(agent, exact.require_finite(env, "an audit"), model, per_batch, key)


def episodes_per_batch(episodes: Any) -> int:
    return checks.integer("episodes", episodes, _BATCHES, MAX_EPISODES) // _BATCHES


def audit_model(agent: Agent, mdp: FiniteMDP, model: Model, per_batch: int, seed: Any) -> Audit:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model)):
        raise InputError("this seed diverged, so there is nothing to audit")
    probs = np.exp(np.asarray(log_probs(agent, mdp, model), np.float64))
    probs /= probs.sum(axis=-1, keepdims=True)
    gamma, has_horizon = agent.gamma, agent.episodic or mdp.ends_at_limit
    occupancy = _occupancy(agent, mdp, probs)
    length, visits = len(occupancy), occupancy.sum(axis=0)
    if length * per_batch > _MAX_STEPS_PER_BATCH:
        most = _MAX_STEPS_PER_BATCH // length * _BATCHES
        raise InputError(f"with episodes of up to {length:,} steps, episodes is at most {most:,}")
    q_by_time = exact.action_values_by_time(mdp, probs, gamma, length)
    q_endless = exact.backup(mdp, exact.state_values(mdp, probs[None], gamma)[0], gamma)
    q_left = np.einsum("ts,tsa->sa", occupancy, q_by_time) / np.maximum(visits, 1e-300)[:, None]

    def advantage_weights(q: np.ndarray) -> np.ndarray:
        return probs * (q - (probs * q).sum(axis=-1, keepdims=True))

    by_time = occupancy[..., None] * advantage_weights(q_by_time if has_horizon else q_endless)
    cut_off = np.tensordot(gamma ** np.arange(length), by_time, 1)
    endless = exact.visitation(mdp, probs, gamma)[:, None] * advantage_weights(q_endless)
    own = cut_off if agent.discount_weighting else by_time.sum(axis=0)
    is_rare = per_batch * _BATCHES * visits[:, None] * probs < _RARE_VISITS
    weights = np.stack([cut_off if has_horizon else endless, cut_off, own, own * is_rare])
    gradients = np.asarray(expected_scores(agent, mdp, model, weights), np.float64)

    keys = jax.random.split(jax.random.key(seed, impl="philox4x32"), _BATCHES)
    batches = sample_batches(agent, mdp, model, keys, length, per_batch)
    samples, predicted, counts = (np.asarray(part, np.float64) for part in batches)
    aim, other = (q_left, q_endless) if has_horizon else (q_endless, q_left)
    return Audit(
        label=f"{agent.preset} on {mdp.name}",
        episodes=per_batch * _BATCHES,
        episode_limit=length,
        horizon=length if has_horizon else None,
        critic=audit_critic(predicted, counts, visits, aim, other, probs),
        gradient=audit_gradient(samples, per_batch, ExactGradients(*gradients)),
    )


def _occupancy(agent: Agent, mdp: FiniteMDP, probs: np.ndarray) -> np.ndarray:
    """`[steps, states]`, up to the horizon, the time limit, or else when nearly all have ended."""
    limits = [mdp.time_limit, agent.rollout_in(mdp) if agent.episodic else None]
    if given := [limit for limit in limits if limit]:
        return exact.occupancy_by_time(mdp, probs, min(given))
    occupancy = exact.occupancy_by_time(mdp, probs, _LONGEST_EPISODE)
    return occupancy[occupancy.sum(axis=-1) > 1e-6]
