"""Many Gymnasium environments, shared out between this process and some workers."""

import contextlib
from typing import Any

import jax
import numpy as np

from fiac_envs.host.batch import Batch
from fiac_envs.host.steps import Ending, Seen, Step
from fiac_envs.host.task import HostTask
from fiac_envs.host.worker import Worker

# With fewer environments, talking to a worker takes longer than a classic task's steps.
_ENVS_FOR_A_WORKER = 16


class Pool:
    """One environment for each of `tasks`. How many processes step them never changes a result.

    Args:
        tasks: they must share their spaces.
        cores: the most processes to use, unless the tasks say how many.
    """

    def __init__(self, tasks: list[HostTask], cores: int) -> None:
        self.task = tasks[0]
        processes = self.task.workers or min(cores, max(len(tasks) // _ENVS_FOR_A_WORKER, 1))
        self._shares = np.array_split(np.arange(len(tasks)), min(processes, len(tasks)))
        self._own, *others = (
            Batch([tasks[i].maker for i in share], self.task.is_masked) for share in self._shares
        )
        with contextlib.ExitStack() as stack:
            stack.callback(self._own.close)
            self._workers = [stack.enter_context(contextlib.closing(Worker(x))) for x in others]
            self.close = stack.pop_all().close

    def reset(self, seeds: np.ndarray) -> Seen:
        """Start an episode in each environment, and seed all of its later ones."""
        return self._converted(_joined(self._each("reset", seeds)))

    def step(self, actions: np.ndarray) -> tuple[Step, list[Ending]]:
        """Step each environment, and list the episodes that ended, in order."""
        steps, endings = zip(*self._each("step", actions), strict=True)
        step = _joined(steps)
        return step._replace(seen=self._converted(step.seen)), [x for some in endings for x in some]

    def _each(self, method: str, rows: np.ndarray) -> list[Any]:
        for worker, share in zip(self._workers, self._shares[1:], strict=True):
            worker.ask(method, rows[share])
        own = getattr(self._own, method)(rows[self._shares[0]])
        return [own, *(worker.answer() for worker in self._workers)]

    def _converted(self, seen: Seen) -> Seen:
        return seen._replace(obs=self.task.observation_space.cast(seen.obs, "the observation"))


def _joined(parts: Any) -> Any:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *x: np.concatenate(x), *parts)
