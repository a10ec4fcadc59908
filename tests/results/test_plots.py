import io

import numpy as np
import pytest

import fiac_jax as fj
from tests.helpers import train


@pytest.fixture(scope="module")
def run():
    grid = {"learning_rate": [0.3, 0.01], "bootstrap_offset": [0, 5]}
    return train(fj.one_step_ac(), "HazardGrid", 400, seeds=4, grid=grid)


def test_curves_show_the_iqm_and_keep_labels_as_text(run):
    figure = fj.plot_curves({r"_cost $\bad{$": run}, metric="exact_return")
    figure.savefig(io.BytesIO())
    (axes,) = figure.axes
    expected = fj.iqm(run.metrics["exact_return"])["iqm"].values.reshape(4, -1)
    np.testing.assert_allclose([line.get_ydata() for line in axes.lines], expected)
    assert figure.legends[0].texts[0].get_text().startswith(r"_cost \$\bad{\$, learning_rate=0.3")
    assert (axes.get_xlabel(), axes.get_ylabel()) == (
        "Steps per seed",
        "Exact discounted return (γ = 0.9)",
    )


def test_sensitivity_takes_the_best_other_settings_for_each_value(run):
    scores = fj.iqm(run.final())["iqm"].sortby("learning_rate")
    # Under the fault, the slower rate is the better one, so no one slice holds the best.
    assert len(set(scores.idxmax("learning_rate").values)) == 2
    rates, offsets = fj.plot_sensitivity(run).axes
    np.testing.assert_allclose(rates.lines[0].get_ydata(), scores.max("bootstrap_offset"))
    np.testing.assert_allclose(offsets.lines[0].get_ydata(), scores.max("learning_rate"))


def test_returns_with_two_discounts_never_share_an_axis(run):
    runs = {"0.9": run, "0.5": train(fj.one_step_ac(gamma=0.5), "HazardGrid", 400, seeds=16)}
    assert fj.plot_curves(runs).axes[0].get_ylabel() == "Episode return"
    with pytest.raises(fj.InputError, match="score_gamma"):
        fj.plot_curves(runs, "exact_return")


def test_bad_input(run):
    with pytest.raises(fj.InputError, match="did you mean exact_return"):
        fj.plot_curves(run, metric="exact_retrun")
    with pytest.raises(fj.InputError, match="pass a Run"):
        fj.plot_curves([run])
