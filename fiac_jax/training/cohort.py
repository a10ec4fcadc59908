"""The members that share a compilation, advanced block by block."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fiac_jax.agents.learner import Model, State, init, update
from fiac_jax.training import placement, program
from fiac_jax.training.metrics import exact_returns, measure
from fiac_jax.training.program import Member
from fiac_jax.training.sweep import Point


@dataclass
class _Block:
    size: int
    members: Member
    tally: Any
    state: Any = None
    finite: Any = None  # as in the last `Report`
    probs: Any = None


class Cohort:
    """Every seed at each of some points of the grid, point by point."""

    def __init__(self, points: list[Point], seeds: list[int]) -> None:
        self.points, self.seeds = points, np.array(seeds, np.uint32)
        self.size = len(points) * len(seeds)
        agent, env = points[0]
        self.batch = agent.batch_in(env)
        self.updates = self.updates_logged = 0
        self._env = jax.device_put(env, program.everywhere())
        # These have the types of one member under `vmap`, so JAX reuses the traces made here.
        one = jax.tree.map(
            lambda leaf: jax.device_put(np.float32(leaf), program.everywhere()), agent
        )
        key = jax.eval_shape(jax.random.key, 0)
        self.state_shapes = jax.eval_shape(init, one, self._env, key)
        traced = update.trace(one, self._env, self.state_shapes)
        self.footprint = placement.footprint(self.state_shapes, traced.jaxpr)
        self._blocks: list[_Block] = []

    def lay_out(self, cohorts: int) -> None:
        """Split this process's share of the members into blocks, beside `cohorts − 1` others."""
        self._layout = placement.layout(self.size, self.footprint, cohorts)
        agents = jax.tree.map(lambda *x: np.array(x, np.float32), *(p.agent for p in self.points))
        envs = enumerate(zip(*(jax.tree.leaves(p.env) for p in self.points), strict=True))
        varied = {i: np.stack(x) for i, x in envs if not all(np.array_equal(x[0], y) for y in x)}
        for indices in self._layout.members:
            point, seed = np.divmod(indices, len(self.seeds))
            members = Member(take(agents, point), take(varied, point), self.seeds[seed])
            members = jax.device_put(members, program.by_member())
            self._blocks.append(_Block(len(indices), members, program.empty_tally(len(indices))))

    def compile(self, pool: Executor, fresh: bool) -> list[Future]:
        """Trace here, where JAX's settings hold, and compile in `pool`."""
        block = self._blocks[0]
        state = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(
                (block.size, *x.shape), x.dtype, sharding=program.by_member()
            ),
            self.state_shapes,
        )
        advance = program.over_block(program.advance, donate=(3,))
        tally = jax.device_put(block.tally, program.by_member())
        lowered = advance.lower(self._shared(0), block.members, tally, state)
        self._advance = pool.submit(lowered.compile)
        if not fresh:
            return [self._advance]
        lowered = program.over_block(program.begin).lower(self._env, block.members)
        self._begin = pool.submit(lowered.compile)
        return [self._advance, self._begin]

    def advance_to(self, steps: int, pool: Executor) -> list[Future]:
        """Take every update that fits within `steps`."""
        shared = self._shared(steps // self.batch - self.updates)
        self.updates = steps // self.batch
        return [pool.submit(self._advance_block, block, shared) for block in self._blocks]

    def metrics(self, pool: Executor) -> dict[str, np.ndarray]:
        """Each metric `[members]` since the last call."""
        tally, finite, probs = self._gather(lambda block: (block.tally, block.finite, block.probs))
        exact = None if probs is None else exact_returns(self.points, probs, pool)
        updates, self.updates_logged = self.updates - self.updates_logged, self.updates
        for block in self._blocks:
            block.tally = program.empty_tally(block.size)
        return measure(tally, finite, exact, updates)

    def snapshot(self) -> tuple[State, np.ndarray]:
        """Every member's state and tally, on the host, in a form that ignores the blocks."""
        return self._gather(lambda block: (block.state, block.tally))

    def restore(self, snapshot: tuple[State, np.ndarray], steps: int, logged: int) -> None:
        """Carry on from a snapshot at `steps`, whose last log point was at `logged`."""
        self.updates, self.updates_logged = steps // self.batch, logged // self.batch
        for block, indices in zip(self._blocks, self._layout.members, strict=True):
            block.state, block.tally = take(snapshot, indices)

    def finish(self) -> Model:
        """Return every member's model, freeing the rest of the state first."""
        for block in self._blocks:
            block.state = block.state.model
        return self._gather(lambda block: block.state)

    def _shared(self, updates: int) -> tuple[Any, Any]:
        return self._env, jax.device_put(np.int32(updates), program.everywhere())

    def _advance_block(self, block: _Block, shared: tuple[Any, Any]) -> None:
        if block.state is None:
            block.state = self._begin.result()(self._env, block.members)
        state, report = self._advance.result()(shared, block.members, block.tally, block.state)
        block.state = state if self._layout.resident else jax.device_get(state)
        block.tally, block.finite, block.probs = jax.device_get(report)

    def _gather(self, part: Callable[[_Block], Any]) -> Any:
        local = jax.tree.map(lambda *leaves: np.concatenate(leaves), *map(part, self._blocks))
        return take(placement.from_all_processes(local), slice(self.size))


def take(members: Any, index: Any) -> Any:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], members)
