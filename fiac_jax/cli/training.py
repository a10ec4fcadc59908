"""`fiac train` and `fiac compare`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tyro.conf import arg

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.cli.options import Count, Repeatable, Task, assignments, joined

if TYPE_CHECKING:
    from collections.abc import Callable

    from fiac_jax.cli.output import Output

_FILES = ("summary.csv", "curves.csv", "curves.png", "sensitivity.png")
_AGENTS = ("factored_fiac", "fiac", "a2c", "q_td_ac", "v_td_ac")


@dataclass(kw_only=True)
class Trains(Task):
    seeds: Count = 8
    """How many seeds to train."""
    steps: Count = 2_000_000
    """Simulated steps for each seed, such as 2M, 500k or 2e6."""
    grid: Annotated[Repeatable[str], arg(metavar="NAME=A,B ...")] = ()
    """Values to try in all combinations, such as learning_rate=1e-4,5e-4."""
    checkpoint: Annotated[Path | None, arg(metavar="FOLDER")] = None
    """Where to save progress. The same command resumes, and a larger --steps extends."""

    def train_and_report(
        self, presets: tuple[str, ...], folder_for: "Callable[[str, Output], Path | None]"
    ) -> None:
        output = self.output(*_FILES)
        from fiac_jax.cli.summary import report
        from fiac_jax.training.grid import Grid
        from fiac_jax.training.train import train
        from fiac_jax.training.trainer import Trainer

        presets = tuple(name.lower() for name in presets)
        if not presets or len(set(presets)) < len(presets):
            raise InputError("--agents must name at least one agent, and each only once")
        agents, env = self.build(*presets)
        grid = assignments(self.grid, as_lists=True)
        given = {*assignments(self.set), *["reward_noise"] * (self.reward_noise is not None)}
        for name in grid.keys() & given:
            raise InputError(f"{name} is in --grid, so setting it as well would have no effect")
        if self.checkpoint:
            checks.folder("--checkpoint", self.checkpoint)
        gammas = {agent.reported_gamma for agent in agents}
        shared = max(gammas)  # One table needs one discount.
        agents = [
            x if x.reported_gamma == shared else x.replace(score_gamma=shared) for x in agents
        ]
        for agent in agents:  # Refuse a bad request before the first agent trains.
            Trainer(Grid(agent, env, self.seeds, grid), self.steps, log_points=1)
        runs = {
            name: train(
                agent,
                env,
                self.steps,
                self.seeds,
                grid=grid,
                checkpoint=folder_for(name, output),
            )
            for name, agent in zip(presets, agents, strict=True)
        }
        report(runs, output)


@dataclass(kw_only=True)
class Train(Trains):
    """Train one agent over many seeds and settings, and save the run (by default in OUT/run)."""

    agent: str = "fiac"
    """fiac, factored_fiac, a2c, q_td_ac, v_td_ac, ppo, paper_fiac or one_step_ac."""

    def run(self) -> None:
        self.train_and_report(
            (self.agent,), lambda _, output: self.checkpoint or output.path("run")
        )


@dataclass(kw_only=True)
class Compare(Trains):
    """Train several agents on one task; print a table, and write a figure and CSV files."""

    agents: Annotated[Repeatable[str], arg(metavar="PRESET ...")] = ()
    """By default factored_fiac fiac a2c q_td_ac v_td_ac. Also ppo, paper_fiac, one_step_ac."""
    reward_noise: Annotated[float | None, arg(aliases=("--noise",), metavar="FLOAT")] = None
    """The standard deviation of the noise added to rewards: 0.5 on FrozenLake8x8-v1, else 0."""

    def run(self) -> None:
        has_noise = "reward_noise" in assignments(self.set) | assignments(self.grid)
        if self.reward_noise is None and not has_noise and self.env.lower() == Compare.env.lower():
            self.reward_noise = 0.5
        self.train_and_report(
            joined(self.agents, _AGENTS), lambda name, _: self.checkpoint and self.checkpoint / name
        )
