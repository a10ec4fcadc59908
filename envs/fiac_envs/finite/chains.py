"""The Markov chain that a policy makes of a finite MDP, and its linear systems."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import bicgstab, lgmres, splu

from fiac_envs.finite.mdp import FiniteMDP

# Stands in for γ = 1, where a state that never ends would make the system singular.
_ALMOST_ONE = 1 - 1e-13
_MAX_DENSE_STATES = 100
_MAX_FACTORISED_STATES = 500
_TOLERANCE = 1e-12


def onward(mdp: FiniteMDP, probs: np.ndarray) -> sparse.csr_array:
    """The chance of each move that does not terminate, with a diagonal block for each policy."""
    prob, successor, _, terminated = mdp.outcomes
    moves = (prob > 0) & ~terminated
    chance = (probs[..., None] * prob)[:, moves]
    targets = successor[moves] + mdp.num_states * np.arange(len(probs))[:, None]
    row_ends = np.cumsum(np.tile(moves.sum(axis=(1, 2)), len(probs)))
    size = len(row_ends)
    return sparse.csr_array((chance.ravel(), targets.ravel(), np.r_[0, row_ends]), (size, size))


def discounted_sums(
    mdp: FiniteMDP,
    probs: np.ndarray,
    gamma: Any,
    known: np.ndarray,
    horizon: int | None = None,
    forward: bool = False,
) -> np.ndarray:
    """`Σₜ (γP)ᵗ known` for each policy, over `t < horizon`. With `forward`, P is transposed."""
    discount = np.reshape(np.minimum(gamma, 1 if horizon else _ALMOST_ONE), (-1, 1, 1))
    moves, states = onward(mdp, probs * discount), mdp.num_states
    moves = moves.T if forward else moves
    if horizon is not None:
        total = np.zeros(known.size)
        for _ in range(horizon):
            total = known.ravel() + moves @ total
        return total.reshape(known.shape)
    if states <= _MAX_DENSE_STATES:
        moves = moves.tocoo()
        blocks = np.bincount(
            moves.row * states + moves.col % states, moves.data, known.size * states
        )
        return np.linalg.solve(
            np.eye(states) - blocks.reshape(-1, states, states), known[..., None]
        )[..., 0]
    return _solve(moves, known.ravel(), states).reshape(known.shape)


def visits_before_ending(mdp: FiniteMDP, probs: np.ndarray) -> np.ndarray:
    """The expected number of visits to each state from which an episode can still terminate."""
    moves = onward(mdp, probs[None])
    moves.eliminate_zeros()
    prob, _, _, terminated = mdp.outcomes
    exits = np.flatnonzero((probs[..., None] * prob * terminated).any(axis=(1, 2)))
    visits = np.zeros(mdp.num_states)
    if len(exits):
        # The other states may be visited without end, which would make the system singular.
        can_end = csgraph.dijkstra(moves.T, indices=exits, min_only=True, unweighted=True) < np.inf
        among = _ALMOST_ONE * moves[can_end][:, can_end].T
        visits[can_end] = _solve(among, mdp.start[can_end], among.shape[0])
    return visits


def _solve(moves: Any, known: np.ndarray, states: int) -> np.ndarray:
    """Solve `x = known + moves · x`, where `moves` has diagonal blocks of `states` rows.

    Factors stay sparse on chains and grids, where iteration is slow. They fill in, at cubic cost,
    where every state is a few moves from every other, and just there iteration is fast.
    """
    system = sparse.eye_array(len(known), format=moves.format) - moves
    if states > _MAX_FACTORISED_STATES and _bandwidth(moves) > 4 * states**0.5:
        scale = np.linalg.norm(known) or 1.0  # SciPy's tests for breakdown are absolute.
        for iterate, most in ((bicgstab, 300), (lgmres, 100)):
            x = scale * iterate(system, known / scale, rtol=_TOLERANCE, maxiter=most)[0]
            if np.linalg.norm(system @ x - known) <= 10 * _TOLERANCE * (scale + np.linalg.norm(x)):
                return x
    # A few entries a column leave nothing for SuperLU's dense panels to gain.
    return splu(system.tocsc(), relax=1, panel_size=1).solve(known)


def _bandwidth(moves: Any) -> int:
    """How far from the diagonal the entries lie, once the states are in a good order."""
    place = np.argsort(csgraph.reverse_cuthill_mckee(moves.tocsr()))
    entries = moves.tocoo()
    return int(np.abs(place[entries.row] - place[entries.col]).max(initial=0))
