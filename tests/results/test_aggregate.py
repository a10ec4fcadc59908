import numpy as np
import pytest
from scipy import stats

import fiac_jax as fj
from tests.helpers import train

RANGES = {"a": (0, 2), "b": (-100, 100), "c": (5, 1)}  # In the last, less is better.


def scores_of(seed, shift):
    rng = np.random.default_rng(seed)
    units = {task: rng.normal(0.3 * i + shift, 0.2, 10).round(1) for i, task in enumerate(RANGES)}
    raw = {task: low + units[task] * (high - low) for task, (low, high) in RANGES.items()}
    return list(units.values()), raw


def test_it_agrees_with_scipys_stratified_bootstrap():
    (ours, raw), (theirs, other) = scores_of(0, 0.1), scores_of(1, 0)
    found = fj.aggregate({"new": raw, "old": other}, RANGES).sel(agent="new", other="old")

    def iqm(*tasks, axis=-1):
        return np.sort(np.concatenate(tasks, axis))[..., 7:23].mean(axis)

    def chance(*tasks, axis=-1):
        pairs = zip(tasks[:3], tasks[3:], strict=True)
        return np.mean([stats.mannwhitneyu(*x, axis=axis).statistic / 100 for x in pairs], 0)

    for names, statistic, samples in (
        (("iqm", "low", "high"), iqm, ours),
        (("probability", "probability_low", "probability_high"), chance, ours + theirs),
    ):
        options = {"confidence_level": 0.9, "method": "percentile", "rng": 0}
        interval = stats.bootstrap(samples, statistic, **options).confidence_interval
        assert found[names[0]] == pytest.approx(statistic(*samples))
        np.testing.assert_allclose([found[name] for name in names[1:]], interval, atol=0.012)


def test_a_profile_is_the_share_above_each_level():
    units, raw = scores_of(0, 0)
    (line,) = fj.plot_profiles({"x": raw}, RANGES).axes[0].lines
    for level, share in line.get_xydata()[3::10]:
        assert share == pytest.approx((np.concatenate(units) > level).mean())


def test_a_diverged_seed_ranks_last_and_one_seed_has_no_interval():
    found = fj.aggregate({"x": {"a": [1, 2, 3, np.inf, np.nan]}, "y": {"a": [2]}}, {"a": (4, 0)})
    assert found["iqm"].values.tolist() == [0.375, 0.5] and found["n"].values.tolist() == [4, 1]
    assert found["diverged"].values.tolist() == [1, 0] and np.isnan(found["low"][1])


def test_runs_give_their_final_scores():
    run = train(fj.one_step_ac(), "HazardGrid", 400, seeds=4)
    found = fj.aggregate({"x": {"grid": run}}, {"grid": (0, 10)})
    assert found["iqm"].item() == pytest.approx(fj.iqm(run.final())["iqm"].item() / 10)
    other = train(fj.one_step_ac(bootstrap_offset=5), "HazardGrid", 400, seeds=4)
    assert other.final("critic_loss").mean() > run.final("critic_loss").mean()
    losses = fj.aggregate({"x": {"grid": run}, "y": {"grid": other}}, metric="critic_loss")
    assert losses["iqm"][0] > losses["iqm"][1]


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ({"x": [1, 2]}, "by agent and then by task"),
        ({"x": {"a": [1]}, "y": {"b": [1]}}, "y has no result on a"),
        ({"x": {"d": [1]}}, "two different scores for d"),
        ({"x": {"a": [[1, 2], [3, 4]]}}, "one score for each seed"),
        ({"x": {"a": [np.nan]}}, "no episode ended"),
    ],
)
def test_bad_input(runs, message):
    with pytest.raises(fj.InputError, match=message):
        fj.aggregate(runs, RANGES)
