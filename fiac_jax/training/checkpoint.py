"""Keeping a job's progress in a folder: resuming, saving now and then, and stopping on a signal."""

import contextlib
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import filelock

from fiac_envs.checks import InputError
from fiac_jax.training import placement, saves, storage
from fiac_jax.training.job import Job

_SAVES_KEPT = 2
# Saves are spaced by this many times their own duration, so they take about 3% of a run.
_SPACING = 30


class Checkpoints:
    """Holds a folder for one job, and resumes the job from it on entry."""

    def __init__(self, folder: str | os.PathLike[str], job: Job) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise InputError(f"checkpoint must be the path of a folder, not {folder!r}")
        self.folder, self.job = Path(folder).expanduser(), job
        self._due = 0.0
        self._signal = 0

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            with placement.together():
                if placement.is_first_process():
                    stack.enter_context(self._lock())
            with placement.together():
                saved, damaged = saves.read_newest(self.folder)
                if saved:
                    self.job.resume(saved)
            if placement.is_first_process():
                for path in damaged:
                    path.rename(tempfile.mkdtemp(prefix=f"{path.name}.damaged-", dir=self.folder))
                _remove(saves.unfinished_saves(self.folder))
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._note_signal))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, raised: Any, *_: Any) -> None:
        self._stack.close()
        if raised is None:
            self._stop_for(self._signal)  # It may have come during the last save.

    @contextlib.contextmanager
    def afterwards(self, is_last: bool) -> Iterator[None]:
        """After the block, save if it is time, if the block raised, or if a signal came."""
        try:
            yield
        except BaseException:
            if placement.is_only_process():  # Others would not know to join in.
                self._save()
            raise
        is_due = bool(self.job.log.marks) and time.monotonic() >= self._due
        number, should_save = placement.largest_anywhere(self._signal, is_due or is_last)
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
            storage.write(saves.save_path(self.folder, self.job.done), self.job.saved())
        finally:
            if placement.is_first_process():
                _remove(saves.unfinished_saves(self.folder))
        if placement.is_first_process():
            _remove(saves.complete_saves(self.folder)[_SAVES_KEPT:])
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
