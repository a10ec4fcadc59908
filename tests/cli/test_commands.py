import json
import re

import jax
import numpy as np
import pandas as pd
import pytest

import fiac_jax as fj
from fiac_jax.cli.main import main
from fiac_jax.cli.options import assignments, count
from fiac_jax.cli.output import Output, cell
from tests.helpers import run_python, start_python

QUICK = ["--env", "HazardGrid", "--steps", "4e2", "--seeds", "3"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_compare_writes_what_the_library_finds_and_never_overwrites_unasked(tmp_path, capsys):
    command = [
        "compare",
        "--agents",
        "one_step_ac",
        "a2c",
        *QUICK,
        "--set",
        "gamma=0.9",
        "rollout=2",
    ]
    main(command)
    assert "of optimum" in capsys.readouterr().out
    first = tmp_path / "results" / "compare-1"
    summary = pd.read_csv(first / "summary.csv", index_col="agent").loc["one_step_ac"]
    run = fj.train(fj.one_step_ac(rollout=2), fj.make_env("HazardGrid"), 400, 3, progress=False)
    assert summary["iqm"] == pytest.approx(float(fj.iqm(run.final())["iqm"]))
    assert summary["share_of_optimum"] == pytest.approx(
        (summary["iqm"] + 8.283022137) / 12.863022137
    )
    assert (
        len(pd.read_csv(first / "curves.csv")) == 3 * (100 + 50) and (first / "curves.png").exists()
    )

    (first / "summary.csv").write_text("mine")
    main(command)
    with pytest.raises(SystemExit):
        main([*command, "--out", str(first)])
    assert (first / "summary.csv").read_text() == "mine" and (first.parent / "compare-2").exists()
    main([*command, "--out", str(first), "--overwrite"])
    assert (first / "summary.csv").read_text() != "mine"


def test_train_saves_a_run_that_audit_opens(tmp_path, capsys):
    main(
        [
            "train",
            "--agent",
            "one_step_ac",
            *QUICK,
            "--grid",
            "bootstrap_offset=0,5",
            "--out",
            "my run é",
        ]
    )
    assert (tmp_path / "my run é" / "sensitivity.png").exists()
    main(["audit", "my run é", "--seed", "2", "--at", "bootstrap_offset=5", "--out", "audit"])
    assert "biases the gradient" in capsys.readouterr().out
    saved = json.loads((tmp_path / "audit" / "audit.json").read_text("utf-8"))
    assert (
        saved["gradient"]["finding"] == "biased"
        and saved["gradient"]["variance"]["standard_error"] > 0
    )


def test_compare_takes_several_tasks_and_records_what_made_its_results(tmp_path, capsys):
    command = "compare --env HazardGrid FrozenLake-v1 --agents one_step_ac a2c --set rollout=2"
    command += " --steps 400 --seeds 3 --figures pdf svg --out both --checkpoint saves"
    main(command.split())
    assert "Together" in capsys.readouterr().out
    summary, overall = (pd.read_csv(f"both/{name}.csv") for name in ("summary", "aggregate"))
    assert summary["env"].tolist() == ["HazardGrid"] * 2 + ["FrozenLake-v1"] * 2
    record = json.loads((tmp_path / "both" / "compare_command.json").read_text("utf-8"))
    assert record["command"] == f"fiac {command}" and record["versions"]["jax"] == jax.__version__
    assert [x["agent"]["rollout"] for x in record["settings"]] == [2] * 4
    runs = {x: fj.load_run(f"saves/{x}/a2c") for x in record["ranges"]}
    expected = fj.aggregate({"a2c": runs}, record["ranges"])["iqm"].item()
    assert overall.set_index("agent").loc["a2c", "iqm"].iloc[0] == pytest.approx(expected)
    figures = {x.name for x in (tmp_path / "both").iterdir() if x.suffix not in (".csv", ".json")}
    assert figures == {"curves.pdf", "curves.svg", "profiles.pdf", "profiles.svg"}


def test_eval_prints_a_saved_policys_scores_and_records_it(tmp_path, capsys):
    main(["train", "--agent", "one_step_ac", *QUICK, "--evaluate", "2", "--out", "saved"])
    run = fj.load_run("saved/run")
    run.policy(1, at="best").save("policy")
    capsys.readouterr()
    best = run.metrics["eval_return"].sel(seed=1).max().item()
    for words in ("saved --seed 1 --best --record walk.gif", "policy"):
        main(["eval", *words.split(), "--greedy"])
        assert re.search(rf"(seed 1|saved) +{best:g} ± 0 ", capsys.readouterr().out)
    for words in ("saved --record walk.gif", "policy --best", "nowhere"):
        with pytest.raises(SystemExit, match="2"):
            main(["eval", *words.split()])
    assert (tmp_path / "walk.gif").read_bytes().startswith(b"GIF")


def test_the_lesson(tmp_path, capsys):
    main(["lesson", "--out", "lesson"])
    printed = capsys.readouterr().out
    assert "does not establish" in printed and re.findall(r"^(\d)\. ", printed, re.M) == [*"12345"]
    saved = json.loads((tmp_path / "lesson" / "lesson.json").read_text("utf-8"))
    assert [probe["target"] for probe in saved["probes"].values()] == [-1, 3.5, 10, 10]
    assert [pair["seed"] for pair in saved["pairs"]] == [7, 19, 41]
    for pair in saved["pairs"]:
        assert (
            pair["sound"]["greedy_policy"]["outcome"],
            pair["faulty"]["greedy_policy"]["outcome"],
        ) == ("goal", "cut off")
        moves = [
            [
                r.action
                for r in fj.Lab(pair["seed"], bootstrap_offset=x).run(pair["first_different_move"])
            ]
            for x in (0, 5)
        ]
        assert moves[0][:-1] == moves[1][:-1] and moves[0][-1] != moves[1][-1]


def test_bench(tmp_path):
    main(
        [
            "bench",
            "--agent",
            "one_step_ac",
            "--env",
            "HazardGrid",
            "--seeds",
            "2",
            "--seconds",
            "0.1",
            "--out",
            ".",
        ]
    )
    (row,) = json.loads((tmp_path / "bench.json").read_text("utf-8"))["rows"]
    assert (
        row["seeds"] == 2
        and min(row["steps_per_second"], row["peak_memory_mb"], row["compile_s"]) > 0
    )
    assert (tmp_path / "bench.png").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compare --agents fiac a3c", "did you mean a2c"),
        ("compare --env FrozenLak", "FrozenLake-v1"),
        ("compare --agents fiac ppo --steps 300", "less than one update"),
        ("compare --noise -1", "reward_noise"),
        ("train --set gamma=1.5", "gamma"),
        ("train --set gama=0.5", "gamma"),
        ("train --set gamma", "NAME=VALUE"),
        ("train --set network=MPL(3)", "did you mean MLP"),
        ("train --agent a2c --set window=3", "unknown setting of a2c"),
        ("train --grid lam=0.5,0.5", "repeats"),
        ("train --set lr=0.1", "did you mean learning_rate"),
        ("train --set lam=0.5 --set lam=0.6", "once for each name"),
        ("train --set lam=0.5 --grid lam=0.1,0.2", "no effect"),
        ("train --noise 1 --set reward_noise=2", "not both"),
        ("train --checkpoint gs://bucket/run", "not the URL"),
        ("lesson --out s3://bucket/run", "not the URL"),
        ("audit --env gymnasium::CartPole-v1", "runs on the host"),
        ("audit nowhere", "no saved run"),
        ("lesson --transitions 0", "transitions"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(command, message, capsys, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


def test_values_are_read_without_running_code():
    found = assignments(
        [("a=1e-3", "b=true", "c=8x8", "d=Window(states=2)", "e=__import__.x('os')")]
    )
    assert found == {"a": 1e-3, "b": True, "c": "8x8", "d": fj.Window(2), "e": "__import__.x('os')"}


def test_text_stays_text_in_a_csv_file(tmp_path):
    Output("test", (), tmp_path, False, ()).write_csv(
        "x.csv", pd.DataFrame({"label": ["=1+1"], "x": [-2]})
    )
    assert (tmp_path / "x.csv").read_text().split() == ["label,x", "'=1+1,-2"]


def test_help_does_not_load_jax():
    code = """
        import contextlib, sys
        from fiac_jax.cli.main import main
        with contextlib.suppress(SystemExit):
            main(["train", "--help"])
        assert "jax" not in sys.modules
    """
    assert "--grid" in run_python(code)


def test_repeated_options_add_up_and_one_discount_scores_every_agent(tmp_path, capsys):
    command = "compare --env hazardgrid --steps 0.4k --seeds 2 --agents one_step_ac --agents A2C"
    command += " --set rollout=2 --set learning_rate=0 --out here"
    main([*command.split(), "--grid", "lam=0,0.5", "--grid", "entropy=0,0.1"])
    summary = pd.read_csv("here/summary.csv")
    assert len(summary) == 8 and (summary["score_gamma"] == 0.99).all()
    uniform = fj.evaluate_exact(fj.make_env("HazardGrid"), np.full((9, 4), 0.25), 0.99)
    np.testing.assert_allclose(summary["iqm"], uniform.discounted_return, rtol=0.02)
    printed = capsys.readouterr().out
    assert "γ = 0.99" in printed and " 0.0%" in printed and "-0.0%" not in printed
    assert cell(np.array([-1e-9])) == "[0.000]"
    main([*command.split(), "--overwrite"])
    assert sorted(x.name for x in (tmp_path / "here").iterdir()) == [
        "compare_command.json",
        "curves.csv",
        "curves.png",
        "summary.csv",
    ]


@pytest.mark.parametrize("text", ["1M", "1m", "1000k", "1,000,000", "1_000_000", "1e6", "0.001G"])
def test_a_count_is_read_as_people_write_it(text):
    assert count(text) == 1_000_000


@pytest.mark.parametrize("text", ["1,5M", "1.000", "2.5", "lots", "-1", "1e400"])
def test_a_count_that_is_unclear_is_refused(text):
    with pytest.raises(ValueError, match="not a count"):
        count(text)


@pytest.mark.parametrize("reader", ["gone", "ascii"])
def test_results_are_written_whatever_becomes_of_the_output(reader, tmp_path):
    code = "from fiac_jax.cli.main import main; main()"
    command = ["compare", "--agents", "one_step_ac", *QUICK, "--out", "."]
    with start_python(code, *command, cwd=tmp_path, PYTHONIOENCODING="ascii") as process:
        if reader == "gone":
            process.stdout.close(), process.stderr.close()
        else:
            assert "of optimum" in process.communicate()[0]
        assert process.wait() == 0
    assert (tmp_path / "summary.csv").exists() and (tmp_path / "curves.png").exists()
