"""Steps that were taken on the host, as a task. The one rollout turns them into a trajectory."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from fiac_envs.host.steps import Seen
from fiac_envs.spaces import Value
from fiac_envs.task import Task, Transition


class Recorded(NamedTuple):
    """Each leaf leads with `[T, N]`."""

    action: Any  # as the policy drew it
    reward: Any
    terminated: Any
    truncated: Any
    next_obs: Value  # the true successor
    onward: Seen  # after the reset, where an episode ended


class Recording(NamedTuple):
    """One rollout of `N` environments."""

    start: Seen  # [N, ...]
    is_first: Any  # [N] bool: whether an episode begins at `start`
    steps: Recorded


class Replay(Task):
    """Whatever the action, it gives the next step of its `recording`. A state is what was seen."""

    leaf_fields = (*Task.leaf_fields, "recording")
    recording: Recording

    @classmethod
    def of(cls, task: Task, length: int, num_envs: int) -> Self:
        """With the settings of `task`, and a blank recording."""
        replay = cls()
        for name in (*Task.leaf_fields, *Task.static_fields, "name"):
            setattr(replay, name, getattr(task, name))
        shape = (length, num_envs)
        action = np.zeros((*shape, *task.action_space.shape), task.action_space.drawn_as)
        ends, onward = np.zeros(shape, bool), replay._blank(*shape)
        steps = Recorded(action, np.float32(ends), ends, ends, onward.obs, onward)
        return replay.replace(recording=Recording(replay._blank(num_envs), ends[0], steps))

    def leaves_of(self, recording: Recording) -> dict[int, Any]:
        """What `with_leaves` needs to put `recording` in place of this one's."""
        leaves = jax.tree.leaves(recording)
        return dict(enumerate(leaves, len(jax.tree.leaves(self)) - len(leaves)))

    def reset(self, key: Array) -> Seen:
        """A placeholder: the recording says where a rollout starts."""
        return jax.tree.map(jax.numpy.asarray, self._blank())

    def observe(self, state: Seen) -> Value:
        return state.obs

    def action_mask(self, state: Seen) -> Any:
        return state.mask

    def draw(self, key: Array, shape: tuple[int, ...]) -> Recorded:
        return self.recording.steps

    def transition(self, draws: Any, state: Seen, action: Array, time: Array | int) -> Transition:
        successor = draws.onward._replace(obs=draws.next_obs)
        return Transition(successor, draws.reward, draws.terminated, draws.truncated, draws.onward)

    def _blank(self, *batch: int) -> Seen:
        mask = np.ones((*batch, self.action_space.size), bool) if self.is_masked else None
        return Seen(self.observation_space.zeros(*batch), mask)
