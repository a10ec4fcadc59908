"""`audit`: is the critic right, and is the gradient that it gives biased?"""

from typing import Any

import jax
import numpy as np

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.finite.mdp import FiniteMDP
from fiac_envs.outline import Outline
from fiac_envs.task import Task
from fiac_jax.auditing.estimates import BATCHES
from fiac_jax.auditing.exact import audit_exactly
from fiac_jax.auditing.report import Audit
from fiac_jax.auditing.sampled import audit_by_sampling
from fiac_jax.networks.network import has_memory
from fiac_jax.results.run import Run

_MOST_EPISODES = 2**20


def audit(
    run: Run,
    seed: int | None = None,
    *,
    episodes: int | None = None,
    sample_seed: int = 0,
    **settings: Any,
) -> Audit:
    """Check one seed's final critic, and the policy gradient that it gives.

    The reference is exact for a finite MDP and a policy with no memory. Otherwise it is sampled.

    Args:
        run: trained in any JAX environment.
        seed: which seed, if the run has several.
        episodes: whole episodes to sample at frozen parameters, rounded down to a multiple of 128,
            or for a sampled reference of 1,024. By default 8,192, or fewer if they are long.
        sample_seed: seeds those episodes.
        **settings: a value for each setting in the run's grid.

    Returns:
        An `Audit`. Printing it says whether the critic is right, whether the gradient is biased,
        and what to try next.

    Example:
        >>> import fiac_jax as fj
        >>> faulty = fj.one_step_ac(bootstrap_offset=5)
        >>> run = fj.train(faulty, fj.make_env("HazardGrid"), 200, progress=False)
        >>> fj.audit(run).gradient.finding
        'biased'
    """
    if not isinstance(run, Run):
        raise InputError(f"audit needs a Run, from train or load_run, not {checks.short(run)}")
    agent, env, model = run.member(seed, **settings)
    episodes = check_request(env, episodes)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model)):
        raise InputError("this seed diverged, so there is nothing to audit")
    key = checks.seed("sample_seed", sample_seed)
    if isinstance(env, FiniteMDP) and not has_memory(agent.network):
        return audit_exactly(agent, env, model, episodes, key)
    return audit_by_sampling(agent, env, model, episodes, key)


def check_request(env: Task, episodes: Any) -> int | None:
    """Return `episodes` as a count, if `env` can be audited with so many."""
    if isinstance(env, Outline):
        raise InputError(f"an audit rolls out from chosen states in JAX, and {env.refusal}")
    return (
        None if episodes is None else checks.integer("episodes", episodes, BATCHES, _MOST_EPISODES)
    )
