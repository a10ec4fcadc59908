import numpy as np
import pytest
import xarray as xr
from scipy import stats

import fiac_jax as fj


def over_seeds(values):
    return xr.DataArray(np.array(values, float), dims=("seed", "step")[: np.ndim(values)])


@pytest.mark.parametrize("seeds", [10, 15, 33])
def test_iqm_and_its_interval_match_scipys(seeds):
    values = np.random.default_rng(seeds).normal(size=(seeds, 3))
    found = fj.iqm(over_seeds(values))
    np.testing.assert_allclose(found["iqm"], stats.trim_mean(values, 0.25))
    interval = stats.bootstrap(
        (values,),
        lambda x, axis: stats.trim_mean(x, 0.25, axis),
        confidence_level=0.9,
        method="percentile",
        rng=0,
    ).confidence_interval
    np.testing.assert_allclose([found["low"], found["high"]], interval, atol=0.08)
    assert found.identical(fj.iqm(over_seeds(values)))


def test_seeds_with_no_episode_are_left_out_and_diverged_ones_rank_last():
    found = fj.iqm(
        over_seeds([[1, 1, np.nan], [2, 2, np.nan], [6, 6, np.nan], [np.nan, -np.inf, np.nan]])
    )
    np.testing.assert_allclose(found["iqm"], [3, 1.5, np.nan])
    assert found["n"].values.tolist() == [3, 4, 0]
    assert found["diverged"].values.tolist() == [0, 1, 0]
    assert fj.iqm(over_seeds([-np.inf, -np.inf, 1, 2]))["iqm"] == -np.inf


def test_one_seed_has_no_interval():
    found = fj.iqm(over_seeds([4]))
    assert found["iqm"] == 4 and np.isnan(found["low"]) and np.isnan(found["high"])


def test_probability_of_improvement_is_the_mann_whitney_share():
    x, y = np.random.default_rng(0).integers(6, size=(2, 20)) + np.array([[2], [0]])
    found = fj.probability_of_improvement(over_seeds(x), over_seeds([*y[:15], np.nan]))
    assert found["probability"] == pytest.approx(stats.mannwhitneyu(x, y[:15]).statistic / 300)
    assert 0.5 < found["low"] < found["probability"] < found["high"] <= 1


def test_values_without_seeds_are_refused():
    with pytest.raises(fj.InputError, match="seed dimension"):
        fj.iqm(np.zeros(3))
