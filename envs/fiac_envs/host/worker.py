"""A process that steps a `Batch`. This module must not import JAX, which would slow its start.

`multiprocessing` does not fit: forking can deadlock once JAX has started its threads, and spawning
runs the user's script again.
"""

import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
import time
import traceback
from typing import Any

import cloudpickle

from fiac_envs import checks
from fiac_envs.checks import InputError

_SECONDS_TO_CLOSE = 10
_SECONDS_TO_POLL = 0.002


class Worker:
    """Calls the methods of a copy of `batch` in another process, which ends when this one does."""

    def __init__(self, batch: Any) -> None:
        try:
            self._first = cloudpickle.dumps(batch)
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"this environment cannot go to another process, so pass workers=1: {error}"
            ) from error
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )

    def ask(self, method: str, argument: Any) -> None:
        """Start a call, whose result `answer` waits for."""
        with contextlib.suppress(BrokenPipeError):  # `answer` says why.
            _send(self._process.stdin, (self._first, method, argument))
        self._first = b""

    def answer(self) -> Any:
        try:
            result, failure = _receive(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            raise RuntimeError(f"an environment's process ended with status {status}") from None
        if failure is None:
            return result
        raise pickle.loads(result) from RuntimeError(f"in a worker process:\n{failure}")

    def close(self) -> None:
        try:
            self._process.communicate(timeout=_SECONDS_TO_CLOSE)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self._process.kill()
            self._process.wait()


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an environment prints must not mix with the answers.
    for number in (signal.SIGINT, signal.SIGTERM):  # The parent saves first, and then closes us.
        signal.signal(number, lambda *_: None)
    with contextlib.suppress(EOFError, BrokenPipeError), contextlib.ExitStack() as stack:
        while True:
            first, method, argument = _receive(sys.stdin.buffer)
            try:
                if first:
                    batch = stack.enter_context(contextlib.closing(pickle.loads(first)))
                answer: Any = getattr(batch, method)(argument), None
            except Exception as error:
                answer = _pickled(error), traceback.format_exc()
            _send(answers, answer)


def _pickled(error: Exception) -> bytes:
    """`error`, or its words if it would not survive the journey."""
    try:
        pickle.loads(pickled := cloudpickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {checks.short(error, 1000)}"))
    return pickled


def _receive(pipe: Any) -> Any:
    """Poll before sleeping. A sleeper wakes late, and often on the core of whoever woke it."""
    if hasattr(select, "poll"):  # Windows cannot poll a pipe.
        poller, deadline = select.poll(), time.perf_counter() + _SECONDS_TO_POLL
        poller.register(pipe, select.POLLIN)
        while not poller.poll(0) and time.perf_counter() < deadline:
            pass
    return pickle.load(pipe)


def _send(pipe: Any, message: Any) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


if __name__ == "__main__":
    _serve()
