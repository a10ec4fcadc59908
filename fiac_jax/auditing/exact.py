"""The audit of a finite MDP, against dynamic programming."""

from typing import Any

import jax
import numpy as np

from fiac_envs.finite import exact
from fiac_envs.finite.mdp import FiniteMDP
from fiac_jax.algorithms.agent import Agent
from fiac_jax.algorithms.model import Model
from fiac_jax.auditing.critic import CriticAudit
from fiac_jax.auditing.estimates import BATCHES, Estimate
from fiac_jax.auditing.exact_batches import expected_scores, log_probs, sample_batches
from fiac_jax.auditing.gradient import TrueGradients, audit_gradient
from fiac_jax.auditing.report import Audit
from fiac_jax.auditing.steps import LONGEST_EPISODE, check_size, limit_of

_EPISODES = 8192
_RARE_VISITS = 10


def audit_exactly(
    agent: Agent, mdp: FiniteMDP, model: Model, episodes: int | None, seed: Any
) -> Audit:
    per_batch = (episodes or _EPISODES) // BATCHES
    probs = np.exp(np.asarray(log_probs(agent, mdp, model), np.float64))
    probs /= probs.sum(axis=-1, keepdims=True)
    gamma, has_horizon = agent.gamma, agent.episodic or mdp.ends_at_limit
    occupancy = exact.occupancy_by_time(mdp, probs, limit_of(agent, mdp) or LONGEST_EPISODE)
    if not limit_of(agent, mdp):
        occupancy = occupancy[occupancy.sum(axis=-1) > 1e-6]
    length, visits = len(occupancy), occupancy.sum(axis=0)
    check_size(length, per_batch)
    q_by_time = exact.action_values_by_time(mdp, probs, gamma, length)
    q_endless = exact.backup(mdp, exact.state_values(mdp, probs[None], gamma)[0], gamma)

    def advantage_weights(q: np.ndarray) -> np.ndarray:
        return probs * (q - (probs * q).sum(axis=-1, keepdims=True))

    aim, other = (q_by_time, q_endless[None])[:: 1 if has_horizon else -1]
    by_time = occupancy[..., None] * advantage_weights(aim)
    cut_off = np.tensordot(gamma ** np.arange(length), by_time, 1)
    endless = exact.visitation(mdp, probs, gamma)[:, None] * advantage_weights(q_endless)
    own = cut_off if agent.discount_weighting else by_time.sum(axis=0)
    is_rare = per_batch * BATCHES * visits[:, None] * probs < _RARE_VISITS
    weights = np.stack([cut_off if has_horizon else endless, cut_off, own, own * is_rare])
    gradients = np.asarray(expected_scores(agent, mdp, model, weights), np.float64)

    keys = jax.random.split(jax.random.key(seed, impl="philox4x32"), BATCHES)
    batches = sample_batches(agent, mdp, model, keys, length, per_batch)
    samples, predicted, counts = (np.asarray(part, np.float64) for part in batches)
    kind, weight = "Q", occupancy[..., None] * probs
    if predicted.shape[-1] == 1:
        kind, weight = "V", occupancy[..., None]
        aim, other = ((probs * q).sum(axis=-1, keepdims=True) for q in (aim, other))
    return Audit.of(
        agent,
        mdp,
        is_exact=True,
        episodes=per_batch * BATCHES,
        episode_limit=length,
        critic=_audit_critic(kind, predicted, counts, weight, (aim, other), _looks(mdp)),
        gradient=audit_gradient(samples, per_batch, TrueGradients(*gradients)),
    )


def _audit_critic(
    kind: str,
    predicted: np.ndarray,
    counts: np.ndarray,
    visits: np.ndarray,
    values: tuple[np.ndarray, np.ndarray],
    looks: np.ndarray,
) -> CriticAudit:
    """Compare batches of summed predictions with the value aimed at, and with the other one.

    Those `values` and the expected `visits` are `[steps or 1, states, actions or 1]`.
    """
    aim, other = values
    with np.errstate(invalid="ignore"):
        estimate, *halves = (
            predicted[part].sum(axis=0) / counts[part].sum(axis=0)
            for part in (slice(None), slice(0, None, 2), slice(1, None, 2))
        )
    sampled, weight = ~np.isnan(halves).any(axis=0), visits.sum(axis=0)

    def mean(cells: np.ndarray) -> Estimate:
        return Estimate(float((visits * cells).sum(where=sampled) / weight[sampled].sum()), 0.0)

    def gap(true: np.ndarray) -> Estimate:
        # Independent halves, so that the sampling noise in a mean of F does not count as error.
        return mean((halves[0] - true) * (halves[1] - true))

    by_look = np.zeros((2, *weight.shape))
    np.add.at(by_look.swapaxes(0, 1), looks, np.stack([(visits * aim).sum(axis=0), weight], 1))
    best_possible = (by_look[0] / np.maximum(by_look[1], 1e-300))[looks]
    return CriticAudit.of(
        {
            "error": gap(aim),
            "look_alike_error": mean((aim - best_possible) ** 2),
            "horizon_gap": mean((aim - other) ** 2),
            "total_gap": gap(other),
            "scale": mean(aim**2),
        },
        mean(estimate - aim),
        kind=kind,
        coverage=float(weight[sampled].sum() / weight.sum()),
        estimate=estimate,
        exact=aim[0] if len(aim) == 1 else (visits * aim).sum(axis=0) / np.maximum(weight, 1e-300),
        weight=weight / weight.sum(),
    )


def _looks(mdp: FiniteMDP) -> np.ndarray:
    """`[states]`: a number that states share if they share their observation."""
    if mdp.features is None:
        return np.arange(mdp.num_states)
    return np.unique(mdp.features, axis=0, return_inverse=True)[1].ravel()
