import json

import gymnasium
import jax
import numpy as np
import pytest

import fiac_jax as fj
from tests.helpers import (
    KEY,
    Counter,
    Signs,
    assert_close,
    endless,
    run_python,
    shaken_state,
    tiny,
    train,
)
from tests.results.released_jobs import Eye, Walk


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
    assert balancer.model.normalizer.variance[2] < 0.1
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
        (lambda: fj.load_policy(tmp_path / "nothing"), "no saved policy"),
        (lambda: fj.load_policy(tmp_path), "not a saved policy"),
        (lambda: fj.load_run(tmp_path), "no saved run"),
    ]:
        with pytest.raises(fj.InputError, match=message):
            call()


def test_a_diverged_policy_neither_acts_nor_scores(tmp_path):
    run = train(tiny(fj.a2c), "HazardGrid", 160, seeds=1, grid={"learning_rate": [1e-3, 3e38]})
    sound, diverged = (run.policy(learning_rate=rate) for rate in run.grid["learning_rate"])
    assert np.isfinite(sound.evaluate()["episode_return"]).all()
    by_hand = fj.Policy.of(*run.member(learning_rate=3e38))
    for policy in (diverged, by_hand):
        for use, inputs in [
            (policy.act, (KEY, 0)),
            (policy.evaluate, ()),
            (policy.save, (tmp_path / "x",)),
        ]:
            with pytest.raises(fj.InputError, match="diverged"):
                use(*inputs)


def test_a_policy_takes_dicts_and_masks_and_is_saved_with_them(tmp_path):
    agent, env = tiny(fj.a2c, network=fj.CNN((2,), 4)), fj.make_env(Signs())
    policy = fj.Policy.of(agent, env, shaken_state(agent, env).model)
    policy.save(tmp_path / "policy")
    loaded = fj.load_policy(tmp_path / "policy", env=Signs())
    states = jax.vmap(env.reset)(jax.random.split(KEY, 50))
    obs, masks = jax.vmap(Signs().observe)(states), jax.vmap(Signs().action_mask)(states)
    rows, cues = loaded.probs(obs, mask=masks)
    assert_close((rows, cues), policy.probs(env.observation_space.flatten(obs), mask=masks))
    assert cues.shape == (50, 4) and ((rows > 0) == masks[0]).all()
    assert masks[0][np.arange(50), loaded.act(KEY, obs, mask=masks)[:, 0]].all()
    assert loaded.evaluate(episodes=500)["episode_return"].min() == 0
    for call, message in [
        (lambda: policy.act(KEY, obs), "pass this step's as mask="),
        (lambda: policy.act(KEY, obs, mask=np.zeros(7, bool)), "allows no action"),
        (lambda: policy.act(KEY, {"cue": 1}, mask=masks), "with the keys"),
        (lambda: policy.act(KEY, obs | {"cue": 9 + obs["cue"]}, mask=masks), "whole number"),
    ]:
        with pytest.raises(fj.InputError, match=message):
            call()


def test_on_a_finite_mdp_a_policy_knows_its_masks_and_the_exact_return_uses_them(tmp_path):
    env = fj.make_env("Taxi-v4", action_mask=True)
    run = train(tiny(fj.ppo), env, 160, seeds=1)
    run.policy().save(tmp_path / "policy")
    probs = fj.load_policy(tmp_path / "policy").probs(np.arange(500))
    assert ((probs > 0) == env.mask).all()
    exact = fj.evaluate_exact(env, probs).discounted_return
    assert run.metrics["exact_return"][0, -1] == pytest.approx(exact, 1e-4)
    with pytest.raises(fj.InputError, match="has none"):
        run.policy().evaluate(fj.make_env("Taxi-v4"))


@pytest.mark.parametrize("network", [fj.MLP((4,)), fj.CNN((2,), 4), fj.GRU(3), Eye()])
def test_a_policy_exports_for_any_batch_size(network):
    agent, env = tiny(fj.a2c, network=network, normalize_obs=True), fj.make_env(Walk())
    policy = fj.Policy.of(agent, env, shaken_state(agent, env).model)

    def step(key, obs, memory):
        return policy.step(key, obs, memory), policy.probs(obs, memory)

    (size,) = jax.export.symbolic_shape("batch")
    one = (np.zeros((4, 4, 1), np.uint8), policy.start())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), one)
    exported = jax.export.export(jax.jit(step))(KEY, *shapes)
    for count in (1, 7):
        obs = np.random.default_rng(0).integers(4, size=(count, 4, 4, 1), dtype=np.uint8)
        inputs = (KEY, obs, policy.start(count))
        assert_close(exported.call(*inputs), step(*inputs))


def test_episodes_are_played_to_their_end_however_long_and_an_endless_one_is_refused():
    agent = tiny(fj.a2c)
    for settings, max_steps, length in [({}, None, 70), ({}, 33, 33), ({"time_limit": 64}, 99, 64)]:
        env = fj.make_env(Counter(), length=70, pay=2.0, **settings)
        policy = fj.Policy.of(agent, env, fj.init(agent, env, KEY).model)
        played = policy.evaluate(episodes=1030, max_steps=max_steps)
        assert played["episode_length"].values.tolist() == [length] * 1030
        np.testing.assert_allclose(played["discounted_return"], 200 * (1 - 0.99**length), 1e-4)
    policy = fj.Policy.of(agent, endless(None), fj.init(agent, endless(None), KEY).model)
    with pytest.raises(fj.InputError, match="max_steps"):
        policy.evaluate(episodes=1)
