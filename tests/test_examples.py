"""The examples and the code in the docs run as written."""

import doctest
import re
import runpy
import time

import pytest
from tensorboardX.proto.event_pb2 import Event

import fiac_jax as fj
from fiac_jax.algorithms.state import init_model
from tests.helpers import KEY, ROOT, output_of, start_python

PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in p.read_text("utf-8")
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_example(name):
    path = ROOT / "examples" / f"{name}.py"
    assert len(path.read_text("utf-8").splitlines()) < 40
    return runpy.run_path(str(path))["run"]


@pytest.mark.parametrize(
    ("name", "at_least"),
    [
        ("own_environment", 0.9),
        ("gymnax_environment", 0.9),
        pytest.param("gymnasium_environment", 0.9, marks=pytest.mark.slow),
        pytest.param("random_parameters", 0.7, marks=pytest.mark.slow),
        ("own_feature", 0),
        ("own_critic", 3),
        ("own_loss", 3),
        pytest.param("own_cell", 0.6, marks=pytest.mark.slow),
        pytest.param("own_network", 1.2, marks=pytest.mark.slow),
    ],
)
def test_an_extension_trains_to_a_score_that_an_untrained_policy_misses(name, at_least):
    run = run_example(name)
    assert (fj.iqm(run.final())["iqm"] > at_least).all()
    untrained = fj.Policy.of(run.agent, run.env, init_model(run.agent, run.env, KEY))
    assert untrained.evaluate(episodes=200)["episode_return"].mean() < at_least - 0.5


@pytest.mark.parametrize("name", ["make_env", "init", "train", "Policy", "audit", "aggregate"])
def test_the_example_in_a_docstring_runs(name):
    (example,) = (
        x for x in doctest.DocTestFinder().find(getattr(fj, name), globs={}) if x.examples
    )
    example.globs["make_env"] = fj.make_env
    assert not doctest.DocTestRunner().run(example).failed


def test_tensorboard_gets_the_last_log_point(tmp_path):
    run = run_example("log_to_tensorboard")
    (path,) = tmp_path.glob("runs/tensorboard/events*")
    records, scalars = path.read_bytes(), {}
    while records:  # A length, its checksum, an event, and that one's checksum.
        size = int.from_bytes(records[:8], "little")
        event, records = Event.FromString(records[12 : 12 + size]), records[16 + size :]
        scalars |= {(x.tag, event.step): x.simple_value for x in event.summary.value}
    expected = float(fj.iqm(run.metrics["exact_return"])["iqm"][-1])
    assert scalars["exact_return", 5000] == pytest.approx(expected)


@pytest.mark.slow
def test_the_sweep_keeps_its_best_policy():
    run_example("sweep")
    assert fj.load_policy("runs/best_policy").evaluate()["episode_return"].mean() > 0.1


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_the_study_gives_the_same_results_if_it_is_killed_and_run_again(tmp_path):
    code, other = (ROOT / "examples" / "study.py").read_text("utf-8"), tmp_path / "killed"
    other.mkdir()
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    assert len(code.splitlines()) < 40
    whole = output_of(start_python(code, cwd=tmp_path, **cache))
    process = start_python(code, cwd=other, **cache)
    while process.poll() is None and not list(other.glob("runs/a2c/FrozenLake-v1/search/step*")):
        time.sleep(0.01)
    process.kill()
    assert not process.communicate()[0]
    assert output_of(start_python(code, cwd=other, **cache)) == whole
    assert (other / "runs/lake.gif").read_bytes() == (tmp_path / "runs/lake.gif").read_bytes()
    assert float(re.search(r"factored_fiac +(\S+)", whole)[1]) > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs(page, capsys):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    exec(compile("\n".join(blocks), page.name, "exec"), {})
    assert capsys.readouterr().out
