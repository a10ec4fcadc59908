"""`fiac train` and `fiac compare`."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

from tyro.conf import arg

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.cli.options import (
    DEFAULT_ENV,
    Configures,
    Count,
    Repeatable,
    Task,
    assignments,
    joined,
    settings_of,
)
from fiac_jax.cli.output import Output

if TYPE_CHECKING:
    from fiac_envs import task
    from fiac_jax.algorithms.agent import Agent

_FILES = ("summary.csv", "curves.csv", "aggregate.csv", "curves", "sensitivity", "profiles")
_AGENTS = ("factored_fiac", "fiac", "a2c", "q_td_ac", "v_td_ac", "ppo")


@dataclass(kw_only=True)
class Trains(Configures):
    seeds: Count = 8
    """How many seeds to train."""
    steps: Count = 2_000_000
    """Simulated steps for each seed, such as 2M, 500k or 2e6."""
    grid: Annotated[Repeatable[str], arg(metavar="NAME=A,B ...")] = ()
    """Values to try in all combinations, such as learning_rate=1e-4,5e-4."""
    evaluate: Count | None = None
    """Greedy episodes to play at each log point, for eval_return and the best policy."""
    checkpoint: Annotated[Path | None, arg(metavar="FOLDER")] = None
    """Where to save progress. The same command resumes, and a larger --steps extends."""

    def train_and_report(
        self,
        envs: tuple[str, ...],
        presets: tuple[str, ...],
        folder_for: Callable[[str, str, Output], Path | None],
    ) -> None:
        output = self.output(*_FILES)
        from fiac_jax.cli.summary import report
        from fiac_jax.training.grid import Grid
        from fiac_jax.training.train import train
        from fiac_jax.training.trainer import Trainer

        presets = tuple(name.lower() for name in presets)
        for option, kind, names in (("--agents", "agent", presets), ("--env", "task", envs)):
            if not names or len({name.lower() for name in names}) < len(names):
                raise InputError(f"{option} must name at least one {kind}, and each only once")
        tasks = {name: self.for_task(name).scored_alike(name, presets) for name in envs}
        grid = assignments(self.grid, as_lists=True)
        given = {*assignments(self.set), *["reward_noise"] * (self.reward_noise is not None)}
        for name in grid.keys() & given:
            raise InputError(f"{name} is in --grid, so setting it as well would have no effect")
        if self.checkpoint:
            checks.folder("--checkpoint", self.checkpoint)
        for agents, env in tasks.values():  # Refuse a bad request before the first agent trains.
            for agent in agents:
                Trainer(Grid(agent, env, self.seeds, grid), self.steps, 1, self.evaluate)
        output.record["settings"] = [
            settings_of(x, env) for agents, env in tasks.values() for x in agents
        ]
        options: dict[str, Any] = {"grid": grid, "evaluate": self.evaluate}
        runs = {
            name: {
                preset: train(
                    agent,
                    env,
                    self.steps,
                    self.seeds,
                    checkpoint=folder_for(name, preset, output),
                    **options,
                )
                for preset, agent in zip(presets, agents, strict=True)
            }
            for name, (agents, env) in tasks.items()
        }
        report(runs, output)

    def for_task(self, name: str) -> "Trains":
        return self

    def scored_alike(self, name: str, presets: tuple[str, ...]) -> "tuple[list[Agent], task.Task]":
        agents, env = self.build(name, *presets)
        shared = max(agent.reported_gamma for agent in agents)  # One table needs one discount.
        return [
            x if x.reported_gamma == shared else x.replace(score_gamma=shared) for x in agents
        ], env


@dataclass(kw_only=True)
class Train(Trains, Task):
    """Train one agent over many seeds and settings, and save the run (by default in OUT/run)."""

    agent: str = "fiac"
    """fiac, factored_fiac, a2c, q_td_ac, v_td_ac, ppo, paper_fiac or one_step_ac."""

    def run(self) -> None:
        self.train_and_report(
            (self.env,), (self.agent,), lambda _, __, output: self.checkpoint or output.path("run")
        )


@dataclass(kw_only=True)
class Compare(Trains):
    """Train several agents on one task or more; print tables, and write figures and CSV files."""

    env: Annotated[Repeatable[str], arg(aliases=("--task",), metavar="NAME ...")] = ()
    """Names that `fiac envs` lists, or package.module:name. By default, FrozenLake8x8-v1."""
    agents: Annotated[Repeatable[str], arg(metavar="PRESET ...")] = ()
    """By default factored_fiac fiac a2c q_td_ac v_td_ac ppo. Also paper_fiac, one_step_ac."""
    reward_noise: Annotated[float | None, arg(aliases=("--noise",), metavar="FLOAT")] = None
    """The standard deviation of the noise added to rewards: 0.5 on FrozenLake8x8-v1, else 0."""

    def run(self) -> None:
        envs = joined(self.env, (DEFAULT_ENV,))

        def folder_for(env: str, preset: str, _: Output) -> Path | None:
            return self.checkpoint and self.checkpoint / (quote(env, "") * (len(envs) > 1)) / preset

        self.train_and_report(envs, joined(self.agents, _AGENTS), folder_for)

    def for_task(self, name: str) -> Trains:
        has_noise = "reward_noise" in assignments(self.set) | assignments(self.grid)
        if self.reward_noise is None and not has_noise and name.lower() == DEFAULT_ENV.lower():
            return dataclasses.replace(self, reward_noise=0.5)
        return self
