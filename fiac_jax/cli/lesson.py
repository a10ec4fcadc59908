"""`fiac lesson`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from tyro.conf import arg

from fiac_jax.cli.options import Count, Repeatable, Writes, joined
from fiac_jax.cli.output import say, show_table

if TYPE_CHECKING:
    from fiac_jax.lesson import lesson


@dataclass(kw_only=True)
class Lesson(Writes):
    """Show on a nine-cell grid how a faulty critic misleads its actor, and how to catch it."""

    seeds: Annotated[Repeatable[int], arg(metavar="SEED ...")] = ()
    """The seeds of the sound and the faulty runs: by default 7, 19 and 41."""
    transitions: Count = 5000
    """The budget of each run."""
    offset: float = 5.0
    """The fault: it is added to every nonterminal next value."""

    def run(self) -> None:
        output = self.output("lesson.json", "lesson")
        from fiac_jax.lesson.lesson import SEEDS, lesson, plot_lesson

        evidence = lesson(joined(self.seeds, SEEDS), self.transitions, self.offset)
        output.write_json("lesson.json", evidence)
        output.write_figure("lesson", plot_lesson(evidence))
        _show_probes(evidence)
        _show_traced_update(evidence)
        _show_runs(evidence)
        say(f"What this does not establish\n{evidence.limits}\n")
        output.finish()


def _show_probes(evidence: "lesson.Lesson") -> None:
    show_table(
        "1. Read-only probes at zero weights, with the uniform policy",
        ["move", "cells", "reward", "target y", "δ", "the actor would"],
        (
            (name, f"{r.cell} → {r.next_cell}", r.reward, r.target, r.delta, _push(r.delta))
            for name, r in evidence.probes.items()
        ),
    )


def _push(delta: float) -> str:
    return "leave it" if delta == 0 else "reinforce it" if delta > 0 else "discourage it"


def _show_traced_update(evidence: "lesson.Lesson") -> None:
    r, check = evidence.traced, evidence.finite_differences
    show_table(
        f"2. Transition {evidence.traced_transition} of seed {evidence.pairs[0].seed}, sound: cell "
        f"{r.cell} → {r.next_cell} by action {r.action} at t = {r.t}, reward {r.reward:g}",
        ["quantity (actions: up, right, down, left)", "value"],
        [
            ("stochastic policy, before", r.probs),
            (f"V({r.cell}), before", r.value),
            (f"V({r.next_cell}), before", r.next_value),
            ("target y", r.target),
            ("δ = y − V", r.delta),
            ("actor: ascent direction γᵗ δ ∇ log π", r.actor_ascent[r.cell]),
            ("  by finite differences", check.actor[r.cell]),
            ("  largest gap over 36 coefficients", check.actor_error),
            ("critic: gradient to descend, V − y", r.critic_gradient[r.cell]),
            ("  by finite differences", check.critic[r.cell]),
            ("  largest gap over 9 coefficients", check.critic_error),
            ("stochastic policy, after", evidence.probs_after),
            (f"V({r.cell}), after", evidence.value_after),
        ],
    )


def _show_runs(evidence: "lesson.Lesson") -> None:
    for number, pair in enumerate(evidence.pairs, 3):
        sound, faulty = (_measures(trial) for trial in (pair.sound, pair.faulty))
        show_table(
            f"{number}. Seed {pair.seed}, {evidence.transitions:,} transitions. "
            f"Targets first differ {_when(pair.first_different_target)}, "
            f"and moves {_when(pair.first_different_move)}.",
            ["policy and measure", "sound", f"offset {pair.faulty.bootstrap_offset:+g}"],
            ((name, sound[name], faulty[name]) for name in sound),
        )


def _when(transition: int | None) -> str:
    return "nowhere" if transition is None else f"at transition {transition}"


def _measures(trial: "lesson.Trial") -> dict[str, object]:
    exact, greedy = trial.stochastic_policy_exact_24_moves, trial.greedy_policy
    counts = trial.sampled_outcomes_in_training
    return {
        **{f"sampled in training: {outcome} (episodes)": n for outcome, n in counts.items()},
        "final stochastic, exact over 24 moves: P(goal)": f"{exact.goal:z.4f}",
        "final stochastic, exact over 24 moves: P(hazard)": f"{exact.hazard:z.4f}",
        "final stochastic, exact over 24 moves: P(neither)": f"{exact.neither:z.4f}",
        "final stochastic, exact over 24 moves: discounted return": exact.discounted_return,
        "final greedy: outcome": greedy.outcome,
        "final greedy: undiscounted return": greedy.undiscounted_return,
        "critic's V(0): discounted, no horizon": float(trial.critic_values[0]),
    }
