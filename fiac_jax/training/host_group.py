"""A group whose environments run on the host."""

import collections
import contextlib
import math
from concurrent.futures import Executor, Future
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

import jax
import numpy as np

from fiac_envs.checks import InputError
from fiac_envs.host.pool import Pool
from fiac_envs.host.replay import Recording, Replay
from fiac_jax.algorithms.collector import Collector
from fiac_jax.algorithms.model import Model
from fiac_jax.algorithms.state import RunnerState
from fiac_jax.algorithms.update import Info
from fiac_jax.core.arrays import take
from fiac_jax.results.episodes import Played, Rules, play_on_host, pool_for
from fiac_jax.results.metrics import INFO
from fiac_jax.results.run import Point
from fiac_jax.training import machine, placement
from fiac_jax.training.evaluations import keys_at
from fiac_jax.training.group import Group


class HostGroup(Group):
    """Python records each rollout, and the usual program replays it and learns.

    So its state is whole between any two updates, and can be saved when an environment raises.
    """

    def __init__(self, points: list[Point], seeds: list[int], log_points: int) -> None:
        if not placement.is_only_process():
            raise InputError("a Gymnasium environment trains in one JAX process, not in several")
        self._agent, task = points[0]
        self._length = self._agent.rollout_in(task)
        self._blank = Replay.of(task, self._length, self._agent.num_envs)
        super().__init__(self._replaying(points), seeds, log_points)
        self.log_points_a_call = 1
        recording = placement.size_in_bytes(self._blank.recording)
        self.footprint = self.footprint._replace(reports=self.footprint.reports + 3 * recording)
        self._info_sums: dict[str, np.ndarray] = collections.defaultdict(
            lambda: np.zeros((2, self.size))  # The sum, and how many episodes gave the number.
        )
        self._open = contextlib.ExitStack()
        self._evaluated: Pool | None = None  # the environments of `evaluate=`

    def lay_out(self, points: list[Point], groups: int) -> None:
        super().lay_out(self._replaying(points), groups)
        count = len(self.seeds) * self._agent.num_envs
        self._tasks: list[Any] = [point.env for point in points for _ in range(count)]
        self._cores = 1 + math.ceil((machine.cores() - 1) / groups)  # Each has its own workers.
        self._load(jax.tree.map(lambda x: np.stack([x] * self.size), self._blank.recording))

    def compile(self, pool: ThreadPool, fresh: bool) -> list[AsyncResult]:
        envs = self._open.enter_context(contextlib.closing(Pool(self._tasks, self._cores)))
        self._collector = Collector(envs, (self.size, self._agent.num_envs), self._agent.network)
        return super().compile(pool, fresh)

    def close(self) -> None:
        self._open.close()

    def advance_to(self, stops: list[int], solves: list[bool], pool: Executor) -> list[Future]:
        while self.updates < stops[0] // self.batch:
            self._load(self._record())
            for task in self._submit([1], [], pool):
                task.result()
            self.updates += 1
        return self._submit([0], [], pool) if solves else []  # It may have no report yet.

    def metrics(
        self, row: int, updates: int, solves: bool, pool: Executor
    ) -> dict[str, np.ndarray]:
        metrics = super().metrics(row, updates, solves, pool)
        with np.errstate(invalid="ignore"):
            metrics |= {INFO + name: x / count for name, (x, count) in self._info_sums.items()}
        self._info_sums.clear()
        for block in self._blocks:
            block.totals = self._zeros
        return metrics

    def restore(self, state: RunnerState, totals: Info, steps: int) -> None:
        # A save that an exception caused may be some updates ahead of `steps`.
        high, low = state.step_count[0].tolist()
        super().restore(state, totals, high << 32 | low)

    def _play(self, rules: Rules, models: Model, pool: Executor) -> Played:
        keys = keys_at(np.resize(self.seeds, self.size), np.uint32(self.updates % 2**32))
        if self._evaluated is None:
            envs = pool_for(rules, self._tasks[:: self._agent.num_envs], self._cores)
            self._evaluated = self._open.enter_context(contextlib.closing(envs))
        return play_on_host(rules, models, keys, self._evaluated)

    def _record(self) -> Recording:
        def needed(state: RunnerState) -> Any:
            return jax.device_get((state.model.for_acting(), state.key, state.running.memory))

        models, keys, memory = self._gather(lambda block: needed(self._state_of(block)))
        if self._agent.episodic or self._collector.seen is None:
            self._collector.restart(keys)
        recording, info = self._collector.record(models, keys, memory, self._length)
        ends = recording.steps.terminated | recording.steps.truncated
        is_live = ends.cumsum(axis=1) == 1 if self._agent.episodic else True
        for name, values in info.items():
            counts = is_live & ~np.isnan(values)
            self._info_sums[name] += values.sum((1, 2), where=counts), counts.sum((1, 2))
        return recording

    def _load(self, recording: Recording) -> None:
        """Give each member its recording, in the way that it gets any value that a grid varies."""
        leaves = self._blank.leaves_of(recording)
        for block, indices in zip(self._blocks, self._layout.members, strict=True):
            own = jax.device_put(take(leaves, indices), block.device)
            block.members = block.members._replace(env_leaves=block.members.env_leaves | own)

    def _replaying(self, points: list[Point]) -> list[Point]:
        return [Point(x, self._blank.replace(reward_noise=env.reward_noise)) for x, env in points]
