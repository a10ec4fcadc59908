"""`train`: many seeds and settings, compiled once."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.env import Env
from fiac_jax.agents.agent import Agent
from fiac_jax.training import placement
from fiac_jax.training.checkpoint import Checkpoints
from fiac_jax.training.job import Job, Timing
from fiac_jax.training.program import MAX_STAGES
from fiac_jax.training.progress import progress_bar
from fiac_jax.training.run import Run
from fiac_jax.training.sweep import Sweep

if TYPE_CHECKING:
    import xarray as xr

# On a CPU, control returns to Python about this often, for the progress bar and for signals.
_LEG_SECONDS = 1.0
_MAX_UPDATES_PER_LEG = 2**31 - 1


def train(
    agent: Agent,
    env: Env,
    steps: int,
    seeds: int | Sequence[int] = 1,
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    log_points: int = 100,
    progress: bool = True,
    callback: "Callable[[xr.Dataset], Any] | None" = None,
) -> Run:
    """Train `agent` in `env`, for every seed at every point of `grid`.

    Args:
        agent: from a preset such as `fiac()`.
        env: from `make_env` or `FiniteMDP`.
        steps: simulated steps for each seed. A run never takes more, and falls short by less than
            one update.
        seeds: a count, meaning `0 .. seeds - 1`, or a list.
        grid: values to try for settings of the agent or the environment, in all combinations.
        checkpoint: a folder to save in. The same call resumes, and a larger `steps` extends.
        log_points: how many times to record metrics, at most once an update.
        progress: show a progress bar on standard error.
        callback: called at each log point with its metrics, a Dataset over `(*grid, seed)`.

    Returns:
        A `Run`, whose `metrics` are over `(*grid, seed, step)`.
    """
    if not (callback is None or callable(callback)):
        raise InputError(f"callback must be a function of one Dataset, not {callback!r:.60}")
    show = checks.flag("progress", progress) and placement.is_first_process()
    job = Job(Sweep(agent, env, seeds, grid), steps, log_points)
    with contextlib.ExitStack() as stack:
        saves = None if checkpoint is None else stack.enter_context(Checkpoints(checkpoint, job))
        report = stack.enter_context(progress_bar(job.label, job.budget.steps, show))
        pool = ThreadPoolExecutor(len(placement.lanes()))
        stack.callback(pool.shutdown, cancel_futures=True)
        if marks := job.marks_to_come():
            _compile(job, pool)
            _advance(job, marks, pool, saves, report, callback)
        report(job.budget.steps)
    models = [cohort.finish() for cohort in job.cohorts]
    return Run(job.sweep, job.log.dataset(), job.timing, models)


def _compile(job: Job, pool: Executor) -> None:
    started = time.perf_counter()
    _wait([task for cohort in job.cohorts for task in cohort.compile(pool, fresh=job.done == 0)])
    job.timing = job.timing._replace(compile_s=job.timing.compile_s + time.perf_counter() - started)


def _advance(
    job: Job,
    marks: list[int],
    pool: Executor,
    saves: Checkpoints | None,
    report: Callable[[int], None],
    callback: Callable[..., Any] | None,
) -> None:
    """Go through the log points in legs, whose lengths never change the result."""
    batches = [cohort.batch for cohort in job.cohorts]
    longest = _MAX_UPDATES_PER_LEG * min(batches)
    stride = max(batches) if placement.on_cpu() else longest
    most_marks = MAX_STAGES if placement.on_cpu() and callback is None else 1
    clock = time.perf_counter()
    while marks:
        # A leg ends at the last log point within its stride, if there is one.
        reached = [mark for mark in marks[:most_marks] if mark <= job.done + stride]
        stops, marks = reached or [job.done + stride], marks[len(reached) :]
        leg, job.done = stops[-1] - job.done, stops[-1]
        _wait([task for c in job.cohorts for task in c.advance_to(stops, bool(reached), pool)])
        for stage, mark in enumerate(reached):
            job.log.append(mark, [c.metrics(stage, job.last_mark, mark, pool) for c in job.cohorts])
        previous, clock = clock, time.perf_counter()
        job.timing = Timing(job.timing.compile_s, job.timing.train_s + clock - previous)
        if placement.on_cpu():
            (seconds,) = placement.largest_anywhere(clock - previous)
            stride = min(max(int(leg * _LEG_SECONDS / seconds), *batches), 16 * stride, longest)
        report(job.done)
        with saves.afterwards(is_last=not marks) if saves else contextlib.nullcontext():
            if reached and callback:
                callback(job.log.dataset(start=-1).isel(step=0))


def _wait(tasks: list[Future]) -> None:
    for task in tasks:
        task.result()
