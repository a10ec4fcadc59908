import io

import numpy as np
import pytest
from matplotlib.figure import Figure

import fiac_jax as fj
from tests.helpers import train


@pytest.fixture(scope="module")
def run():
    grid = {"learning_rate": [0.3, 0.01], "bootstrap_offset": [0, 5]}
    return train(fj.one_step_ac(), "HazardGrid", 400, seeds=4, grid=grid)


def test_curves_show_the_iqm_and_keep_labels_as_text(run):
    figure = fj.plot_curves({r"_cost $\bad{$": run}, metric="exact_return")
    figure.savefig(io.BytesIO())
    expected = fj.iqm(run.metrics["exact_return"])["iqm"].values.reshape(4, -1)
    np.testing.assert_allclose([axes.lines[0].get_ydata() for axes in figure.axes], expected)
    assert [x.get_text() for x in figure.legends[0].texts] == [r"_cost \$\bad{\$", "optimum"]
    axes = figure.axes[2]
    assert axes.get_title() == "learning_rate=0.01\nbootstrap_offset=0"
    assert axes.lines[1].get_ydata()[0] == pytest.approx(-1 - 0.9 - 0.81 + 7.29)
    assert "4 seeds" in figure.get_suptitle()
    assert (axes.get_xlabel(), axes.get_ylabel()) == (
        "Steps per seed",
        "Exact discounted return (γ = 0.9)",
    )


def test_they_draw_in_your_own_axes(run):
    figure = Figure()
    curves, *settings = figure.subplots(1, 3)
    assert fj.plot_curves(run, ax=curves) is fj.plot_sensitivity(run, ax=settings) is figure
    assert [len(axes.lines) for axes in figure.axes] == [5, 1, 1] and not figure.legends


def test_a_long_legend_stays_in_one_column_inside_the_figure_and_fonts_are_not_type_3(run):
    figure = fj.plot_sensitivity({f"{i} " + "long " * 15: run for i in range(7)})
    figure.savefig(pdf := io.BytesIO(), format="pdf")
    assert b"/Type3" not in pdf.getvalue() and b"/FontFile2" in pdf.getvalue()
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in figure.legends[0].texts]
    assert len({round(box.x0) for box in boxes}) == 1 and boxes[0].x1 < figure.bbox.x1
    assert figure.axes[-1].bbox.x1 < boxes[0].x0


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
