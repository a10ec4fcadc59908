"""`train`: many seeds and settings, compiled once."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.env import Env
from fiac_envs.make import as_it_stands
from fiac_jax.algorithms.agent import Agent
from fiac_jax.results.policy import Policy
from fiac_jax.results.run import Run
from fiac_jax.training import placement
from fiac_jax.training.checkpoints import Checkpoints
from fiac_jax.training.grid import Grid
from fiac_jax.training.interrupts import interruptible
from fiac_jax.training.progress import progress_bar
from fiac_jax.training.restoring import labelled
from fiac_jax.training.trainer import Trainer

# Control returns to Python about this often, for the progress bar and for signals.
_CALL_SECONDS = 1.0
_MAX_UPDATES_A_CALL = 2**31 - 1


@interruptible()
def train(
    agent: Agent,
    env: Env,
    steps: int,
    seeds: int | Sequence[int] = 1,
    *,
    grid: Mapping[str, Sequence[Any]] | Iterable[Mapping[str, Any]] | None = None,
    evaluate: int | None = None,
    start: Run | Policy | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    log_points: int = 100,
    progress: bool = True,
    callback: Callable[..., Any] | None = None,
) -> Run:
    """Train `agent` in `env`, for every seed at every point of `grid`.

    Args:
        agent: from a preset such as `fiac()`.
        env: from `make_env`, a `FiniteMDP`, or your own `Env`. Your code is read as it stands now.
        steps: simulated steps for each seed. A run never takes more, and falls short by less than
            one update.
        seeds: a count, meaning `0 .. seeds - 1`, or a list.
        grid: values to try for settings of the agent, its parts or the environment, in all
            combinations. Or a list of points, each a dict of settings, over a dimension `point`.
        evaluate: how many fresh episodes each member plays greedily at each log point, for
            `eval_return` and `run.policy(at="best")`. It never changes what is learned.
        start: a `Run` whose actors, critics and normalisers each seed starts from, or a `Policy`
            whose actor all seeds start from.
        checkpoint: a folder to save in. The same call resumes, and a larger `steps` extends.
        log_points: how many times to record metrics, at most once an update.
        progress: show a progress bar on standard error.
        callback: called at each log point with its metrics, a Dataset over `(*grid, seed)`.
            If it requires an argument named `run`, that gets the `Run` so far. To stop training, it
            raises `StopIteration`.

    Returns:
        A `Run`, whose `metrics` are over `(*grid, seed, step)`.

    Example:
        >>> import fiac_jax as fj
        >>> run = fj.train(fj.one_step_ac(), fj.make_env("HazardGrid"), 5000, 4, progress=False)
        >>> bool(fj.iqm(run.final())["iqm"] > 4)
        True
    """
    if not (callback is None or callable(callback)):
        raise InputError(
            f"callback must be a function of one Dataset, not {checks.short(callback)}"
        )
    show = checks.flag("progress", progress) and placement.is_first_process()
    trainer = Trainer(
        Grid(agent, as_it_stands(env), seeds, grid), steps, log_points, evaluate, start
    )
    with contextlib.ExitStack() as stack:
        stack.callback(trainer.close)
        saves = (
            None if checkpoint is None else stack.enter_context(Checkpoints(checkpoint, trainer))
        )
        report = stack.enter_context(progress_bar(trainer.label, trainer.budget.steps, show))
        marks = saves.start() if saves else trainer.start(None)
        _advance(trainer, marks, saves, report, callback)
        report(trainer.done if marks else trainer.budget.steps)
    return trainer.finish()


def _advance(
    trainer: Trainer,
    marks: list[int],
    saves: Checkpoints | None,
    report: Callable[[int], None],
    callback: Callable[..., Any] | None,
) -> None:
    """Go through the log points in calls of the program, whose lengths never change the result."""
    batches = trainer.grid.batches
    longest = _MAX_UPDATES_A_CALL * min(batches)
    stride = max(batches)
    # Every process must make the same calls, even if only one has a callback.
    wants_run = _takes_run(callback)
    has_callback, needs_run = placement.largest_anywhere(callback is not None, wants_run)
    most_marks = min(group.log_points_a_call for group in trainer.groups)
    most_marks = 1 if has_callback or trainer.episodes else most_marks
    clock = time.perf_counter()

    def asks_to_stop() -> bool:
        run, stop = {"run": trainer.so_far()} if needs_run else {}, False
        with placement.together():
            try:
                if callback:
                    metrics = labelled(trainer.grid, trainer.log, -1).isel(step=0)
                    callback(metrics, **run if wants_run else {})
            except StopIteration:
                stop = True
        return bool(placement.largest_anywhere(stop)[0])

    with contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(len(placement.threads()))
        stack.callback(pool.shutdown, cancel_futures=True)
        while marks:
            # A call ends at the last log point within its stride, if there is one.
            reached = [mark for mark in marks[:most_marks] if mark <= trainer.done + stride]
            stops, marks = reached or [trainer.done + stride], marks[len(reached) :]
            steps = stops[-1] - trainer.done
            # A call of the compiled program alone leaves nothing whole to save if it fails.
            with saves.if_it_fails() if saves and trainer.is_on_host else contextlib.nullcontext():
                trainer.advance_to(stops, bool(reached), pool)
            trainer.log_at(reached, pool)
            previous, clock = clock, time.perf_counter()
            spent = trainer.timing.train_s + clock - previous
            trainer.timing = trainer.timing._replace(train_s=spent)
            (seconds,) = placement.largest_anywhere(clock - previous)
            stride = min(max(int(steps * _CALL_SECONDS / seconds), *batches), 16 * stride, longest)
            report(trainer.done)
            with saves.afterwards(lambda: not marks) if saves else contextlib.nullcontext():  # noqa: B023
                if reached and has_callback and asks_to_stop():
                    marks = []


def _takes_run(callback: Any) -> bool:
    # None has no signature, nor have some built-in functions.
    with contextlib.suppress(TypeError, ValueError):
        return "run" in checks.required_by(callback)
    return False
