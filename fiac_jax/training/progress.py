"""The progress bar."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from rich import progress
from rich.console import Console


class PatientConsole(Console):
    """When its reader has gone, as `head` does, it discards the rest, and the work goes on."""

    def on_broken_pipe(self) -> None:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())


@contextlib.contextmanager
def progress_bar(label: str, steps: int, show: bool) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the steps done.

    A log file gets a plain line for each tenth. So does a notebook, where a bar needs ipywidgets.
    """
    console = PatientConsole(stderr=True, quiet=not show, markup=False, highlight=False)
    if show and console.is_terminal:
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
        )
        with progress.Progress(*columns, console=console, refresh_per_second=4) as bar:
            task = bar.add_task(label, total=None)  # It pulses while compiling.
            yield lambda done: bar.update(task, total=steps, completed=done)
        return

    tenths_shown = 0

    def print_line(done: int) -> None:
        nonlocal tenths_shown
        if 10 * done // steps > tenths_shown:
            tenths_shown = 10 * done // steps
            console.print(f"{label}: {done:,} of {steps:,} steps", soft_wrap=True)

    yield print_line
