"""What earlier releases saved still opens, acts as it did, and can be extended."""

import json
import shutil

import jax
import numpy as np
import pytest
import xarray as xr

import fiac_jax as fj
from fiac_jax.results import descriptions, format_1
from fiac_jax.training import loading
from tests.helpers import KEY, ROOT, collect, train
from tests.results import released_jobs
from tests.results.released_jobs import STEPS, Walk

FIXTURES = ROOT / "tests" / "fixtures"
JOBS = ("frames", "parts", "discounts", "pole")


@pytest.fixture(scope="module")
def jobs():
    with jax.numpy_rank_promotion("allow"):
        return released_jobs.jobs()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


def test_saves_in_format_1_still_open():
    fixtures = FIXTURES / "format_1"
    run, policy = fj.load_run(fixtures / "run"), fj.load_policy(fixtures / "policy")
    probs = run.policy(1, lam=0.5).probs(run.env.features)
    np.testing.assert_allclose(policy.probs(run.env.features), probs)
    logged = run.metrics["exact_return"].sel(seed=1, lam=0.5)[-1].item()
    assert logged > 0.1 and fj.evaluate_exact(run.env, probs).discounted_return == pytest.approx(
        logged, 1e-5
    )


def test_a_run_in_format_1_still_resumes(folder):
    saved = fj.load_run(shutil.copytree(FIXTURES / "format_1" / "run", folder))
    run = train(saved.agent, saved.env, 640, saved.seeds, grid=saved.grid, checkpoint=folder)
    earlier = run.metrics.sel(step=saved.metrics["step"])
    added = ["episodes", "explained_variance", "approx_kl", "clip_fraction"]
    xr.testing.assert_identical(earlier.drop_vars(added), saved.metrics)
    assert earlier["episodes"].isnull().all() and (run.metrics["episodes"][..., -1] > 0).all()
    assert (run.final() > saved.final()).all()


@pytest.mark.filterwarnings("ignore:this save is too old")
@pytest.mark.parametrize("name", JOBS)
def test_a_job_of_format_1_acts_and_goes_on_as_it_did_in_its_own_release(name, jobs, folder):
    agent, env, grid, own, obs = jobs[name]
    fixture = FIXTURES / "format_1" / name
    expected = json.loads((fixture / "expected.json").read_text())
    run = fj.load_run(fixture / "run", **own)
    point = {setting: values[0] for setting, values in (grid or {}).items()}
    for policy in (run.policy(1, **point), fj.load_policy(fixture / "policy", **own)):
        np.testing.assert_allclose(policy.distribution(obs)[0], expected["policy"], atol=1e-5)
        assert np.isfinite(policy.evaluate(episodes=2)["episode_return"]).all()
    shutil.copytree(fixture / "run", folder)
    longer = train(agent, env, STEPS + 16, grid=grid, checkpoint=folder, log_points=2)
    kept = slice(-1 if agent.reward_model else None)  # Its regression has since been replaced.
    for metric, values in expected["one_more_update"].items():
        found = longer.metrics[metric].values
        assert np.isfinite(found).all()
        np.testing.assert_allclose(found[..., kept], np.array(values)[..., kept], rtol=1e-3)
    xr.testing.assert_identical(fj.load_run(folder, **own).metrics, longer.metrics)


def saved_reward_stats(folder):
    saved, prefix = loading.read_newest(folder)[0], "group0.model.reward_stats."
    return {k.removeprefix(prefix): x[0] for k, x in saved.arrays.items() if k.startswith(prefix)}


def test_an_old_table_of_rewards_keeps_every_visit_and_mean():
    folder = FIXTURES / "format_1" / "run"
    old, run = saved_reward_stats(folder), fj.load_run(folder)
    stats = jax.device_put(run.member(run.seeds[0], lam=run.grid["lam"][0])[2].reward_stats)
    state, action, slot = np.nonzero(old["visits"])
    successor, ends = np.divmod(old["outcome"][state, action, slot][None], 2)
    features = np.asarray(run.env.features)
    steps = collect(run.agent, run.env, fj.init(run.agent, run.env, KEY))[1].replace(
        obs=features[state][None],
        action=action[None],
        next_obs=features[successor],
        terminated=ends == 1,
    )
    cells = stats.hasher.cells(steps)
    np.testing.assert_array_equal(
        stats.table.predict(cells)[2][0], old["visits"][state, action, slot]
    )
    rows = stats.table.with_rows(cells, False)[1][0]
    np.testing.assert_allclose(stats.table.mean[rows], old["mean"][state, action, slot], 1e-5)


def test_an_old_regression_of_rewards_keeps_their_mean_and_spread(jobs):
    folder = FIXTURES / "format_1" / "parts" / "run"
    old = saved_reward_stats(folder)
    table = fj.load_run(folder, **jobs["parts"][3]).member(0)[2].reward_stats.table
    sums = [table.visits, table.visits * table.mean, table.visits * table.mean**2 + table.squares]
    expected = STEPS * np.array([1, *old["moments"][[0, -1], -1]])
    np.testing.assert_allclose(np.sum(sums, axis=1), expected, rtol=1e-4)


def test_an_old_grid_over_the_discount_is_not_ranked_by_returns_that_differ_in_it(jobs):
    run = fj.load_run(FIXTURES / "format_1" / "discounts" / "run", **jobs["discounts"][3])
    assert run.score_gamma is None and run.ranking().name == "episode_return"
    with pytest.raises(fj.InputError, match="its own discount"):
        run.best("exact_return")


def test_an_old_cartpole_keeps_its_half_applied_length_and_is_not_spliced(jobs, folder):
    shutil.copytree(FIXTURES / "format_1" / "pole" / "run", folder)
    with pytest.raises(fj.InputError, match=r"polemass_length was 0\.05"):
        env = fj.make_env("CartPole-v1", length=0.7)
        train(jobs["pole"][0], env, 2 * STEPS, checkpoint=folder, log_points=2)


def test_an_old_task_that_was_bootstrapped_at_its_limit_still_is():
    old = {"source": "DiscountingChain-bsuite", "reward_noise": 0.0, "params": {}}
    assert not descriptions.rebuild_env(format_1._env(old, {}), None).ends_at_limit


def test_a_job_of_format_2_opens_acts_and_goes_on(folder):
    agent, env, own = released_jobs.with_memory_and_masks()
    fixture = FIXTURES / "format_2"
    expected = json.loads((fixture / "expected.json").read_text())
    policies = (
        fj.load_run(fixture / "run", **own).policy(1, beta=2.0),
        fj.load_policy(fixture / "policy", own["network"], own["env"]),
    )
    for policy in policies:
        probs = released_jobs.probs_after_one_step(policy)
        np.testing.assert_allclose(probs, expected["policy"], atol=1e-5)
    shutil.copytree(fixture / "run", folder)
    options = {"grid": {"beta": [0.5, 2.0]}, "checkpoint": folder, "log_points": 2}
    longer = train(agent, env, STEPS + 16, **options)
    for metric, values in expected["one_more_update"].items():
        np.testing.assert_allclose(longer.metrics[metric], values, rtol=2e-3)


def test_a_job_of_format_3_opens_acts_and_goes_on(folder):
    agent, env = released_jobs.in_other_units()
    fixture = FIXTURES / "format_3"
    expected = json.loads((fixture / "expected.json").read_text())
    frames = np.stack([env.observe(cell) for cell in range(4)])
    policies = fj.load_run(fixture / "run", env=env).policy(1), fj.load_policy(fixture / "policy")
    for policy in policies:
        np.testing.assert_allclose(policy.distribution(frames), expected["policy"], rtol=1e-5)
    shutil.copytree(fixture / "run", folder)
    longer = train(agent, env, STEPS + 16, checkpoint=folder, log_points=2)
    for metric, values in expected["one_more_update"].items():
        np.testing.assert_allclose(longer.metrics[metric], values, rtol=2e-3)


def test_a_job_of_format_4_opens_acts_and_goes_on(folder):
    agent, env = released_jobs.with_a_reward_model()
    fixture = FIXTURES / "format_4"
    expected = json.loads((fixture / "expected.json").read_text())
    frames = np.stack([Walk().show(cell) for cell in range(4)])
    policies = fj.load_run(fixture / "run", env=env).policy(1), fj.load_policy(fixture / "policy")
    for policy in policies:
        np.testing.assert_allclose(policy.probs(frames), expected["policy"], rtol=1e-5)
    best = fj.load_run(fixture / "run", env=env).policy(1, at="best")
    np.testing.assert_allclose(best.probs(frames), expected["best"], rtol=1e-5)
    shutil.copytree(fixture / "run", folder)
    longer = train(agent, env, STEPS + 16, checkpoint=folder, log_points=2, evaluate=2)
    for metric, values in expected["one_more_update"].items():
        np.testing.assert_allclose(longer.metrics[metric], values, rtol=2e-3)
