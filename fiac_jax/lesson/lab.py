"""`Lab`: the one-step actor-critic on the hazard grid, one transition at a time."""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.finite.exact import evaluate_exact
from fiac_envs.finite.tasks import GOAL, HAZARD, MOVE_LIMIT, MOVES, hazard_grid
from fiac_jax.algorithms.agent import Agent
from fiac_jax.algorithms.presets import one_step_ac
from fiac_jax.algorithms.state import RunnerState, init
from fiac_jax.lesson import receipts
from fiac_jax.lesson.receipts import GradientCheck, Receipt

SLOTS = 3
MAX_RECEIPTS = 1_000_000
_SETTINGS = ("learning_rate", "critic_learning_rate", "gamma", "bootstrap_offset")


class GreedyRollout(NamedTuple):
    """The path of the greedy policy, which is not the policy that training samples from."""

    cells: list[int]
    outcome: str  # "goal", "hazard" or "cut off"
    undiscounted_return: float


class ExactOutcome(NamedTuple):
    """The stochastic policy over 24 moves, with no value after them."""

    goal: float
    hazard: float
    neither: float
    discounted_return: float


class Capture(NamedTuple):
    """A complete checkpoint: settings, weights, position and random state."""

    agent: Agent
    state: RunnerState
    last_receipt: Receipt | None
    provenance: str = "practice"


class Lab:
    """`one_step_ac` on the hazard grid, for a prompt or a notebook.

    It takes the same transitions as `train` does for the same seed. Its settings are
    `learning_rate`, `critic_learning_rate`, `gamma` and the fault `bootstrap_offset`.
    """

    def __init__(self, seed: int = 7, **settings: float) -> None:
        self.env, self.agent = hazard_grid(), one_step_ac()
        self.configure(**settings)
        key = jax.random.key(checks.seed("seed", seed), impl="threefry2x32")
        self.state = init(self.agent, self.env, key)
        self.last_receipt: Receipt | None = None
        self.captures: dict[int, Capture] = {}

    def __repr__(self) -> str:
        return f"<Lab after {self.transitions:,} transitions: {self.settings}>"

    @property
    def settings(self) -> dict[str, Any]:
        owners = dict.fromkeys(_SETTINGS, self.agent) | {"bootstrap_offset": self.agent.critic}
        return {name: getattr(owner, name) for name, owner in owners.items()}

    @property
    def transitions(self) -> int:
        high, low = self.state.step_count.tolist()
        return high * 2**32 + low

    @property
    def logits(self) -> np.ndarray:
        """A copy of the actor's coefficients, `[9, 4]`."""
        return np.array(receipts.tables(jax.device_get(self.state.model.params))[0], np.float64)

    @property
    def probs(self) -> np.ndarray:
        """The stochastic policy, `[9, 4]`."""
        return softmax(self.logits, axis=-1)

    @property
    def values(self) -> np.ndarray:
        """A copy of the critic's coefficients, `[9]`. Assign to it to try other values."""
        return np.array(receipts.tables(jax.device_get(self.state.model.params))[1], np.float64)

    @values.setter
    def values(self, values: Any) -> None:
        values, model = checks.finite_array("values", values), self.state.model
        if values.shape != (self.env.num_states,):
            raise InputError(f"values must hold one number for each of 9 cells, not {values.shape}")
        critic = jax.tree.map(lambda table: table.at[:, 0].set(values), model.params.critic)
        self.state = self.state.replace(
            model=model.replace(params=model.params._replace(critic=critic))
        )

    def configure(self, **settings: float) -> None:
        """Change settings for the transitions to come."""
        for name in settings:
            checks.known("setting of a Lab", name, _SETTINGS)
        self.agent = self.agent.replace(**settings)

    def step(self) -> Receipt:
        """Take one transition and update both heads."""
        return self.run(1)[0]

    def run(self, transitions: int) -> list[Receipt]:
        """Take many transitions, with a receipt for each."""
        wanted = checks.integer("transitions", transitions, high=MAX_RECEIPTS)
        taken: list[Receipt] = []
        while count := min(wanted - len(taken), receipts.CHUNK):
            self.state, chunk = receipts.take_steps(
                self.agent, self.env, self.state, np.int32(count)
            )
            taken += map(Receipt._make, zip(*(_rows(x, count) for x in chunk), strict=True))
            self.last_receipt = taken[-1]
        return taken

    def probe(self, cell: int, action: int | str, offset: float = 0.0, t: int = 0) -> Receipt:
        """The receipt that a move would give with `offset` on the next value. It changes nothing.

        `action` is 0 to 3, or "up", "right", "down" or "left".
        """
        cell = checks.integer("cell", cell, 0, self.env.num_states - 1)
        if cell in (HAZARD, GOAL):
            raise InputError(f"cell {cell} is terminal, so no move starts there")
        if isinstance(action, str):
            action = list(MOVES).index(checks.known("action", action, MOVES))
        action = checks.integer("action", action, 0, len(MOVES) - 1)
        t = checks.integer("t", t, 0, MOVE_LIMIT - 1)
        agent = self.agent.replace(bootstrap_offset=checks.number("offset", offset))
        receipt = receipts.imagine(agent, self.env, self.state, cell, action, t)
        return Receipt(*(_rows(np.asarray(x)[None], 1)[0] for x in receipt))

    def greedy(self) -> GreedyRollout:
        """Follow the likeliest action, ties to the lowest, for at most 24 moves."""
        actions, moves = self.logits.argmax(axis=-1), self.env.outcomes
        cells, total = [0], 0.0
        while cells[-1] not in (HAZARD, GOAL) and len(cells) <= MOVE_LIMIT:
            move = (cells[-1], actions[cells[-1]], 0)
            cells.append(int(moves.next_state[move]))
            total += float(moves.reward[move])
        return GreedyRollout(cells, outcome_in(cells[-1]), total)

    def evaluate(self) -> ExactOutcome:
        """Evaluate the stochastic policy exactly over 24 moves. Training never sees this."""
        result = evaluate_exact(self.env, self.probs, self.agent.gamma, MOVE_LIMIT)
        goal, hazard = result.end_probs[[GOAL, HAZARD]].tolist()
        return ExactOutcome(goal, hazard, result.unfinished, result.discounted_return)

    def check_gradients(self, receipt: Receipt | None = None) -> GradientCheck:
        """Check a receipt's two gradients, by default the last one's, by finite differences."""
        receipt = receipt or self.last_receipt
        if receipt is None:
            raise InputError("there is no receipt to check yet: call step() first")
        return receipts.finite_differences(receipt)

    def capture(self, slot: int) -> Capture:
        """Keep a checkpoint in slot 0, 1 or 2, in place of what was there."""
        slot = checks.integer("slot", slot, 0, SLOTS - 1)
        self.captures[slot] = Capture(self.agent, self.state, self.last_receipt)
        return self.captures[slot]

    def restore(self, slot: int) -> None:
        """Go back to a capture, settings included, and continue from it bit for bit."""
        if checks.integer("slot", slot, 0, SLOTS - 1) not in self.captures:
            raise InputError(f"slot {slot} is empty")
        self.agent, self.state, self.last_receipt, _ = self.captures[slot]


def outcome_in(cell: int) -> str:
    """How an episode that stops in `cell` ended."""
    return {GOAL: "goal", HAZARD: "hazard"}.get(cell, "cut off")


def _rows(column: Any, count: int) -> list[Any]:
    """The first rows, as Python numbers or as float64 arrays."""
    rows = np.asarray(column)[:count]
    return rows.tolist() if rows.ndim == 1 else list(rows.astype(np.float64))
