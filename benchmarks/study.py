"""The paper's five tasks and its feature ablation, beside `ppo` and `factored_fiac`.

Results are kept in `benchmarks/results/`, so a second call resumes or only prints. Delete a file
there to measure it again.
"""

import functools
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from matplotlib.ticker import EngFormatter

import fiac_jax as fj
from benchmarks.protocol import Results, Task, as_array, measure, print_table, summary, tune
from fiac_jax.algorithms.presets import IN_TASK_UNITS
from fiac_jax.results.style import Figure, line_styles, tidy

FIGURES = Path(__file__).parent.parent / "docs" / "figures"
TASKS = {
    "Umbrella": Task("Umbrella", 0.0, 80_000),
    "noisy FrozenLake": Task("FrozenLake8x8-v1", 0.5, 1_000_000, cap=5),
    "FrozenLake": Task("FrozenLake8x8-v1", 0.0, 1_000_000, cap=5),
    "noisy CartPole": Task("CartPole-v1", 2.0, 300_000, cap=4),
    "CartPole": Task("CartPole-v1", 0.0, 300_000, cap=4),
}
ABLATION = {
    "states": fj.Window(states=20),
    "actions": fj.Window(actions=20),
    "rewards": fj.Window(rewards=20),
    "actions, rewards": fj.Window(actions=20, rewards=20),
    "states, rewards": fj.Window(states=20, rewards=20),
    "states, actions, rewards": fj.Window(states=20, actions=20, rewards=20),
}
AS_IN_THE_PAPER = IN_TASK_UNITS | {"critic_rate_ratio": 1, "entropy": 1e-3}
PUBLISHED = {"episodic": True, "num_envs": 1, "max_grad_norm": None}
PAPER_NETWORK = fj.MLP((256, 256, 256), layer_norm=True)
SEEDS = 12
_PAPER_GRIDS = {
    "Umbrella": ([5e-5, 1e-4, 2.5e-4], [0, 1e-4], [0, 0.95]),
    "FrozenLake8x8-v1": ([1e-4, 2.5e-4, 5e-4], [1e-4, 5e-4, 1e-3, 2.5e-3], [0, 0.75, 0.9, 0.95]),
    "CartPole-v1": ([2.5e-4, 5e-4, 1e-3], [1e-3, 2.5e-3], [0, 0.75, 0.9, 0.95]),
}


def agents_for(task, paper_size=False):
    """Each agent by its label. Those not in their published form stream and subtract a baseline."""
    shared = AS_IN_THE_PAPER | {"network": PAPER_NETWORK if paper_size else fj.MLP()}
    is_short = task.name == "Umbrella"
    streaming = {"num_envs": 1, "rollout": 50} if is_short else {"num_envs": 4}
    streaming |= {"max_grad_norm": 0.5}
    sized = {"embed": 32 if paper_size else 8}
    unbased = {
        "FIAC": functools.partial(fj.fiac, **sized),
        "Q-TD-AC": functools.partial(fj.q_td_ac, **sized),
        "V-TD-AC": fj.v_td_ac,
    }
    if is_short:
        for label, hidden in (("FIAC, final reward", False), ("FIAC, hidden at first", True)):
            unbased[label] = functools.partial(fj.fiac, feature=fj.FinalReward(hidden), **sized)
    published = {k: make(baseline=False, **PUBLISHED, **shared) for k, make in unbased.items()}
    published["A2C"] = fj.a2c(lam=1.0, **PUBLISHED, **shared)
    others = {**unbased, "A2C": fj.a2c, "factored_fiac": fj.factored_fiac}
    return {
        **{f"{label} (published)": agent for label, agent in published.items()},
        **{label: make(**streaming, **shared) for label, make in others.items()},
        "PPO": fj.ppo(**streaming, **shared, minibatches=2 if is_short else 4),
    }


def grid_for(label, task, full=False):
    """Six settings for every agent, or with `full`, the paper's ranges."""
    if full:
        grid = dict(zip(("learning_rate", "entropy", "lam"), _PAPER_GRIDS[task.name], strict=True))
        return grid | {"lam": [1.0]} if label == "A2C (published)" else grid
    if task.name == "Umbrella":  # One step in 50 matters, so the critic may need to lead.
        lam = 1.0 if label == "A2C (published)" else 0.95
        rates = {"learning_rate": [1e-4, 3e-4, 1e-3], "critic_learning_rate": [1e-3, 1e-2]}
        return rates | {"lam": [lam]}
    if label == "A2C (published)":  # Its λ is 1 by definition.
        return {"learning_rate": [1e-4, 2.5e-4, 5e-4, 1e-3, 2e-3, 3e-3]}
    return {"learning_rate": [2.5e-4, 1e-3, 3e-3], "lam": [0.5, 0.95]}


def tuned(results, task_label, label, full=False):
    """The record of one agent on one task, tuned on other seeds than it is reported on."""
    task = TASKS[task_label]
    task = task._replace(budget=5 * task.budget) if full else task
    agent = agents_for(task, paper_size=full)[label]

    def tune_then_measure():
        settings = tune(agent, task, grid_for(label, task, full), seeds=10 if full else 2)
        return measure(agent, task, SEEDS, settings)

    return results.get(f"{task_label}: {label}", tune_then_measure)


def main_study(results, full):
    return {
        name: {label: tuned(results, name, label, full) for label in agents_for(task)}
        for name, task in TASKS.items()
    }


def ablation(results, full):
    """Other features in the published FIAC, at the settings tuned for its own."""
    name = "noisy FrozenLake"
    own = tuned(results, name, "FIAC (published)", full)
    task = TASKS[name]._replace(budget=own["budget"])
    agent = agents_for(task, paper_size=full)["FIAC (published)"]
    records = {"states, actions": own, "none": tuned(results, name, "Q-TD-AC (published)", full)}
    for label, feature in ABLATION.items():
        other = agent.replace(feature=feature)
        run = functools.partial(measure, other, task, SEEDS, own["settings"])
        records[label] = results.get(f"ablation: {label}", run)
    return {f"{name}, by feature": records}


def at_paper_size(results, full):
    """The main contrast with the paper's networks, at one untuned setting within its ranges."""
    task = TASKS["noisy FrozenLake"]._replace(budget=200_000)
    agents, records = agents_for(task, paper_size=True), {}
    for label in ("FIAC (published)", "Q-TD-AC (published)", "A2C (published)", "factored_fiac"):
        settings = {"learning_rate": 2.5e-4, "lam": 1.0 if label.startswith("A2C") else 0.9}
        run = functools.partial(measure, agents[label], task, 10, settings)
        records[label] = results.get(f"paper size: {label}", run)
    return {"noisy FrozenLake, the paper's networks": records}


def show(by_task):
    labels = dict.fromkeys(label for records in by_task.values() for label in records)

    def cell(record):
        return (
            ""
            if record is None
            else summary(record) + f" ({record['short']})" * bool(record["short"])
        )

    rows = (
        [label, *(cell(records.get(label)) for records in by_task.values())] for label in labels
    )
    print_table(["", *by_task], rows)


def plot(panels, path):
    """A row of panels for each dict in `panels`, with one legend a row."""
    figure = Figure(width=4 + 3 * max(map(len, panels)), height=3.3 * len(panels))
    for row, by_task in zip(np.ravel(figure.subfigures(len(panels))), panels, strict=True):
        styles = dict(zip(dict.fromkeys(k for x in by_task.values() for k in x), line_styles()))  # noqa: B905
        lines = {}
        for axes, name in zip(np.ravel(row.subplots(1, len(by_task))), by_task, strict=True):
            for label, record in by_task[name].items():
                curve = fj.iqm(as_array(record))
                (lines[label],) = axes.plot(curve["step"], curve["iqm"], **styles[label])
                band = {"color": styles[label]["color"], "alpha": 0.12, "linewidth": 0}
                axes.fill_between(curve["step"], curve["low"], curve["high"], **band)
            axes.set_title(name, fontsize="medium")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            tidy(axes, "Live steps", "Episode return" if "CartPole" in name else "Exact return")
        row.legend(
            lines.values(), lines, loc="outside right center", frameon=False, fontsize="small"
        )
    FIGURES.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)


def main(part: Literal["tasks", "ablation", "paper-size"] = "tasks", /, full: bool = False):
    """Run one part of the study.

    Args:
        part: which part.
        full: the paper's networks and search ranges, and five times the steps: weeks on a CPU.
    """
    name = "study_full" if full else "study"
    run = {"tasks": main_study, "ablation": ablation, "paper-size": at_paper_size}[part]
    by_task = run(Results(name), full)
    show(by_task)
    panels = [by_task]
    if part == "tasks":
        panels = [
            {
                t: {k: v for k, v in x.items() if ("published" in k) == kind}
                for t, x in by_task.items()
            }
            for kind in (True, False)
        ]
    plot(panels, FIGURES / f"{name}_{part.replace('-', '_')}.png")


if __name__ == "__main__":
    tyro.cli(main)
