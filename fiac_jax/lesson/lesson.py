"""The lesson's audit: a counterexample, a traced update, and sound runs against faulty ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.finite.tasks import GOAL, GRID_SIDE, HAZARD, MOVES
from fiac_jax.lesson.lab import MAX_RECEIPTS, ExactOutcome, GreedyRollout, Lab, outcome_in
from fiac_jax.lesson.receipts import GradientCheck, Receipt
from fiac_jax.results.style import COLOURS, Figure, tidy

LIMITS = (
    "This is development evidence on one nine-cell task whose rules are known. It does not show "
    "convergence, an unbiased gradient, or anything about function approximation or other tasks. "
    "A high value, a low TD loss or one good greedy route is not enough to trust a critic. V(0) "
    "aims at a return with no horizon, so its gap from the 24-move return mixes the horizon with "
    "estimation error. Deployment would need further tasks, frozen evaluation and review."
)
SEEDS = (7, 19, 41)
MAX_SEEDS = 8
_CURVE_POINTS = 100
_TRACED_TRANSITION = 40


@dataclass(frozen=True)
class Trial:
    """One run. Each name says which policy and which kind of return its number belongs to."""

    bootstrap_offset: float
    sampled_outcomes_in_training: dict[str, int]
    stochastic_policy_exact_24_moves: ExactOutcome
    greedy_policy: GreedyRollout
    critic_values: np.ndarray  # [cells]: its estimates of the discounted return, with no horizon
    stochastic_policy_probs: np.ndarray  # [cells, actions]
    curve_transitions: list[int]
    curve_exact_24_move_discounted_return: list[float]


@dataclass(frozen=True)
class Pair:
    """A sound and a faulty run at equal seed, rates and budget. Transitions count from 1."""

    seed: int
    sound: Trial
    faulty: Trial
    first_different_target: int | None
    first_different_move: int | None


@dataclass(frozen=True)
class Lesson:
    settings: dict[str, float]
    transitions: int
    probes: dict[str, Receipt]  # at zero weights
    traced_transition: int
    traced: Receipt
    probs_after: np.ndarray  # [actions], at the traced cell
    value_after: float
    finite_differences: GradientCheck
    pairs: list[Pair]
    limits: str = LIMITS


def lesson(seeds: Sequence[int] = SEEDS, transitions: int = 5000, offset: float = 5.0) -> Lesson:
    """Gather the lesson's evidence, with `offset` as the fault."""
    transitions = checks.integer("transitions", transitions, high=MAX_RECEIPTS)
    if not 0 < len(set(seeds)) == len(seeds) <= MAX_SEEDS:
        raise InputError(f"the lesson takes 1 to {MAX_SEEDS} different seeds, not {list(seeds)}")
    lab = Lab(seeds[0])
    probes = {
        "ordinary move": lab.probe(0, "right"),
        f"the same, offset {offset:+g}": lab.probe(0, "right", offset),
        "to the goal (terminal)": lab.probe(7, "right"),
        f"to the goal, offset {offset:+g}": lab.probe(7, "right", offset),
    }
    traced = lab.run(_TRACED_TRANSITION)[-1]
    return Lesson(
        settings=lab.settings,
        transitions=transitions,
        probes=probes,
        traced_transition=_TRACED_TRANSITION,
        traced=traced,
        probs_after=lab.probs[traced.cell],
        value_after=float(lab.values[traced.cell]),
        finite_differences=lab.check_gradients(),
        pairs=[_pair(seed, transitions, offset) for seed in seeds],
    )


def plot_lesson(evidence: Lesson) -> Figure:
    """A row for each seed: the two final grids, and the two learning curves."""
    figure = Figure(width=11.5, height=0.6 + 3.1 * len(evidence.pairs))
    figure.suptitle("Arrows: the stochastic policy's probabilities. Numbers: the critic's values.")
    rows = figure.subplots(len(evidence.pairs), 3, squeeze=False, width_ratios=(1, 1, 1.6))
    for pair, (*grids, curves) in zip(evidence.pairs, rows, strict=True):
        trials = {"sound": pair.sound, f"offset {pair.faulty.bootstrap_offset:+g}": pair.faulty}
        for axes, name, colour, dashes in zip(grids, trials, COLOURS, ("-", "--"), strict=False):
            trial = trials[name]
            _draw_grid(axes, trial, colour)
            axes.set_title(f"Seed {pair.seed}, {name}", fontsize="medium")
            returns = trial.curve_exact_24_move_discounted_return
            curves.plot(trial.curve_transitions, returns, dashes, color=colour, label=name)
        tidy(curves, "Transitions", "Stochastic policy: exact\n24-move discounted return")
        curves.legend(frameon=False, loc="center right")
    return figure


def _pair(seed: int, transitions: int, offset: float) -> Pair:
    (sound, ours), (faulty, theirs) = (_trial(seed, transitions, x) for x in (0.0, offset))

    def first_difference(field: str) -> int | None:
        pairs = enumerate(zip(ours, theirs, strict=True), start=1)
        return next((i for i, (a, b) in pairs if getattr(a, field) != getattr(b, field)), None)

    return Pair(seed, sound, faulty, first_difference("target"), first_difference("action"))


def _trial(seed: int, transitions: int, offset: float) -> tuple[Trial, list[Receipt]]:
    lab = Lab(seed, bootstrap_offset=offset)
    marks = np.unique(np.linspace(0, transitions, _CURVE_POINTS + 1).astype(int)).tolist()
    receipts, curve = [], [lab.evaluate().discounted_return]
    for count in np.diff(marks):
        receipts += lab.run(count)
        curve.append(lab.evaluate().discounted_return)
    ends = Counter(outcome_in(r.next_cell) for r in receipts if r.terminal or r.cut_off)
    counts = {outcome: ends[outcome] for outcome in ("goal", "hazard", "cut off")}
    trial = Trial(offset, counts, lab.evaluate(), lab.greedy(), lab.values, lab.probs, marks, curve)
    return trial, receipts


def _draw_grid(axes: Any, trial: Trial, colour: str) -> None:
    edges = np.arange(GRID_SIDE + 1) - 0.5
    axes.set(xlim=edges[[0, -1]], ylim=edges[[-1, 0]], xticks=edges, yticks=edges, aspect="equal")
    axes.tick_params(length=0, labelbottom=False, labelleft=False)
    axes.grid(color="black")
    for cell, probs in enumerate(trial.stochastic_policy_probs):
        row, column = divmod(cell, GRID_SIDE)
        if cell in (GOAL, HAZARD):
            axes.text(column, row, outcome_in(cell), ha="center", va="center", weight="bold")
            continue
        axes.text(column - 0.45, row - 0.44, f"{trial.critic_values[cell]:z.1f}", va="top", size=9)
        for prob, (down, right) in zip(probs, MOVES.values(), strict=True):
            length, head = 0.42 * prob, 0.14 * prob**0.5
            arrow = {"head_width": head, "head_length": min(head, length), "color": colour}
            axes.arrow(
                column, row, right * length, down * length, length_includes_head=True, **arrow
            )
