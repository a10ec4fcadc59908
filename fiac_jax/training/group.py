"""A group: the members that share a compilation. It is advanced block by block."""

import itertools
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

import jax
import numpy as np

from fiac_envs.checks import InputError
from fiac_envs.make import versioned
from fiac_jax.algorithms.model import Model
from fiac_jax.algorithms.own_parts import code_version
from fiac_jax.algorithms.state import RunnerState, initial_state
from fiac_jax.algorithms.update import Info, update
from fiac_jax.core.arrays import take
from fiac_jax.core.tracing import in_train
from fiac_jax.results.episodes import LONGEST_UNLIMITED, Played, Rules, play
from fiac_jax.results.evaluation import invalid_error
from fiac_jax.results.metrics import DESCRIPTIONS, EVAL, INFO
from fiac_jax.results.run import Point
from fiac_jax.training import placement, program
from fiac_jax.training.evaluations import as_metrics, keys_at
from fiac_jax.training.measures import exact_returns, measure
from fiac_jax.training.start import Carried

_MOST_LOG_POINTS_A_CALL = 32
_REPORT_BYTES = 2**16  # for each member in one call, unless one log point needs more


@dataclass
class _Block:
    device: jax.Device
    members: program.Member
    totals: Any
    carried: Carried  # from the run that it starts from, until it has started
    state: Any = None
    reports: Any = None  # of the last call


class Group:
    """Every seed at each of some points of the grid, point by point."""

    def __init__(self, points: list[Point], seeds: list[int], log_points: int) -> None:
        self.points, self.seeds = points, np.array(seeds, np.uint32)
        self.size = len(points) * len(seeds)
        agent, env = points[0].agent, versioned(points[0].env)
        self.batch, self.updates = agent.batch_in(env), 0
        self._env, self._version = env, code_version(agent, env)
        self._solve_every = program.steps_between_solves(agent, env)
        self._threads = placement.threads()
        self._envs = {device: jax.device_put(env, device) for device in self._threads}
        # These have the types of one member under `vmap`, so JAX reuses the traces made here.
        one = (jax.tree.map(np.float32, agent), self._envs[self._threads[0]])
        key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
        with in_train(True):
            self.state_shapes = jax.eval_shape(initial_state, *one, key, self._version)
            traced = update.trace(*one, self.state_shapes)
        self._info = jax.tree.structure(traced.out_info[1])
        self._sums = len(jax.tree.leaves(traced.out_info[1]))
        for name in traced.out_info[1].metrics:
            if name in (*DESCRIPTIONS, "seed", "step") or name.startswith((INFO, EVAL + INFO)):
                raise InputError(f"a part logs {name}, a name that the library keeps: rename it")
        report = placement.size_in_bytes(program.blank_report(agent, env, self._sums))
        self.log_points_a_call = int(np.clip(_REPORT_BYTES // report, 1, _MOST_LOG_POINTS_A_CALL))
        # Reports are gathered one at a time, and the log is copied into the run's Dataset.
        logs = report * (self.log_points_a_call + 3) + 3 * 8 * self._sums * log_points
        self.footprint = placement.footprint(self.state_shapes, traced.jaxpr, logs)
        self.carried: Carried = {}
        self._blocks: list[_Block] = []
        self._begin: dict[jax.Device, AsyncResult] = {}
        self._advance: dict[jax.Device, AsyncResult] = {}

    def lay_out(self, points: list[Point], groups: int) -> None:
        """Split this process's share of the members into blocks, beside `groups − 1` others."""
        self.points, self._layout = points, placement.layout(self.size, self.footprint, groups)
        width = self._layout.members.shape[1]
        self._zeros = np.zeros((width, 2, self._sums), np.float32)
        agents = jax.tree.map(lambda *x: np.array(x, np.float32), *(p.agent for p in points))
        envs = enumerate(zip(*(jax.tree.leaves(p.env) for p in points), strict=True))
        varied = {
            i: np.stack(x)
            for i, x in envs
            if not all(y is x[0] or np.array_equal(x[0], y) for y in x)
        }
        for device, indices in zip(itertools.cycle(self._threads), self._layout.members):
            point, seed = np.divmod(indices, len(self.seeds))
            members = program.Member(take(agents, point), take(varied, point), self.seeds[seed])
            own = take(self.carried, indices)
            self._blocks.append(_Block(device, jax.device_put(members, device), self._zeros, own))
        self.carried = {}

    def compile(self, pool: ThreadPool, fresh: bool) -> list[AsyncResult]:
        """For each device, trace here, where JAX's settings hold, and compile in `pool`."""
        begin = program.over_block(program.begin)
        advance = program.over_block(program.advance, donate=(3,))
        state = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((len(self._zeros), *x.shape), x.dtype), self.state_shapes
        )
        for device, block in {block.device: block for block in self._blocks}.items():
            with in_train(True):
                lowered = advance.lower(
                    self._plan(device, [], []), block.members, self._zeros, state
                )
                self._advance[device] = pool.apply_async(lowered.compile)
                if fresh:
                    lowered = begin.lower(
                        (self._envs[device], self._version), block.members, block.carried
                    )
                    self._begin[device] = pool.apply_async(lowered.compile)
        return [*self._advance.values(), *self._begin.values()]

    def solves_at(self, since: int, steps: int, is_last: bool) -> bool:
        """Whether the log point at `steps`, which follows that at `since`, has an exact return."""
        gap = self._solve_every
        return gap is not None and (is_last or steps // gap > since // gap)

    def advance_to(self, stops: list[int], solves: list[bool], pool: Executor) -> list[Future]:
        """Take every update that fits within each of `stops`.

        They are log points, each with its entry in `solves`, or else one stop short of the next.
        """
        updates = np.diff([self.updates, *(steps // self.batch for steps in stops)]).tolist()
        self.updates += sum(updates)
        return self._submit(updates, solves, pool)

    def metrics(
        self, row: int, updates: int, solves: bool, pool: Executor
    ) -> dict[str, np.ndarray]:
        """Each metric `[members]` at one log point of the last call, over its `updates`."""
        totals, finite, probs = self._gather(lambda block: take(block.reports, np.s_[:, row]))
        with np.errstate(invalid="ignore"):
            total = self._as_info(totals.astype(np.float64).sum(axis=1))
        metrics = measure(total, finite, updates)
        # A member that diverged may have driven its environment astray, unless all of them did.
        is_invalid = total.invalid_steps > 0
        if (is_invalid & finite).any() or is_invalid.all():
            raise invalid_error(self._env)
        if probs is not None:
            exact = (
                exact_returns(self.points, probs, pool) if solves else np.full(self.size, np.nan)
            )
            metrics |= {"exact_return": exact, "diverged": metrics["diverged"] | np.isinf(exact)}
        return metrics

    def evaluate(self, episodes: int, pool: Executor) -> tuple[dict[str, np.ndarray], Model]:
        """The `eval_` metrics `[members]`, and the models that earned them."""
        agent, env = self.points[0]
        rules = Rules(agent.network, episodes, env.time_limit or LONGEST_UNLIMITED, greedy=True)
        models = self._gather(lambda block: self._state_of(block).model.for_acting())
        played = self._play(rules, models, pool)
        if (played.is_invalid & ~played.has_nan).any():
            raise invalid_error(self._env)
        return as_metrics(played.values), models

    def models(self) -> Model:
        return self._gather(lambda block: self._state_of(block).model)

    def snapshot(self) -> tuple[RunnerState, Info]:
        """Every member's state and sums, on the host, in a form that ignores the blocks."""
        state, totals = self._gather(lambda block: (self._state_of(block), block.totals))
        return state, self._as_info(totals)

    def total_shapes(self) -> Info:
        return self._as_info(np.zeros((2, self._sums), np.float32))

    def restore(self, state: RunnerState, totals: Info, steps: int) -> None:
        """Carry on from a snapshot taken at `steps`."""
        self.updates = steps // self.batch
        snapshot = (state, np.stack(jax.tree.leaves(totals), axis=-1))
        for block, indices in zip(self._blocks, self._layout.members, strict=True):
            block.state, block.totals = take(snapshot, indices)

    def finish(self) -> Model:
        """Return every member's model, freeing the rest of the state first."""
        for block in self._blocks:
            block.state, block.reports = block.state.model, None
        return self._gather(lambda block: block.state)

    def close(self) -> None:
        """Release whatever the environments hold."""

    def _play(self, rules: Rules, models: Model, pool: Executor) -> Played:
        def in_block(block: _Block) -> Played:
            model = jax.device_put(block.state.model.for_acting(), block.device)
            keys = keys_at(block.members.seed, np.uint32(self.updates % 2**32))
            return play(rules, model, keys, self._envs[block.device], block.members.env_leaves)

        played = dict(zip(map(id, self._blocks), pool.map(in_block, self._blocks), strict=True))
        return self._gather(lambda block: played[id(block)])

    def _as_info(self, columns: np.ndarray) -> Info:
        return jax.tree.unflatten(self._info, list(np.moveaxis(columns, -1, 0)))

    def _plan(self, device: jax.Device, updates: list[int], solves: list[bool]) -> program.Plan:
        def padded(values: list[Any], dtype: Any) -> np.ndarray:
            return np.array(values + [0] * (self.log_points_a_call - len(values)), dtype)

        count = np.int32(len(updates))
        return program.Plan(
            self._envs[device], padded(updates, np.int32), padded(solves, bool), count
        )

    def _submit(self, updates: list[int], solves: list[bool], pool: Executor) -> list[Future]:
        turns = (self._blocks[i :: len(self._threads)] for i in range(len(self._threads)))
        return [
            pool.submit(self._take_turns, blocks, updates, solves) for blocks in turns if blocks
        ]

    def _state_of(self, block: _Block) -> RunnerState:
        if block.state is None:
            shared = (self._envs[block.device], self._version)
            block.state = self._begin[block.device].get()(shared, block.members, block.carried)
            block.carried = {}
        return block.state

    def _take_turns(self, blocks: list[_Block], updates: list[int], solves: list[bool]) -> None:
        for block in blocks:
            device, block.reports = block.device, None
            plan = self._plan(device, updates, solves)
            state, reports = self._advance[device].get()(
                plan, block.members, block.totals, self._state_of(block)
            )
            block.state = state if self._layout.resident else jax.device_get(state)
            block.reports = jax.device_get(reports)
            block.totals = self._zeros if solves else block.reports.totals[:, 0]

    def _gather(self, part: Callable[[_Block], Any]) -> Any:
        local = jax.tree.map(lambda *leaves: np.concatenate(leaves), *map(part, self._blocks))
        everyone = placement.from_all_processes(take(local, slice(self._layout.share)))
        return take(everyone, slice(self.size))
