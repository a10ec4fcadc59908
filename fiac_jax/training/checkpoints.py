"""Keeping a run's progress in a folder: resuming, saving now and then, and stopping on a signal."""

import contextlib
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import filelock

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.results import storage
from fiac_jax.training import loading, placement
from fiac_jax.training.trainer import Trainer

_SAVES_KEPT = 2
# Saves are spaced by this many times their own duration, so they take about 3% of a run.
_SPACING = 30


class Checkpoints:
    """Holds a folder for one run, from entry to exit."""

    def __init__(self, folder: str | os.PathLike[str], trainer: Trainer) -> None:
        self.folder, self.trainer = checks.folder("checkpoint", folder), trainer
        self._stack = contextlib.ExitStack()
        self._due = 0.0
        self._signal = 0

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            with placement.together():
                if placement.is_first_process():
                    stack.enter_context(self._lock())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, raised: Any, *_: Any) -> None:
        self._stack.close()
        if raised is None:
            self._stop_for(self._signal)  # It may have come during the last save.

    def start(self) -> list[int]:
        """Start the trainer from the newest whole save, and return the log points to come."""
        with placement.together():
            saved, damaged = loading.read_newest(self.folder)
            marks = self.trainer.start(saved)
        if placement.is_first_process():
            for path in damaged:
                path.rename(tempfile.mkdtemp(prefix=f"{path.name}.damaged-", dir=self.folder))
            _remove(loading.unfinished_saves(self.folder))
        # Until now there was nothing to save, so a signal could stop the process at once.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._stack.callback(
                    signal.signal, number, signal.signal(number, self._note_signal)
                )
        return marks

    @contextlib.contextmanager
    def if_it_fails(self) -> Iterator[None]:
        """Save if an environment raises in the block. Its exception goes on as it is."""
        try:
            yield
        except Exception as error:
            if not loading.save_path(self.folder, self.trainer.done).exists():
                self._save()
            error.add_note(f"The run was saved: to resume, give {self.folder} as the checkpoint.")
            raise

    @contextlib.contextmanager
    def afterwards(self, is_last: Callable[[], bool]) -> Iterator[None]:
        """After the block, save if it is time, if the block raised, or if a signal came."""
        try:
            yield
        except BaseException as error:
            # An `Exception` is raised on every process. Others would not know to join in.
            if isinstance(error, Exception) or placement.is_only_process():
                self._save()
            raise
        is_due = bool(self.trainer.log.marks) and time.monotonic() >= self._due
        number, should_save = placement.largest_anywhere(self._signal, is_due or is_last())
        if number or should_save:
            self._save()
        self._stop_for(number)

    def _stop_for(self, number: float) -> None:
        if number == signal.SIGINT:
            raise KeyboardInterrupt(f"saved; to resume, give {self.folder} as the checkpoint")
        if number:
            raise SystemExit(128 + int(number))

    def _save(self) -> None:
        started = time.monotonic()
        try:
            storage.write(loading.save_path(self.folder, self.trainer.done), self.trainer.saved())
        finally:
            if placement.is_first_process():
                _remove(loading.unfinished_saves(self.folder))
        if placement.is_first_process():
            _remove(loading.complete_saves(self.folder)[_SAVES_KEPT:])
        self._due = time.monotonic() + _SPACING * (time.monotonic() - started)

    def _note_signal(self, number: int, _: Any) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        self._signal = number

    def _lock(self) -> Any:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
            return filelock.FileLock(self.folder / ".lock").acquire(timeout=0)
        except filelock.Timeout as error:
            raise InputError(f"another job is using the checkpoint folder {self.folder}") from error
        except OSError as error:
            raise OSError(f"cannot write checkpoints in {self.folder}: {error.strerror}") from error


def _remove(paths: list[Path]) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
