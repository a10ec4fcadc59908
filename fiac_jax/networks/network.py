"""A whole network over sequences: encoding, torso and head, with or without memory.

    network(memory, obs[T, N], first[T, N]) -> memories[T, N], outputs[T, N]

`memory` is the state before the first of the T steps, and `memories` the state after each. The
state is reset wherever `first` is true. For a torso with no memory, both are None.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fiac_envs.spaces import Discrete, Space, Value
from fiac_jax.core.arrays import Memory, Params, Tree, look_up, over_steps, take, where
from fiac_jax.networks import distributions
from fiac_jax.networks.encoders import for_torso, input_shape
from fiac_jax.networks.products import dense
from fiac_jax.networks.torsos import GRU, Table, as_rows

Bound = Callable[[Memory, Value, Array], tuple[Memory, Any]]


class Network(nn.Module):
    """Observations → `[T, N, outputs]`."""

    torso: nn.Module
    observation_space: Space
    outputs: int

    @nn.compact
    def __call__(self, memory: Memory, obs: Value, first: Array) -> tuple[Memory, Array]:
        space = self.observation_space
        if isinstance(self.torso, Table):
            table = self.param(
                "table", nn.initializers.zeros, (space.size, self.outputs), jnp.float32
            )
            return None, over_steps(lambda states: jnp.asarray(table)[states], obs)
        memories, hidden = unroll(self.torso, space, memory, obs, first)
        return memories, over_steps(functools.partial(head, outputs=self.outputs), hidden)


class Actor(nn.Module):
    """Observations → a distribution over actions at each step."""

    torso: nn.Module
    observation_space: Space
    action_space: Space

    @nn.compact
    def __call__(self, memory: Memory, obs: Value, first: Array) -> tuple[Memory, Any]:
        network = Network(self.torso, self.observation_space, self.action_space.size, name="output")
        memories, output = network(memory, obs, first)
        return memories, distributions.of(self.action_space, output, self.param)


def bind(network: Network | Actor, params: Params, steps: int) -> Bound:
    """`network` with its parameters, to be used on `steps` observations in all.

    If fewer observations than that exist, it runs once on each, and the result is a look-up.
    """
    apply: Any = functools.partial(network.apply, params)
    if not is_looked_up(network, steps):
        return apply
    every = jnp.arange(network.observation_space.size, dtype=jnp.int32)[None]
    table = take(apply(None, every, every < 0)[1], 0)
    return lambda memory, obs, first: (None, look_up(table, obs))


def is_looked_up(network: Network | Actor, steps: int) -> bool:
    space = network.observation_space
    return isinstance(space, Discrete) and space.n < steps and not has_memory(network.torso)


def has_memory(torso: nn.Module) -> bool:
    return isinstance(torso, nn.RNNCellBase)


def initial_memory(torso: Any, space: Space, count: int) -> Memory:
    """The memory at the start of `count` episodes."""
    if not has_memory(torso):
        return None
    return torso.initialize_carry(jax.random.key(0), (count, *input_shape(torso, space)))


def head(hidden: Array, outputs: int) -> Array:
    """The last layer. It starts small: the policy near uniform, and values below any signal."""
    return dense(outputs, 0.01, name="head")(as_rows(jnp.float32(hidden)))


def unroll(
    torso: Any, space: Space, memory: Memory, obs: Value, first: Array
) -> tuple[Memory, Array]:
    """Run a torso over `[T, N]` steps, inside a module. A `memory` of None is a fresh one."""
    inputs = for_torso(torso, space, obs)
    if not has_memory(torso):
        return None, over_steps(torso, inputs)
    fresh = initial_memory(torso, space, first.shape[1])
    memory = fresh if memory is None else memory
    if not isinstance(torso, GRU):
        return _scan(torso, lambda cell, *step: cell(*step), fresh, memory, inputs, first)
    # Only the recurrence itself has to go step by step.
    reads = over_steps(torso.read, inputs)
    memories, _ = _scan(
        torso, lambda cell, *step: (cell.recur(*step), ()), fresh, memory, reads, first
    )
    return memories, over_steps(torso.write, memories)


def _scan(
    cell: nn.Module,
    advance: Callable[..., Any],
    fresh: Memory,
    memory: Memory,
    inputs: Tree,
    first: Array,
) -> tuple[Memory, Any]:
    def step(cell: nn.Module, memory: Memory, now: tuple[Tree, Array]) -> tuple[Memory, Any]:
        x, first = now
        memory, output = advance(cell, where(first, fresh, memory), x)
        return memory, (memory, output)

    if len(first) == 1 or cell.is_initializing():
        one = step(cell, memory, take((inputs, first), 0))[1]
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (len(first), *x.shape)), one)
    scan = nn.scan(
        step,
        variable_broadcast="params",
        split_rngs={"params": False},
        check_constancy_invariants=False,
    )
    return scan(cell, memory, (inputs, first))[1]
