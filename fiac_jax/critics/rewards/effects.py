"""Noisy means, explained by a sum of effects that each stay at zero until the data are clear."""

import jax
import jax.numpy as jnp
from jax import Array

from fiac_jax.core.arrays import look_up

# An effect counts once its z² passes this, plus 2 log(the number of its rivals).
_EVIDENCE = 11.0
# Many small effects count together once their spread passes the noise by this many deviations.
_SPREAD_EVIDENCE = 4.0


def fitted_means(visits: Array, mean: Array, squares: Array, levels: Array, ends: Array) -> Array:
    """Each row's mean, as the sum of one effect for each of its groups.

    Args:
        visits, mean, squares: `[rows]`, the last being the summed squares of deviations.
        levels: `[levels, rows]`, each row's group in ever finer groupings. If the last is the row
            itself, then whatever the others do, the result converges to `mean`.
        ends: `[rows]`, whether the row's transition terminates.
    """
    # The floor keeps weights finite where rewards are exact, and is far below float32's error.
    floor = 1e-12 * jnp.max(mean**2) + 1e-24
    repeats = jnp.maximum(visits - 1, 0)
    noise = jnp.maximum(squares.sum() / jnp.maximum(repeats.sum(), 1), floor)
    # A row that is noisier than most, or that holds an outlier, is worth fewer visits.
    visits = visits / jnp.maximum(squares / jnp.maximum(repeats, 1) / (2 * noise), 1)

    def sweep(_: int, earlier: Array) -> Array:
        """Row k of `earlier` and of the result is the sum of the effects up to level k."""

        def add_level(fit: Array, level: tuple[Array, Array]) -> tuple[Array, Array]:
            group, coarse = level
            # A row that a finer level singled out says little about a coarser one.
            weight = visits / (1 + visits * (earlier[-1] - coarse) ** 2 / noise)
            return (fit + _effects(mean - fit, weight, noise, group, ends),) * 2

        return jax.lax.scan(add_level, jnp.zeros_like(mean), (levels, earlier))[1]

    return jax.lax.fori_loop(0, 2, sweep, jnp.zeros(levels.shape, jnp.float32))[-1]


def _effects(residual: Array, weight: Array, noise: Array, group: Array, ends: Array) -> Array:
    """Each row's shrunk group mean."""
    terms = jnp.stack([weight, weight * residual, weight * ~ends], axis=-1)
    size, total, onward = jax.ops.segment_sum(terms, group, len(group)).T
    mean = total / jnp.maximum(size, 1e-30)
    z_squared = mean**2 * size / noise

    def among_rivals(x: Array) -> Array:
        """Last steps are few and often hold the reward, so they are judged apart from the rest."""
        of_others, of_last = (
            jnp.where(y, jnp.float32(x), 0).sum() for y in (onward > 0, onward == 0)
        )
        return jnp.where(onward > 0, of_others, of_last)

    is_clear = z_squared > _EVIDENCE + 2 * jnp.log(jnp.maximum(among_rivals(size > 0), 1))
    # The rest get the James–Stein factor, if together they spread further than noise would.
    unclear = ~is_clear & (size > 0)
    excess = among_rivals(jnp.where(unclear, z_squared - 1, 0))
    margin = _SPREAD_EVIDENCE * jnp.sqrt(2 * among_rivals(unclear)) + _EVIDENCE
    ratio = jnp.clip(excess - margin, 0) / (among_rivals(unclear * size) + 1e-30)
    return look_up(mean * jnp.where(is_clear, 1, ratio * size / (1 + ratio * size)), group)
