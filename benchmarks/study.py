"""The paper's five tasks and its feature ablation, beside `ppo` and `factored_fiac`.

Results are kept in `benchmarks/results/`, so a second call resumes or only prints. Delete a file
there to measure it again.
"""

import functools
import itertools
import re
from pathlib import Path
from typing import Literal

import tyro
from matplotlib.ticker import EngFormatter

import fiac_jax as fj
from benchmarks.protocol import Task, as_array, measure, print_table, summary, tune
from benchmarks.records import Results
from fiac_jax.algorithms.presets import IN_TASK_UNITS
from fiac_jax.results.style import band, canvas, legend, line_styles, tidy

FIGURES = Path(__file__).parent.parent / "docs" / "figures"
TASKS = {
    "Umbrella": Task("Umbrella", 0.0, 100_000),
    "noisy FrozenLake": Task("FrozenLake8x8-v1", 0.5, 1_000_000, cap=4),
    "FrozenLake": Task("FrozenLake8x8-v1", 0.0, 1_000_000, cap=4),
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
PUBLISHED = IN_TASK_UNITS | {
    "episodic": True,
    "num_envs": 1,
    "max_grad_norm": None,
    "critic_rate_ratio": 1,
}
PAPER_NETWORK = fj.MLP((256, 256, 256), layer_norm=True)
SEEDS, TUNING_SEEDS, SETTINGS = 12, 6, 6
# The paper's ranges of the rate, the entropy bonus and λ.
_LAMS = [0, 0.75, 0.9, 0.95]
_RANGES = {
    "Umbrella": ([5e-5, 1e-4, 2.5e-4], [0, 1e-4], [0, 0.95]),
    "noisy FrozenLake": ([1e-4, 2.5e-4, 5e-4], [1e-4, 5e-4, 1e-3, 2.5e-3], _LAMS),
    "FrozenLake": ([1e-4, 2.5e-4, 5e-4], [1e-4, 5e-4, 1e-3], _LAMS),
    **dict.fromkeys(("noisy CartPole", "CartPole"), ([2.5e-4, 5e-4, 1e-3], [1e-3, 2.5e-3], _LAMS)),
}
UNTUNED = {
    "ppo": fj.ppo(),
    "ppo with the model": fj.ppo(reward_model=fj.RewardModel()),
    "factored_fiac": fj.factored_fiac(),
}


def published(name, full=False):
    """The paper's agents for a task. All have its LayerNorm, and on Umbrella its whole networks."""
    is_large = full or name == "Umbrella"
    shared = PUBLISHED | {"network": PAPER_NETWORK if is_large else fj.MLP(layer_norm=True)}
    window = shared | {"baseline": False, "embed": 32 if is_large else 8}
    agents = {
        "FIAC": fj.fiac(**window),
        "Q-TD-AC": fj.q_td_ac(**window),
        "V-TD-AC": fj.v_td_ac(baseline=False, **shared),
        "A2C": fj.a2c(lam=1.0, **shared),
    }
    if name == "Umbrella":
        for label, hidden in (("FIAC, final reward", False), ("FIAC, hidden at first", True)):
            agents[label] = fj.fiac(feature=fj.FinalReward(hidden), **window)
    return agents


def points_for(name, label, full=False):
    """Six points that spread evenly over each of the paper's ranges, or with `full`, them all."""
    rates, bonuses, lams = _RANGES[name]
    lams = [1.0] if label == "A2C" else lams  # Its λ is 1 by definition.

    def spread(values, order):
        return [values[round(i * (len(values) - 1) / (SETTINGS - 1))] for i in order]

    thinned = zip(
        2 * rates, spread(bonuses, (3, 0, 4, 1, 5, 2)), spread(lams, range(6)), strict=True
    )
    chosen = itertools.product(rates, bonuses, lams) if full else thinned
    return [dict(zip(("learning_rate", "entropy", "lam"), x, strict=True)) for x in chosen]


def task_for(name, full):
    return TASKS[name]._replace(budget=5 * TASKS[name].budget) if full else TASKS[name]


def recorded(results, key, agent, task, settings=None):
    given = {"agent": agent.replace(**settings or {}), "task": task, "seeds": SEEDS}
    return results.get(key, functools.partial(measure, agent, task, SEEDS, settings), **given)


def tuned(results, name, label, full=False):
    """The record of a published agent, tuned on other seeds than it is reported on."""
    agent, task, points = (
        published(name, full)[label],
        task_for(name, full),
        points_for(name, label, full),
    )
    given = {"agent": agent, "task": task, "points": points, "seeds": 10 if full else TUNING_SEEDS}
    search = results.get(f"{name}: {label}, search", functools.partial(tune, **given), **given)
    return recorded(results, f"{name}: {label}", agent, task, search["best"])


def main_study(results, full, only):
    def of_task(name):
        records = {label: tuned(results, name, label, full) for label in published(name)}
        for label, agent in UNTUNED.items():
            records[label] = recorded(results, f"{name}: {label}", agent, task_for(name, full))
        return records

    return {name: of_task(name) for name in TASKS if re.search(only, name)}


def ablation(results, full):
    """Other features in the published FIAC, at the settings tuned for its own."""
    name = "noisy FrozenLake"
    own, agent = tuned(results, name, "FIAC", full), published(name, full)["FIAC"]
    records = {"states, actions": own, "none": tuned(results, name, "Q-TD-AC", full)}
    for label, feature in ABLATION.items():
        work = (agent.replace(feature=feature), task_for(name, full), own["settings"])
        records[label] = recorded(results, f"ablation: {label}", *work)
    return {f"{name}, by feature": records}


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


def plot(by_task, path):
    figure, panels = canvas(None, len(by_task), size=(3.8, 3), share="")
    labels = dict.fromkeys(label for records in by_task.values() for label in records)
    styles = dict(zip(labels, line_styles(), strict=False))
    for axes, (name, records) in zip(panels, by_task.items(), strict=True):
        for label, record in records.items():
            curve = fj.iqm(as_array(record))
            band(
                axes,
                curve["step"],
                [curve[x] for x in ("iqm", "low", "high")],
                label,
                styles[label],
            )
        axes.set_title(name, fontsize="medium")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        tidy(axes, "Live steps", "Episode return" if "CartPole" in name else "Exact return")
    legend(figure, panels)
    FIGURES.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)


def main(part: Literal["tasks", "ablation"] = "tasks", /, only: str = "", full: bool = False):
    """Run one part of the study.

    Args:
        part: which part.
        only: a regular expression that picks tasks by name.
        full: the paper's networks and all its settings, for five times the steps: weeks on a CPU.
    """
    name = "study_full" if full else "study"
    results = Results(name)
    by_task = main_study(results, full, only) if part == "tasks" else ablation(results, full)
    show(by_task)
    shown = {
        task: {k: x for k, x in records.items() if k not in UNTUNED}
        for task, records in by_task.items()
    }
    plot(shown, FIGURES / f"{name}_{part}.png")


if __name__ == "__main__":
    tyro.cli(main)
