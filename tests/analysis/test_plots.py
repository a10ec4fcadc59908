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
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Steps per seed", "Exact discounted return")


def test_sensitivity_holds_the_other_settings_at_their_best(run):
    rates, _ = fj.plot_sensitivity(run).axes
    expected = fj.iqm(run.final().sel(bootstrap_offset=0, learning_rate=[0.01, 0.3]))["iqm"]
    np.testing.assert_allclose(rates.lines[0].get_ydata(), expected)


def test_bad_input(run):
    with pytest.raises(fj.InputError, match="did you mean exact_return"):
        fj.plot_curves(run, metric="exact_retrun")
    with pytest.raises(fj.InputError, match="pass a Run"):
        fj.plot_curves([run])
