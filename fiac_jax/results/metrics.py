"""The metrics of a run: what each is, and the log that labels them."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fiac_jax.results.points import GridSpec, axes_of, coordinates

if TYPE_CHECKING:
    import xarray as xr

DESCRIPTIONS = {
    "exact_return": "Exact discounted return",
    "episode_return": "Episode return",
    "discounted_return": "Discounted episode return",
    "episode_length": "Episode length (steps)",
    "episodes": "Episodes that ended",
    "eval_return": "Greedy episode return",
    "eval_length": "Greedy episode length (steps)",
    "critic_loss": "Critic loss",
    "explained_variance": "Explained variance",
    "entropy": "Policy entropy (nats)",
    "grad_norm": "Norm of the actor's gradient",
    "diverged": "Diverged",
    "live_steps": "Live steps per seed",
}
# A user's own loss may log these too.
_OF_PPO = {"approx_kl": "KL from the rollout's policy", "clip_fraction": "Share of ratios clipped"}
LOWER_IS_BETTER = ("critic_loss", "grad_norm", "diverged", *_OF_PPO)
DISCOUNTED = ("exact_return", "discounted_return")
INFO = "info_"  # begins the name of a number from the environment's `info`
EVAL = "eval_"  # begins the name of a mean over greedy episodes
_COUNTS = ("diverged", "live_steps", "episodes")


def is_of_episodes(name: str) -> bool:
    """Whether a metric is a mean over the episodes that ended."""
    sums = ("episode_return", "discounted_return", "episode_length")
    return name in sums or name.startswith(INFO)


class Log:
    """The metrics of every seed at every point of a grid, at each log point so far."""

    def __init__(self) -> None:
        self.marks: list[int] = []  # the budget spent at each log point
        self.rows: dict[str, list[np.ndarray]] = {}  # each [*grid, seed]

    def append(self, mark: int, row: dict[str, np.ndarray]) -> None:
        if self.marks:
            row["diverged"] |= self.rows["diverged"][-1]
            row["live_steps"] += self.rows["live_steps"][-1]
        # An `info` may hold a number only now and then, and older releases logged fewer metrics.
        absent = np.full(row["diverged"].shape, np.nan)
        for name in [*(self.rows | row)]:
            values = row[name] if name in row else absent.copy()
            if name not in _COUNTS:
                # An infinity ranks last and, unlike NaN, is not skipped by a later mean.
                values[row["diverged"]] = np.inf if name in LOWER_IS_BETTER else -np.inf
            self.rows.setdefault(name, [absent] * len(self.marks)).append(values)
        self.marks.append(mark)

    def dataset(
        self,
        grid: GridSpec,
        seeds: list[int],
        batches: set[int],
        gamma: float | None,
        start: int = 0,
    ) -> "xr.Dataset":
        """The log points from `start` on, over the grid, `seed` and `step`.

        Args:
            grid, seeds: what was trained.
            batches: the steps in one update, at each point of the grid.
            gamma: the discount of the returns, or None if each point has its own.
            start: the index of the first log point.
        """
        import xarray as xr

        steps = [max(mark - mark % batch for batch in batches) for mark in self.marks[start:]]
        coords = {**coordinates(grid), "seed": seeds, "step": np.array(steps, np.int64)}

        def described(name: str) -> dict[str, Any]:
            label = (DESCRIPTIONS | _OF_PPO).get(name, name)
            if name not in DISCOUNTED:
                return {"long_name": label}
            if gamma is None:
                return {"long_name": f"{label} (each with its own γ)"}
            return {"long_name": f"{label} (γ = {gamma:g})", "gamma": gamma}

        metrics = {
            # A swept setting, such as the `entropy` bonus, takes its name as a dimension.
            f"policy_{name}" if name in coords else name: (
                [*axes_of(grid), "seed", "step"],
                np.stack(self.rows[name][start:], axis=-1),
                described(name),
            )
            for name in DESCRIPTIONS | self.rows
            if name in self.rows
        }
        return xr.Dataset(metrics, coords)
