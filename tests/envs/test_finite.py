import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fiac_jax as fj
from tests.helpers import endless, random_mdp

SAMPLES = 4000


def step(env, key, state, action, time=0):
    """One step as an agent sees it."""
    draw_key, noise_key = jax.random.split(key)
    state, outcome = env.advance(env.draw(draw_key, ()), state, action, time)
    return state, outcome._replace(reward=env.add_noise(noise_key, outcome.reward))


@jax.jit
def sample_every_pair(env):
    """Outcomes `[states, actions, SAMPLES]`, and the states after them."""
    shape = (env.num_states, env.num_actions, SAMPLES)
    state, action, _ = (index.ravel() for index in jnp.indices(shape, jnp.int32))
    keys = jax.random.split(jax.random.key(0, impl="philox4x32"), state.size)
    stepped = jax.vmap(step, (None, 0, 0, 0))(env, keys, state, action)
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), stepped)


def assert_frequencies(samples, probs):
    frequencies = (np.asarray(samples)[..., None] == np.arange(probs.shape[-1])).mean(axis=-2)
    assert (np.abs(frequencies - probs) <= 5 * np.sqrt(probs * (1 - probs) / SAMPLES) + 1e-9).all()


@pytest.mark.parametrize("name", ["FrozenLake8x8-v1", "CliffWalkingSlippery-v1"])
def test_sampled_frequencies_match_gymnasiums_table(name):
    table = gymnasium.make(name).unwrapped.P
    probs, rewards = np.zeros((len(table), 4, len(table))), np.zeros((len(table), 4))
    for s, a in np.ndindex(rewards.shape):
        for p, successor, reward, _ in table[s][a]:
            probs[s, a, successor] += p
            rewards[s, a] += p * reward
    _, outcome = sample_every_pair(fj.make_env(name))
    assert_frequencies(outcome.obs, probs.clip(max=1))
    error = 5 * outcome.reward.std(axis=-1) / SAMPLES**0.5 + 1e-5
    assert (np.abs(outcome.reward.mean(axis=-1) - rewards) <= error).all()


def test_dense_tables_with_random_rewards_starts_and_features():
    start, features = np.array([0.1, 0.6, 0.3, 0, 0]), np.arange(10.0).reshape(5, 2)
    mdp, transitions, rewards = random_mdp(0, start=start, reward_std=0.3, features=features)
    state, outcome = sample_every_pair(fj.make_env(mdp, reward_noise=0.4))
    successor = np.asarray(outcome.state_id)
    assert_frequencies(successor[:4], transitions[:4])
    assert_frequencies(state[4], start)
    np.testing.assert_array_equal(outcome.obs, features[successor])
    np.testing.assert_array_equal(outcome.terminated, successor == 4)
    residual = (outcome.reward - np.take_along_axis(rewards, successor, axis=-1))[:4]
    assert (residual.mean(), residual.std()) == pytest.approx((0, 0.5), abs=0.02)


def test_umbrella_pays_for_the_first_action_at_the_last_step():
    env = fj.make_env("Umbrella", length=3)

    def episode(key):
        state = env.reset(key)
        first, outcomes = env.observe(state), []
        for t, action in enumerate((1, 0, 0)):
            state, outcome = step(env, jax.random.fold_in(key, 10 + t), state, jnp.int32(action), t)
            outcomes.append(outcome)
        return first, outcomes

    keys = jax.random.split(jax.random.key(0, impl="philox4x32"), SAMPLES)
    first, (one, two, three) = jax.jit(jax.vmap(episode))(keys)
    assert_frequencies(2 * first[:, 0] + first[:, 1], np.full(4, 0.25))
    np.testing.assert_allclose(two.obs, np.c_[first[:, 0], [[1, 1 / 3]] * SAMPLES], 1e-6)
    assert_frequencies((one.reward + 1) / 2, np.full(2, 0.5))
    np.testing.assert_array_equal(three.reward, 2 * first[:, 0] - 1)
    assert three.terminated.all() and not two.terminated.any()


def test_a_time_limit_truncates_without_terminating():
    env, key = endless(2), jax.random.key(0)
    first, second = (jax.jit(step)(env, key, env.reset(key), 0, t)[1] for t in (0, 1))
    assert (first.truncated, second.truncated, second.terminated) == (0, 1, 0)
    assert jax.jit(step)(fj.make_env(env, ends_at_limit=True), key, 0, 0, 1)[1].terminated


def test_keywords_reach_gymnasium():
    env = fj.make_env("FrozenLake-v1", desc=["SF", "HG"], is_slippery=False, time_limit=9)
    assert (env.num_states, env.time_limit) == (4, 9)
    assert fj.evaluate_exact(env, np.eye(4)[[2, 1, 0, 0]], 0.5).discounted_return == pytest.approx(
        0.5
    )
    assert fj.make_env("CliffWalking-v1").time_limit is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transitions": np.full((2, 1, 2), 0.4)}, r"transitions\[0, 0\] sums to 0.8"),
        ({"transitions": np.ones((2, 1, 3))}, "states, actions, states"),
        ({"rewards": np.zeros(2)}, "rewards must have shape"),
        ({"rewards": [[np.nan], [0]]}, "finite"),
        ({"start": [0.5, 0.6]}, "start sums to 1.1"),
        ({"start": 2}, "start"),
        ({"terminal": [2]}, "terminal"),
        ({"terminal": [0, 0]}, "booleans"),
        ({"time_limit": 0}, "time_limit"),
        ({"action_mask": [[False], [True]]}, "no action in state 0"),
        ({"reward_std": -1}, "reward_std"),
        ({"features": np.zeros((3, 2))}, "features"),
    ],
)
def test_bad_tables(changes, message):
    tables = {"transitions": np.full((2, 1, 2), 0.5), "rewards": np.zeros((2, 1))}
    with pytest.raises(fj.InputError, match=message):
        fj.FiniteMDP(**tables | changes)


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("FrozenLake8x8", {}, "did you mean FrozenLake8x8-v1"),
        ("cartpole", {}, "CartPole-v1"),
        ("Umbrella", {"lenght": 5}, "did you mean length"),
        ("Umbrella", {"length": 0}, "length"),
        ("HazardGrid", {"reward_noise": -1}, "reward_noise"),
        ("FrozenLake-v1", {"slippery": True}, "slippery"),
        ("FrozenLake-v1", {"map_name": None}, "random map"),
        ("Taxi-v4", {"fickle_passenger": True}, "not supported"),
        ("CartPole-v1", {"gravty": 1.0}, "did you mean gravity"),
        ("Umbrella", {"time_limit": 20}, "deciding reward"),
        ("MemoryChain-bsuite", {"memory_length": 10, "time_limit": 10}, "deciding reward"),
        ("DeepSea-bsuite", {"size": 10, "time_limit": 8}, "deciding reward"),
        ("DiscountingChain-bsuite", {"time_limit": 50}, "deciding reward"),
        ("CliffWalking-v1", {"ends_at_limit": True}, "needs a time_limit"),
        ("Acrobot-v1", {"link_length_2": 2.0}, "never reads link_length_2"),
        ("CartPole-v1", {"time_limit": 5, "max_steps_in_episode": 6}, "not both"),
        ("UmbrellaChain-bsuite", {"chain_length": 200}, "deciding reward"),
    ],
)
def test_bad_requests(name, keywords, message):
    with pytest.raises(fj.InputError, match=message):
        fj.make_env(name, **keywords)
