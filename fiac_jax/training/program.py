"""The two compiled programs of training: one starts a block of members, and one advances it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from fiac_envs.env import Env
from fiac_envs.finite import FiniteMDP
from fiac_jax.agents.agent import Agent
from fiac_jax.agents.learner import Info, State, init, policy_by_state, update
from fiac_jax.training.placement import on_cpu

# One call may pass several log points, so that a block stays in cache and the host waits less.
MAX_STAGES = 32
_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_copy_insertion_use_region_analysis": True,  # Fewer copies of the optimiser's state.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",  # Each core has its own block already.
}


class Member(NamedTuple):
    """What sets one member apart. In a block, each leaf leads with `[members]`."""

    agent: Agent
    env_leaves: dict[int, Array]  # those that the grid varies, by position
    seed: Array | np.ndarray  # [] uint32


class Report(NamedTuple):
    """For a log point. In a block, each leaf leads with `[members, stages]`."""

    tally: Array  # [2, len(Info)]: the sum of `Info` since the last log point, and its rounding
    finite: Array  # [] bool: whether every parameter is
    probs: Array | None  # [states, actions]: the policy, on a finite MDP


def empty_tally(members: int) -> np.ndarray:
    return np.zeros((members, 2, len(Info._fields)), np.float32)


def begin(env: Env, member: Member) -> State:
    return init(member.agent, _own_env(env, member), jax.random.key(member.seed))


def advance(
    shared: tuple[Env, Array, Array], member: Member, tally: Array, state: State
) -> tuple[State, Report]:
    """The one training loop, for one member.

    `shared` is the environment, the updates in each of `[MAX_STAGES]` stages, and how many stages
    to run. Each stage gets a report. The first goes on from `tally`, the others from zero.
    """
    (env, updates, stages), agent = shared, member.agent
    env = _own_env(env, member)

    def one_update(_: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, (total, lost) = carry
        state, info = update(agent, env, state)
        # Kahan's sum, because float32 stops counting at 2²⁴.
        addend = jnp.stack(info) + lost
        return state, jnp.stack([total + addend, addend - ((total + addend) - total)])

    def report(state: State, tally: Array) -> Report:
        probs = None
        if isinstance(env, FiniteMDP):
            probs = jnp.exp(policy_by_state(agent.network, env, state.model).log_probs)
        return Report(tally, jnp.isfinite(optax.tree.sum(state.model.params)), probs)

    def one_stage(i: Array, carry: tuple[State, Report]) -> tuple[State, Report]:
        start = (carry[0], jnp.where(i == 0, tally, 0))
        state, total = jax.lax.fori_loop(0, updates[i], one_update, start)
        return state, jax.tree.map(
            lambda rows, x: rows.at[i].set(x), carry[1], report(state, total)
        )

    shapes = jax.eval_shape(report, state, tally)
    blank = jax.tree.map(lambda leaf: jnp.zeros((MAX_STAGES, *leaf.shape), leaf.dtype), shapes)
    return jax.lax.fori_loop(0, stages, one_stage, (state, blank))


def plan(env: Env, updates: list[int]) -> tuple[Env, np.ndarray, np.int32]:
    """The `shared` argument of `advance`."""
    return (
        env,
        np.array(updates + [0] * (MAX_STAGES - len(updates)), np.int32),
        np.int32(len(updates)),
    )


@functools.cache
def over_block(function: Callable[..., Any], donate: tuple[int, ...] = ()) -> Any:
    """Jit `function(shared, *per_member)` for a block of members."""

    def block(shared: Any, *per_member: Any) -> Any:
        return jax.vmap(functools.partial(function, shared))(*per_member)

    return jax.jit(
        block, donate_argnums=donate, compiler_options=_CPU_OPTIONS if on_cpu() else None
    )


def _own_env(env: Env, member: Member) -> Env:
    leaves, structure = jax.tree.flatten(env)
    own = [member.env_leaves.get(i, leaf) for i, leaf in enumerate(leaves)]
    return jax.tree.unflatten(structure, own)
