import json

import gymnasium
import jax
import numpy as np
import pytest

import fiac_jax as fj
from tests.helpers import run_python, tiny, train


@pytest.fixture(scope="module")
def balancer():
    env = fj.make_env("CartPole-v1", time_limit=30)
    return train(tiny(fj.a2c, normalize_obs=True, learning_rate=0.02), env, 8000, seeds=1).policy()


@pytest.fixture(scope="module")
def walker():
    return train(fj.one_step_ac(), "HazardGrid", 200, seeds=1).policy()


def test_a_saved_policy_keeps_its_normaliser_in_a_new_process(balancer, tmp_path):
    obs, path = [[0.1, -0.2, 0.03, 0.1], [0, 0, -0.02, 0]], tmp_path / "my policy é"
    balancer.save(path)
    code = f"import sys, fiac_jax as fj; print(fj.load_policy(sys.argv[1]).probs({obs}).tolist())"
    np.testing.assert_allclose(json.loads(run_python(code, path)), balancer.probs(obs), 1e-5)
    assert balancer.model.view.variance[2] < 0.1
    with pytest.raises(fj.InputError, match="already exists"):
        balancer.save(path)
    for policy in (balancer, fj.load_policy(path)):
        assert policy.evaluate()["episode_length"].max() == 30  # The override reached evaluation.


def test_it_acts_in_a_plain_gymnasium_loop(balancer):
    env = gymnasium.make("CartPole-v1")
    obs, _ = env.reset(seed=0)
    for _ in range(25):
        obs, _, terminated, *_ = env.step(balancer.act(None, obs, greedy=True))
        assert not terminated


def test_sampled_and_greedy_actions_follow_the_probabilities(walker):
    actions = walker.act(jax.random.key(0), np.zeros((100, 100), int))
    np.testing.assert_allclose(np.bincount(actions.ravel()) / 10_000, walker.probs(0), atol=0.02)
    greedy = jax.jit(lambda obs: walker.act(None, obs, greedy=True))(np.arange(9))
    np.testing.assert_array_equal(greedy, walker.probs(np.arange(9)).argmax(axis=-1))


@pytest.mark.parametrize("greedy", [False, True])
def test_fresh_episodes_agree_with_dynamic_programming(walker, greedy):
    probs = walker.probs(np.arange(9))
    probs = np.eye(4)[probs.argmax(axis=-1)] if greedy else probs
    exact = fj.evaluate_exact(walker.env, probs, 0.9, horizon=24).discounted_return
    played = walker.evaluate(episodes=4000, greedy=greedy)["discounted_return"]
    assert abs(played.mean() - exact) < 4 * played.std() / 4000**0.5 + 1e-4


def test_a_table_on_features_saves_its_look_up(tmp_path):
    env = fj.make_env("Umbrella", length=3)
    train(fj.one_step_ac(), env, 3000, seeds=1).policy().save(tmp_path / "policy")
    first_steps = [[need, has, 1] for need in (0, 1) for has in (0, 1)]
    assert fj.load_policy(tmp_path / "policy").act(None, first_steps, greedy=True).tolist() == [
        0,
        0,
        1,
        1,
    ]


def test_bad_input(balancer, walker, tmp_path):
    for call, message in [
        (lambda: balancer.probs([1.0, 2.0]), r"shape \(..., 4\)"),
        (lambda: balancer.act(None, np.zeros(4)), "needs a key"),
        (lambda: balancer.evaluate(walker.env), "does not fit"),
        (lambda: walker.probs(9), "from 0 to 8"),
        (lambda: walker.probs("start"), "numbers"),
        (lambda: walker.evaluate(fj.make_env(walker.env, time_limit=None)), "max_steps"),
        (lambda: fj.load_policy(tmp_path / "nothing"), "no saved policy"),
        (lambda: fj.load_policy(tmp_path), "not a saved policy"),
        (lambda: fj.load_run(tmp_path), "no saved run"),
    ]:
        with pytest.raises(fj.InputError, match=message):
            call()
