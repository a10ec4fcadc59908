"""From what the compiled program tallies to labelled metrics."""

import itertools
from concurrent.futures import Executor
from typing import TYPE_CHECKING

import numpy as np

from fiac_envs.env import Env
from fiac_envs.exact import require_finite, state_values
from fiac_jax.agents.learner import Info
from fiac_jax.training.sweep import Point, Sweep

if TYPE_CHECKING:
    import xarray as xr

DESCRIPTIONS = {
    "exact_return": "Exact discounted return",
    "episode_return": "Episode return",
    "discounted_return": "Discounted episode return",
    "episode_length": "Episode length (steps)",
    "critic_loss": "Critic loss",
    "entropy": "Policy entropy (nats)",
    "grad_norm": "Norm of the actor's gradient",
    "diverged": "Diverged",
    "live_steps": "Live steps per seed",
}
LOWER_IS_BETTER = ("critic_loss", "grad_norm", "diverged")
_STATES_PER_SOLVE = 4096


def measure(
    tally: np.ndarray, finite: np.ndarray, exact_return: np.ndarray | None, updates: int
) -> dict[str, np.ndarray]:
    """One log interval's metrics, each `[members]`."""
    with np.errstate(invalid="ignore", divide="ignore"):
        totals = tally.astype(np.float64).sum(axis=1)
        total = Info(*totals.T)
        metrics = {
            "episode_return": total.episode_return / total.episodes,
            "discounted_return": total.discounted_return / total.episodes,
            "episode_length": total.episode_length / total.episodes,
            "critic_loss": total.critic_loss / total.live_steps,
            "entropy": total.entropy / total.live_steps,
            "grad_norm": total.grad_norm / updates,
            "live_steps": total.live_steps.round(),
            "diverged": ~(finite & np.isfinite(totals).all(axis=-1)),
        }
    measured = metrics if exact_return is None else {"exact_return": exact_return, **metrics}
    return {name: np.asarray(values) for name, values in measured.items()}


def exact_returns(points: list[Point], probs: np.ndarray, pool: Executor) -> np.ndarray:
    """The discounted return of each policy in `[members, states, actions]`, point by point."""
    seeds, per_solve = len(probs) // len(points), max(1, _STATES_PER_SOLVE // probs.shape[1])
    gamma = np.repeat([point.agent.gamma for point in points], seeds)

    def solve(env: Env, members: slice) -> np.ndarray:
        mdp, policies = require_finite(env, "exact_return"), probs[members].astype(np.float64)
        policies[~np.isfinite(policies)] = 1  # The log masks a diverged seed.
        policies /= policies.sum(axis=-1, keepdims=True)
        return state_values(mdp, policies, gamma[members]) @ mdp.start

    solves, end = [], 0
    for env, alike in itertools.groupby(point.env for point in points):
        start, end = end, end + seeds * len(list(alike))
        firsts = range(start, end, per_solve)
        solves += [pool.submit(solve, env, slice(i, min(i + per_solve, end))) for i in firsts]
    return np.concatenate([task.result() for task in solves])


class Log:
    """The metrics of every member at each log point so far."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.marks: list[int] = []  # the budget spent at each log point
        self.rows: dict[str, list[np.ndarray]] = {}  # each [*grid, seed]

    def append(self, mark: int, by_group: list[dict[str, np.ndarray]]) -> None:
        row = {
            name: self.sweep.arrange([group[name] for group in by_group]) for name in by_group[0]
        }
        if self.marks:
            row["diverged"] |= self.rows["diverged"][-1]
            row["live_steps"] += self.rows["live_steps"][-1]
        for name, values in row.items():
            if name not in ("diverged", "live_steps"):
                # An infinity ranks last and, unlike NaN, is not skipped by a later mean.
                values[row["diverged"]] = np.inf if name in LOWER_IS_BETTER else -np.inf
            self.rows.setdefault(name, []).append(values)
        self.marks.append(mark)

    def dataset(self, start: int = 0) -> "xr.Dataset":
        """The log points from `start` on, over `(*grid, seed, step)`."""
        import xarray as xr

        sweep = self.sweep
        firsts = (sweep.points[group[0]] for group in sweep.groups)
        batches = {agent.batch_in(env) for agent, env in firsts}
        steps = [max(mark - mark % batch for batch in batches) for mark in self.marks[start:]]
        coords = {**sweep.grid, "seed": sweep.seeds, "step": np.array(steps, np.int64)}
        metrics = {
            # A swept `entropy` bonus takes that name as a dimension.
            f"policy_{name}" if name in coords else name: (
                list(coords),
                np.stack(rows[start:], axis=-1),
                {"long_name": DESCRIPTIONS[name]},
            )
            for name in DESCRIPTIONS
            if (rows := self.rows.get(name))
        }
        return xr.Dataset(metrics, coords)
