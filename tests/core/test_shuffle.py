import jax
import numpy as np
from scipy import stats

from fiac_jax.core.shuffle import shuffles


def test_every_order_is_equally_likely():
    orders, counts = np.unique(shuffles(jax.random.key(0), 24_000, 4), axis=0, return_counts=True)
    assert len(orders) == 24 and (np.sort(orders) == np.arange(4)).all()
    assert stats.chisquare(counts).pvalue > 0.01
