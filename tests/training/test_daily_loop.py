"""Evaluating, diagnosing, stopping, fine-tuning and searching."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import fiac_jax as fj
from fiac_jax.algorithms import update
from tests.helpers import KEY, Corridor, collect, learn, shaken_state, tiny, train

A2C = tiny(fj.a2c, learning_rate=0.03)


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def greedy_return(policy):
    return policy.evaluate(episodes=1, greedy=True)["episode_return"].item()


def test_evaluation_scores_every_member_and_changes_nothing():
    env, options = fj.make_env("CartPole-v1"), {"grid": {"force_mag": [2.0, 10.0]}}
    plain, evaluated = (train(A2C, env, 64, 3, evaluate=x, **options) for x in (None, 300))
    xr.testing.assert_identical(evaluated.metrics[list(plain.metrics)], plain.metrics)
    for force in (2.0, 10.0):
        assert_same(*(x.member(2, force_mag=force)[2] for x in (plain, evaluated)))
        played = plain.policy(2, force_mag=force).evaluate(episodes=300, greedy=True)
        logged = evaluated.metrics["eval_return"].sel(seed=2, force_mag=force)[-1]
        assert logged.item() == pytest.approx(played["episode_return"].mean().item(), rel=0.15)


def test_the_best_policy_is_that_of_the_best_log_point_and_survives_a_resume(tmp_path):
    seen = []

    def keep(metrics, run):
        seen.append([run.policy(seed) for seed in run.seeds])
        if len(seen) == 3:
            raise StopIteration

    agent = A2C.replace(learning_rate=0.3)  # So high that it loses what it had learned.
    options = {"evaluate": 2, "log_points": 8, "checkpoint": tmp_path}
    stopped = train(agent, "HazardGrid", 512, 8, callback=keep, **options)
    assert stopped.metrics["step"].values.tolist() == [64, 128, 192]
    xr.testing.assert_identical(fj.load_run(tmp_path).metrics, stopped.metrics)
    run = train(agent, "HazardGrid", 512, 8, callback=keep, **options)
    whole = train(agent, "HazardGrid", 512, 8, evaluate=2, log_points=8)
    xr.testing.assert_identical(run.metrics, whole.metrics)
    scores = run.metrics["eval_return"].values
    np.testing.assert_array_equal(scores.T, [[*map(greedy_return, row)] for row in seen])
    assert (scores.max(axis=1) > scores[:, -1]).any()
    saved = fj.load_run(tmp_path)
    for seed, row in enumerate(scores):
        last_best = np.flatnonzero(row == row.max())[-1]
        for source in (run, saved):
            assert_same(source.policy(seed, at="best").model, seen[last_best][seed].model)


class Lever(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action), True, False, {"pulled": bool(action)}


def test_evaluation_on_the_host_logs_info():
    run = train(A2C, fj.make_env(Lever), 320, evaluate=3)
    assert (run.metrics["eval_return"][:, -1] == 1).all()
    assert (run.metrics["eval_info_pulled"][:, -1] == 1).all()
    assert (run.metrics["info_pulled"][:, 0] < 1).all()


def test_a_run_is_saved_if_the_environment_fails_in_evaluation(tmp_path):
    class Fragile(Lever):
        steps, breaks_at = 0, 2 * 32 + 1  # The first step of the first evaluation.

        def step(self, action):
            Fragile.steps += 1
            if Fragile.steps == Fragile.breaks_at:
                raise RuntimeError("broken")
            return super().step(action)

    job = (A2C, fj.make_env(Fragile), 128)
    with pytest.raises(RuntimeError, match="broken"):
        train(*job, evaluate=3, checkpoint=tmp_path)
    resumed = train(*job, evaluate=3, checkpoint=tmp_path)
    assert Fragile.steps == 2 * (128 + 4 * 3) + 1  # Nothing was played twice.
    assert resumed.metrics["live_steps"][0].values.tolist() == [32, 64, 96, 128]


def test_a_diverged_seed_keeps_its_best_policy_from_before():
    agent = tiny(fj.a2c, schedule=lambda steps: jnp.where(steps < 32, 1, jnp.nan))
    run = train(agent, "HazardGrid", 64, evaluate=2)
    assert run.policy(0).diverged and run.metrics["eval_return"][0, -1] == -np.inf
    assert greedy_return(run.policy(0, at="best")) == run.metrics["eval_return"][0].max()


def test_the_diagnostics_match_their_definitions():
    env = fj.make_env("CartPole-v1")
    agent = tiny(fj.ppo, epochs=2, minibatches=1, learning_rate=0.05, clip=0.1)
    state, raw, ended = collect(agent, env, shaken_state(agent, env))
    # The first epoch's ratios are 1, and the second's are those after one step.
    stepped = learn(agent.replace(epochs=1), state, raw, ended)[0].model.params.actor
    steps = update.preprocessed(agent, state.model, raw)
    policy = update.policy_on(agent, stepped, steps, None)
    ratio = np.exp(policy.log_prob(raw.action) - raw.log_prob)
    metrics = learn(agent, state, raw, ended)[1].metrics
    assert metrics["approx_kl"] == pytest.approx(np.mean(ratio - 1 - np.log(ratio)) / 2, 1e-3)
    assert 0 < metrics["clip_fraction"] == pytest.approx(np.mean(np.abs(ratio - 1) > 0.1) / 2)


def test_explained_variance_is_the_share_that_the_state_tells():
    # One step pays 0 or 2 by the state, plus noise of variance 1: half of the variance is known.
    outcomes = [[[(1.0, 0, pay, True)]] for pay in (0, 2)]
    env = fj.make_env(fj.FiniteMDP.from_outcomes(outcomes, start=[0.5, 0.5]), reward_noise=1.0)
    for agent in (tiny(fj.a2c, learning_rate=0.003), fj.one_step_ac(critic_learning_rate=0.01)):
        explained = train(agent, env, 16_000).metrics["explained_variance"]
        np.testing.assert_allclose(explained[:, -1], 0.5, atol=0.04)


@pytest.fixture(scope="module")
def earlier():
    return train(A2C, "CartPole-v1", 64, [3, 5], grid={"lam": [0.5, 0.9]})


def test_fine_tuning_carries_each_seeds_networks_and_normalisers(earlier, tmp_path):
    frozen = A2C.replace(learning_rate=0.0, lam=0.9, num_envs=4)
    env = fj.make_env("CartPole-v1", gravity=20.0)
    run = train(frozen, env, 32, [5, 3], start=earlier, checkpoint=tmp_path)
    for seed in (3, 5):
        before, after = earlier.member(seed, lam=0.9)[2], run.member(seed)[2]
        assert_same(after.params, before.params)
        assert after.scales.steps == before.scales.steps + 32
        assert after.normalizer.total >= before.normalizer.total + 32
    with pytest.raises(fj.InputError, match="start was"):
        train(frozen, env, 32, [5, 3], checkpoint=tmp_path)
    policy = earlier.policy(3, lam=0.5)
    other = train(tiny(fj.ppo, learning_rate=0.0), env, 16, 2, start=policy)
    assert_same(other.member(1)[2].params.actor, policy.model.params.actor)


@pytest.mark.parametrize(
    ("settings", "seed", "message"),
    [
        ({"network": fj.MLP((9,))}, 3, r"the actor does not fit: .* is \(8, 2\) in start"),
        ({"critic": fj.FutureCritic()}, 3, "the critic does not fit"),
        ({"normalize_obs": False}, 3, "normalize_obs"),
        ({"normalize_returns": False}, 3, "normalize_returns does not fit"),
        ({"lam": 0.7}, 3, "has no point"),
        ({}, 4, "no seed 4"),
    ],
)
def test_a_start_that_does_not_fit_is_named(earlier, settings, seed, message):
    with pytest.raises(fj.InputError, match=message):
        train(A2C.replace(**{"lam": 0.5} | settings), "CartPole-v1", 64, [seed], start=earlier)


def test_fine_tuning_finds_the_point_of_a_list_or_takes_the_one_chosen():
    agent = fj.one_step_ac(critic_learning_rate=0.0)
    search = train(agent, "HazardGrid", 100, grid=[{}, {"learning_rate": 0.0}, {"gamma": 0.5}])
    frozen = agent.replace(learning_rate=0.0)
    for start, point in ((search, 1), (search.sel(point=2), 2)):
        run = train(frozen, "HazardGrid", 100, start=start)
        assert_same(run.member(1)[2].params, search.member(1, point=point)[2].params)


def test_a_callbacks_own_run_is_left_alone():
    seen = []
    train(fj.one_step_ac(), "HazardGrid", 100, callback=lambda _, run="mine": seen.append(run))
    assert seen == ["mine"] * 4


def test_a_list_of_points_is_the_same_points_of_a_grid(tmp_path):
    agent, env = fj.one_step_ac(), fj.make_env("HazardGrid")
    grid = {"learning_rate": [0.001, 0.1], "reward_noise": [0.0, 1.0]}
    points = [{"learning_rate": np.float64(0.001), "reward_noise": 1.0}, {"learning_rate": 0.1}]
    listed = train(agent, env, 2000, grid=iter(points), checkpoint=tmp_path)
    combined = train(agent, env, 2000, grid=grid).metric()
    assert listed.metric().dims == ("point", "seed", "step") and len(listed._groups) == 1
    np.testing.assert_allclose(listed.metric(), combined.values[[0, 1], [1, 0]], rtol=1e-4)
    np.testing.assert_array_equal(listed.metrics["reward_noise"], [1, np.nan])
    saved = fj.load_run(tmp_path)
    xr.testing.assert_identical(saved.metrics, listed.metrics)
    assert saved.best() == points[1] and saved.grid == points
    assert_same(saved.policy(1, **saved.best()).model, listed.policy(1, point=1).model)
    assert len(fj.plot_sensitivity(saved).axes) == len(fj.plot_curves(saved).axes) == 2


def test_bad_input(earlier):
    for call, message in [
        (lambda: earlier.policy(3, lam=0.5, at="best"), "evaluate="),
        (lambda: earlier.policy(3, lam=0.5, at="bset"), "best"),
        (lambda: train(A2C, Corridor(), 64, evaluate=-1), "evaluate"),
        (lambda: train(A2C, Corridor(), 64, start="runs/old"), "load_run"),
        (lambda: train(A2C, Corridor(), 64, start=fj.init(A2C, earlier.env, KEY)), "a Run or"),
        (lambda: train(A2C, Corridor(), 64, grid=[]), "list of dicts"),
        (lambda: train(A2C, Corridor(), 64, grid=[{"lr": 0.1}]), "learning_rate"),
        (lambda: train(A2C, Corridor(), 64, grid=[{"lam": [0.1, 0.2]}]), "only numbers"),
    ]:
        with pytest.raises(fj.InputError, match=message):
            call()
