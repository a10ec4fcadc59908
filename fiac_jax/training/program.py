"""The two compiled programs of training: one starts a block of members, and one advances it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from fiac_envs.finite.mdp import FiniteMDP
from fiac_envs.probes import CodeVersion
from fiac_envs.task import Task
from fiac_jax.algorithms.agent import Agent
from fiac_jax.algorithms.model import policy_by_state
from fiac_jax.algorithms.optimizers import init_optimizers
from fiac_jax.algorithms.state import RunnerState, initial_state
from fiac_jax.algorithms.update import update
from fiac_jax.networks.network import has_memory
from fiac_jax.training.placement import on_cpu
from fiac_jax.training.start import Carried, with_carried

CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_copy_insertion_use_region_analysis": True,  # Fewer copies of the optimiser's state.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",  # Each core has its own block already.
}
# On a larger MDP, the policy at every state costs too much to report at every log point.
_ALWAYS_SOLVED = 20_000


class Member(NamedTuple):
    """What sets one member apart. In a block, each leaf leads with `[members]`."""

    agent: Agent
    env_leaves: dict[int, Array]  # those that the grid varies, by position
    seed: Array | np.ndarray  # [] uint32


class Plan(NamedTuple):
    """What one call does. It may pass several log points, so that a block stays in cache."""

    env: Task
    updates: Any  # [most log points]: how many to take before each
    wants_policy: Any  # [most log points] bool
    count: Any  # []: how many of those entries to use


class Report(NamedTuple):
    """For a log point. In a block, each leaf leads with `[members, most log points]`."""

    totals: Array  # [2, leaves of Info]: their sums since the last log point, and the rounding lost
    finite: Array  # [] bool: whether every parameter is
    probs: Array | None  # [states, actions]: the policy, if its exact return can be found


def steps_between_solves(agent: Agent, env: Task) -> int | None:
    """The fewest steps from one exact evaluation to the next, or None if there can be none."""
    if not isinstance(env, FiniteMDP) or has_memory(agent.network):
        return None
    return 1 if env.num_states <= _ALWAYS_SOLVED else env.num_states // 4


def begin(shared: tuple[Task, CodeVersion], member: Member, carried: Carried) -> RunnerState:
    key = jax.random.key(member.seed, impl="threefry2x32")
    state = initial_state(member.agent, shared[0].with_leaves(member.env_leaves), key, shared[1])
    if not carried:
        return state
    model = with_carried(state.model, carried)
    return state.replace(model=model, opt_state=init_optimizers(member.agent, model.params))


def advance(
    plan: Plan, member: Member, totals: Array, state: RunnerState
) -> tuple[RunnerState, Report]:
    """The one training loop, for one member. The first report's sums go on from `totals`."""
    agent, env = member.agent, plan.env.with_leaves(member.env_leaves)

    def one_update(_: Array, carry: tuple[RunnerState, Any]) -> tuple[RunnerState, Any]:
        state, (total, lost) = carry
        state, info = update(agent, env, state)
        # Kahan's sum, because float32 stops counting at 2²⁴.
        addend = jnp.stack(jax.tree.leaves(info)) + lost
        return state, (total + addend, addend - ((total + addend) - total))

    def to_log_point(i: Array, carry: tuple[RunnerState, Report]) -> tuple[RunnerState, Report]:
        start = (carry[0], tuple(jnp.where(i == 0, totals, 0)))
        state, sums = jax.lax.fori_loop(0, plan.updates[i], one_update, start)
        is_finite = jnp.isfinite(optax.tree.sum(state.model.params))
        report = Report(jnp.stack(sums), is_finite, _probs(agent, env, state, plan.wants_policy[i]))
        return state, jax.tree.map(lambda rows, x: rows.at[i].set(x), carry[1], report)

    blank = blank_report(agent, env, totals.shape[-1])
    rows = jax.tree.map(lambda x: jnp.zeros((len(plan.updates), *x.shape), x.dtype), blank)
    return jax.lax.fori_loop(0, plan.count, to_log_point, (state, rows))


def blank_report(agent: Agent, env: Any, sums: int) -> Any:
    """The shapes of one report."""
    probs = steps_between_solves(agent, env) and jax.ShapeDtypeStruct(
        (env.num_states, env.num_actions), np.float32
    )
    shapes: Any = (
        jax.ShapeDtypeStruct((2, sums), np.float32),
        jax.ShapeDtypeStruct((), bool),
        probs,
    )
    return Report(*shapes)


@functools.cache
def over_block(function: Callable[..., Any], donate: tuple[int, ...] = ()) -> Any:
    """Jit `function(shared, *per_member)` for a block of members."""

    def block(shared: Any, *per_member: Any) -> Any:
        return jax.vmap(functools.partial(function, shared))(*per_member)

    return jax.jit(block, donate_argnums=donate, compiler_options=CPU_OPTIONS if on_cpu() else None)


def _probs(agent: Agent, env: Any, state: RunnerState, is_wanted: Array) -> Array | None:
    def probs() -> Array:
        return policy_by_state(agent.network, env, state.model).probs

    gap = steps_between_solves(agent, env)
    if gap is None:
        return None
    return probs() if gap == 1 else jax.lax.cond(is_wanted, probs, lambda: jnp.zeros_like(probs()))
