"""The members that share a compilation, advanced block by block."""

import itertools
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
    device: jax.Device
    members: Member
    tally: Any
    state: Any = None
    reports: Any = None  # of the last leg


class Cohort:
    """Every seed at each of some points of the grid, point by point."""

    def __init__(self, points: list[Point], seeds: list[int]) -> None:
        self.points, self.seeds = points, np.array(seeds, np.uint32)
        self.size = len(points) * len(seeds)
        agent, env = points[0]
        self.batch = agent.batch_in(env)
        self.updates = 0
        self._lanes = placement.lanes()
        self._envs = {device: jax.device_put(env, device) for device in self._lanes}
        # These have the types of one member under `vmap`, so JAX reuses the traces made here.
        one = (jax.tree.map(np.float32, agent), self._envs[self._lanes[0]])
        key = jax.eval_shape(jax.random.key, 0)
        self.state_shapes = jax.eval_shape(init, *one, key)
        traced = update.trace(*one, self.state_shapes)
        self.footprint = placement.footprint(self.state_shapes, traced.jaxpr)
        self._blocks: list[_Block] = []
        self._begin: dict[jax.Device, Future] = {}
        self._advance: dict[jax.Device, Future] = {}

    def lay_out(self, cohorts: int) -> None:
        """Split this process's share of the members into blocks, beside `cohorts − 1` others."""
        self._layout = placement.layout(self.size, self.footprint, cohorts)
        self._no_tally = program.empty_tally(self._layout.members.shape[1])
        agents = jax.tree.map(lambda *x: np.array(x, np.float32), *(p.agent for p in self.points))
        envs = enumerate(zip(*(jax.tree.leaves(p.env) for p in self.points), strict=True))
        varied = {i: np.stack(x) for i, x in envs if not all(np.array_equal(x[0], y) for y in x)}
        for device, indices in zip(itertools.cycle(self._lanes), self._layout.members):
            point, seed = np.divmod(indices, len(self.seeds))
            members = Member(take(agents, point), take(varied, point), self.seeds[seed])
            self._blocks.append(_Block(device, jax.device_put(members, device), self._no_tally))

    def compile(self, pool: Executor, fresh: bool) -> list[Future]:
        """For each device, trace here, where JAX's settings hold, and compile in `pool`."""
        begin = program.over_block(program.begin)
        advance = program.over_block(program.advance, donate=(3,))
        state = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((len(self._no_tally), *x.shape), x.dtype),
            self.state_shapes,
        )
        for device, block in {block.device: block for block in self._blocks}.items():
            env = self._envs[device]
            lowered = advance.lower(program.plan(env, []), block.members, self._no_tally, state)
            self._advance[device] = pool.submit(lowered.compile)
            if fresh:
                self._begin[device] = pool.submit(begin.lower(env, block.members).compile)
        return [*self._advance.values(), *self._begin.values()]

    def advance_to(self, stops: list[int], ends_in_log: bool, pool: Executor) -> list[Future]:
        """Take every update that fits within each of `stops`. The blocks of a lane take turns."""
        updates = np.diff([self.updates, *(steps // self.batch for steps in stops)]).tolist()
        self.updates += sum(updates)
        lanes = (self._blocks[i :: len(self._lanes)] for i in range(len(self._lanes)))
        return [pool.submit(self._take_turns, blocks, updates, ends_in_log) for blocks in lanes]

    def metrics(self, stage: int, since: int, steps: int, pool: Executor) -> dict[str, np.ndarray]:
        """Each metric `[members]` from `since` to `steps`, where a stage of the last leg ended."""
        tally, finite, probs = self._gather(lambda block: take(block.reports, np.s_[:, stage]))
        exact = None if probs is None else exact_returns(self.points, probs, pool)
        return measure(tally, finite, exact, steps // self.batch - since // self.batch)

    def snapshot(self) -> tuple[State, np.ndarray]:
        """Every member's state and tally, on the host, in a form that ignores the blocks."""
        return self._gather(lambda block: (block.state, block.tally))

    def restore(self, snapshot: tuple[State, np.ndarray], steps: int) -> None:
        """Carry on from a snapshot taken at `steps`."""
        self.updates = steps // self.batch
        for block, indices in zip(self._blocks, self._layout.members, strict=True):
            block.state, block.tally = take(snapshot, indices)

    def finish(self) -> Model:
        """Return every member's model, freeing the rest of the state first."""
        for block in self._blocks:
            block.state = block.state.model
        return self._gather(lambda block: block.state)

    def _take_turns(self, blocks: list[_Block], updates: list[int], ends_in_log: bool) -> None:
        for block in blocks:
            env, advance = self._envs[block.device], self._advance[block.device].result()
            if block.state is None:
                block.state = self._begin[block.device].result()(env, block.members)
            plan = program.plan(env, updates)
            state, reports = advance(plan, block.members, block.tally, block.state)
            block.state = state if self._layout.resident else jax.device_get(state)
            block.reports = jax.device_get(reports)
            block.tally = (
                self._no_tally if ends_in_log else block.reports.tally[:, len(updates) - 1]
            )

    def _gather(self, part: Callable[[_Block], Any]) -> Any:
        local = jax.tree.map(lambda *leaves: np.concatenate(leaves), *map(part, self._blocks))
        everyone = placement.from_all_processes(take(local, slice(self._layout.share)))
        return take(everyone, slice(self.size))


def take(members: Any, index: Any) -> Any:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], members)
