"""`--env` with your own environment, and `fiac envs`."""

import sys
import textwrap

import pandas as pd
import pytest

from fiac_envs import catalogue
from fiac_jax.cli.main import main

MODULE = """
    import numpy as np
    import fiac_jax as fj
    from tests.helpers import Corridor, Counter
    from tests.hosted import Paying

    class Needy(Paying):
        def __init__(self, pay):
            super().__init__(2, pay)

    def table(pay=1.0):
        return fj.FiniteMDP(np.ones((1, 2, 1)), np.full((1, 2), pay), time_limit=2)

    def hosted(pay=1.0):
        return Paying(2, pay)

    counter, paying, number = Counter(), table(3.0), 3
"""
QUICK = ["--agent", "one_step_ac", "--steps", "40", "--seeds", "1", "--out", "out"]


@pytest.fixture(autouse=True)
def beside_a_package(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "tasks.py").write_text(textwrap.dedent(MODULE))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for name in ("mine", "mine.tasks"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("name", "options", "score"),
    [
        ("Needy", ["--set", "pay=3"], 6),
        ("hosted", ["--set", "pay=3"], 6),
        ("table", ["--set", "pay=3"], 30),
        ("Corridor", ["--set", "time_limit=2"], 0),
        ("counter", ["--set", "length=2", "network=MLP((4,))"], 2),
    ],
)
def test_any_kind_of_environment_can_be_named(name, options, score):
    main(["train", "--env", f"mine.tasks:{name}", *QUICK, *options])
    assert pd.read_csv("out/summary.csv")["iqm"][0] == pytest.approx(score, 1e-4)


def test_a_saved_run_of_your_own_environment_can_be_audited(capsys):
    main(["train", "--env", "mine.tasks:paying", *QUICK])
    main(["audit", "out", "--env", "mine.tasks:paying", "--episodes", "256"])
    assert "the critic's error" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine.task:Corridor", "cannot import mine.task"),
        ("mine.tasks:Coridor", "did you mean Corridor"),
        ("mine/tasks.py:Corridor", "with no .py"),
        ("mine.tasks:number", "is not a name, an Env"),
        ("mine.tasks:Needy", "missing a required argument: 'pay'"),
    ],
)
def test_a_wrong_name_is_one_line(name, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--env", name, *QUICK])
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1


def test_envs_shows_the_spaces_of_what_matches(capsys, monkeypatch):
    monkeypatch.setattr(catalogue, "is_installed", lambda suite: suite not in catalogue.EXTRAS)
    main(["envs", "taxi"])
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "Taxi-v4 Discrete(n=500) Discrete(n=6) 200" in rows
    assert "gymnasium::Taxi-v4 Discrete(n=500) Discrete(n=6), masked 200" in rows
    with pytest.raises(SystemExit, match="2"):
        main(["envs", "nothing-like-this"])


@pytest.mark.slow
def test_envs_lists_every_name_and_how_to_install_the_rest(capsys, monkeypatch):
    pytest.importorskip("navix")
    monkeypatch.setattr(catalogue, "is_installed", lambda x: x in (*catalogue.SUITES[:3], "navix"))
    main(["envs"])
    shown = capsys.readouterr().out
    for name in (x for suite in (*catalogue.SUITES[:3], "navix") for x in catalogue.names(suite)):
        assert name in shown
    assert 'pip install ".[playground]"' in shown and 'pip install ".[navix]"' not in shown
