"""The built-in finite tasks."""

import functools
import inspect
import itertools
from typing import Any

import numpy as np

from fiac_envs import checks, pictures
from fiac_envs.checks import InputError
from fiac_envs.finite.mdp import FiniteMDP

GRID_SIDE, HAZARD, GOAL, MOVE_LIMIT = 3, 5, 8, 24
MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}
TOY_TEXT = (
    "FrozenLake-v1",
    "FrozenLake8x8-v1",
    "CliffWalking-v1",
    "CliffWalkingSlippery-v1",
    "Taxi-v4",
)


def hazard_grid() -> FiniteMDP:
    """From cell 0 of nine, reach the goal (8, +10) and not the hazard (5, −10). A move is −1."""
    cells = GRID_SIDE**2
    transitions = np.zeros((cells, len(MOVES), cells))
    for cell, (action, (down, right)) in itertools.product(range(cells), enumerate(MOVES.values())):
        row = min(max(cell // GRID_SIDE + down, 0), GRID_SIDE - 1)
        column = min(max(cell % GRID_SIDE + right, 0), GRID_SIDE - 1)
        transitions[cell, action, row * GRID_SIDE + column] = 1
    rewards = np.full(transitions.shape, -1.0)
    rewards[..., HAZARD], rewards[..., GOAL] = -10, 10
    mdp = FiniteMDP(transitions, rewards, terminal=[HAZARD, GOAL], time_limit=MOVE_LIMIT)
    return mdp.replace(picture=functools.partial(pictures.grid, ("SFF", "FFH", "FFG")))


def umbrella(length: int = 50) -> FiniteMDP:
    """Only the first action matters, only the last reward shows it, and the rest are a fair ±1.

    The observation is `(need, has, 1 − t / length)`.
    """
    length = checks.integer("length", length)
    states = list(itertools.product(range(length + 1), (0, 1), (0, 1)))

    def outcomes(t: int, need: int, has: int, action: int) -> list[tuple[float, int, int, bool]]:
        has = action if t == 0 else has
        successor = 4 * min(t + 1, length) + 2 * need + has
        if t == length:
            return [(1.0, successor, 0, True)]
        if t == length - 1:
            return [(1.0, successor, 1 if has == need else -1, True)]
        return [(0.5, successor, 1, False), (0.5, successor, -1, False)]

    return FiniteMDP.from_outcomes(
        [[outcomes(*state, action) for action in (0, 1)] for state in states],
        start=[0.25 * (t == 0) for t, _, _ in states],
        time_limit=length,
        features=[(need, has, 1 - t / length) for t, need, has in states],
    ).replace(steps_to_reward=length)


def toy_text(name: str, **params: Any) -> FiniteMDP:
    """One of Gymnasium's toy-text tasks, from its own table."""
    import gymnasium

    is_masked = name.startswith("Taxi") and checks.flag(
        "action_mask", params.pop("action_mask", False)
    )
    if params.get("fickle_passenger"):
        raise InputError("fickle_passenger is not part of Taxi's table, so it is not supported")
    if params.get("map_name", "") is None and params.get("desc") is None:
        raise InputError(
            "an unseeded random map cannot be rebuilt: pass desc=generate_random_map(...)"
        )
    try:
        env: Any = gymnasium.make(name, **params)
    except (AssertionError, LookupError, TypeError, ValueError) as error:
        cause = str(error).split(" was raised from")[0]
        raise InputError(f"Gymnasium cannot build {name} with {params}: {cause}") from error
    task = env.unwrapped
    mdp = FiniteMDP.from_outcomes(
        task.P,
        start=task.initial_state_distrib,
        time_limit=env.spec.max_episode_steps,
        action_mask=[task.action_mask(state) for state in task.P] if is_masked else None,
    )
    own = [*inspect.signature(type(task)).parameters, "max_episode_steps"]
    settings = (*own, *["action_mask"] * name.startswith("Taxi"))
    return mdp.replace(settings=settings, picture=functools.partial(_toy_picture, name, task))


def _toy_picture(name: str, task: Any, state: int) -> np.ndarray:
    if name.startswith("FrozenLake"):
        return pictures.grid(task.desc.astype(str), state)
    if name.startswith("CliffWalking"):
        return pictures.grid([*["F" * 12] * 3, "S" + "H" * 10 + "G"], state)
    row, column, passenger, goal = task.decode(state)
    cells, is_aboard = np.full((5, 5), "F"), passenger == len(task.locs)
    cells[task.locs[goal]] = "G"
    if not is_aboard:
        cells[task.locs[passenger]] = "P"
    walls = np.argwhere(task.desc[1:-1, 2:-1:2] == b"|")
    return pictures.grid(cells.tolist(), 5 * row + column, walls, dot="P" * is_aboard)


_OWN_TASKS: dict[str, Any] = {"HazardGrid": hazard_grid, "Umbrella": umbrella}
NAMES = (*_OWN_TASKS, *TOY_TEXT)


def finite_task(source: str | FiniteMDP, **params: Any) -> FiniteMDP:
    """A built-in task by its name, or a user's MDP, with other settings."""
    if "time_limit" in params:
        limit = checks.time_limit(params.pop("time_limit"))
        return finite_task(source, **params).replace(time_limit=limit)
    if source in TOY_TEXT:
        return toy_text(str(source), **params).replace(name=source)
    build = _OWN_TASKS[source] if isinstance(source, str) else lambda: source
    name = source if isinstance(source, str) else source.name
    own = tuple(inspect.signature(build).parameters)
    for keyword in params:
        checks.known(f"setting of {name}", keyword, [*own, "reward_noise", "time_limit"])
    return build(**params).replace(name=name, settings=own)
