import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fiac_jax as fj
from fiac_jax.critics.rewards.evidence import Evidence
from fiac_jax.critics.rewards.inputs import Cells, Kinds, scramble
from fiac_jax.critics.rewards.table import Table
from tests.helpers import Counter, collect, random_mdp, train


def observe(env, updates, **settings):
    """Fit a reward model under a frozen, nearly uniform policy. Returns it and a fresh rollout."""
    agent = fj.factored_fiac(network=fj.MLP(()), **settings)
    model = agent.reward_model

    def step(_, carry):
        state, trajectory, _ = collect(agent, env, carry[0])
        return state, model.updated(carry[1], trajectory)

    @jax.jit
    def run(key):
        state = fj.init(agent, env, key)
        state, stats = jax.lax.fori_loop(0, updates, step, (state, state.model.reward_stats))
        trajectory = collect(agent, env, state)[1]
        return stats, trajectory, model.predict(stats, trajectory)

    return run(jax.random.key(0))


def true_means(env, trajectory):
    prob, successor, reward, _ = (x[trajectory.state_id, trajectory.action] for x in env.outcomes)
    weight = prob * (successor == np.asarray(trajectory.next_state_id)[..., None])
    return (weight * reward).sum(-1) / weight.sum(-1)


def rms(x):
    return float(np.sqrt(np.mean(np.square(x))))


def test_both_closed_forms_equal_f_found_by_enumeration():
    # Episodes end within four steps, so every path and every value of its rewards can be listed.
    rng, gamma, window = np.random.default_rng(0), 0.9, 2
    table = [
        [
            [
                (p, 2 * min(s // 2 + 1, 4) + k % 2, rng.normal(), s >= 6)
                for k, p in enumerate(rng.dirichlet(np.ones(4)))
            ]
            for _ in range(2)
        ]
        for s in range(10)
    ]
    policy = rng.dirichlet(np.ones(2), 10)
    exact = fj.evaluate_exact(fj.FiniteMDP.from_outcomes(table), policy, gamma)

    def paths(s):
        for a in range(2):
            for p, successor, r, ends in table[s][a]:
                for chance, rest in [(1, ())] if ends else paths(successor):
                    yield policy[s, a] * p * chance, (s, a, r, *rest)

    def mean_reward(s, a, successor):
        outcomes = np.array([x for x in table[s][a] if x[1] == successor])
        return np.average(outcomes[:, 2], weights=outcomes[:, 0])

    for length, tail in ((2 * window + 1, exact.values), (2 * window + 2, exact.action_values)):
        groups = {}
        for chance, path in paths(0):
            visible = tuple(x for i, x in enumerate(path) if i % 3 != 2)[:length]
            total = sum(gamma**t * r for t, r in enumerate(path[2::3]))
            groups[visible] = groups.get(visible, 0) + np.array([chance * total, chance])
        assert len(groups) >= 16
        for z, (weighted, chance) in groups.items():
            steps = sum(gamma**k * mean_reward(*z[2 * k : 2 * k + 3]) for k in range(window))
            assert steps + gamma**window * tail[z[2 * window :]] == pytest.approx(weighted / chance)


@pytest.mark.parametrize("name", ["CliffWalking-v1", "Taxi-v4"])
def test_it_converges_on_noisy_tasks(name):
    env = fj.make_env(name, reward_noise=2.0)
    _, trajectory, predicted = observe(env, 200, num_envs=16, rollout=128)
    truth = true_means(env, trajectory)
    assert rms(trajectory.reward - truth) == pytest.approx(2, rel=0.1)
    assert rms(predicted - truth) < 0.2


def test_it_tells_a_fall_from_a_bump_although_both_land_on_the_start():
    _, trajectory, predicted = observe(fj.make_env("CliffWalking-v1", reward_noise=2.0), 50)
    for action, reward in ((1, -100), (3, -1)):
        moves = (trajectory.obs == 36) & (trajectory.action == action)
        assert moves.any()
        np.testing.assert_allclose(predicted[moves], reward, atol=0.3)


def test_it_is_consistent_where_transitions_share_nothing():
    env = fj.make_env(random_mdp(3, states=6)[0], reward_noise=3.0)
    errors = []
    for updates in (10, 1000):
        _, trajectory, predicted = observe(env, updates, rollout=256)
        errors.append(rms(predicted - true_means(env, trajectory)))
    assert errors[1] < min(0.05, errors[0] / 5)


def test_clean_rewards_come_back_exactly():
    _, trajectory, predicted = observe(random_mdp(1)[0], 50)
    np.testing.assert_allclose(predicted, trajectory.reward, atol=1e-4)


def test_pure_noise_is_shrunk_to_nothing():
    env = fj.FiniteMDP(random_mdp(0)[1], np.zeros((5, 2)), reward_std=1.0)
    _, trajectory, predicted = observe(env, 20)
    assert rms(trajectory.reward) > 0.8
    assert not predicted.any()


@pytest.mark.parametrize("name", ["FrozenLake8x8-v1", "CartPole-v1"])
def test_a_large_one_off_reward_is_not_lost(name):
    stats, trajectory, _ = observe(fj.make_env(name, reward_noise=1.0), 20)
    jackpot = trajectory.replace(reward=trajectory.reward.at[5, 0].set(1000.0))
    assert jax.jit(fj.RewardModel().predict)(stats, jackpot)[5, 0] == pytest.approx(1000)


def test_it_finds_an_action_that_wins_by_a_tenth_of_the_noise():
    bandit = fj.FiniteMDP.from_outcomes([[[(1.0, 0, mean, True)] for mean in (0, 0, 0.1)]])
    agent = fj.factored_fiac(network=fj.MLP((8,)), learning_rate=3e-3)
    run = train(agent, fj.make_env(bandit, reward_noise=1.0), 150_000, seeds=8)
    assert all(run.policy(seed).probs(0)[2] > 0.9 for seed in run.seeds)


@pytest.mark.parametrize(
    ("name", "noise", "error"),
    [("CartPole-v1", 2, 0.05), ("Pendulum-v1", 30, 5), ("Pendulum-v1", 0, 1e-5)],
)
def test_where_nothing_repeats_it_removes_most_noise_and_adds_none(name, noise, error):
    _, clean, _ = observe(fj.make_env(name), 300)
    _, _, predicted = observe(fj.make_env(name, reward_noise=noise), 300)
    assert rms(predicted - clean.reward) < error


class Ring(fj.Env):
    """A random walk round 12 cells, of which one pays. The observation is `show(cell, noise)`."""

    action_space, time_limit = fj.Discrete(2), 50

    def __init__(self, space, show):
        self.observation_space, self.show = space, show

    def reset(self, key):
        return jnp.int32(0), jax.random.normal(key, (3,))

    def observe(self, state):
        return self.show(*state)

    def step(self, key, state, action):
        cell = (state[0] + 2 * action - 1) % 12
        return (cell, jax.random.normal(key, (3,))), jnp.float32(cell == 4), False, {}


CODES = np.random.default_rng(0).normal(size=(12, 5)).astype("f4")
ENCODINGS = {
    "an index": (fj.Discrete(12), lambda cell, _: cell),
    "random numbers": (fj.Box(shape=(5,)), lambda cell, _: 1e4 + jnp.asarray(CODES)[cell]),
    "parts, one of them noise": (
        {"image": fj.Box(0, 1, (3, 4), bool), "noise": fj.Box(shape=(3,))},
        lambda cell, noise: {"image": (jnp.arange(12) == cell).reshape(3, 4), "noise": noise},
    ),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_it_finds_the_same_means_in_any_encoding(encoding):
    ring = Ring(*ENCODINGS[encoding])
    _, clean, _ = observe(fj.make_env(ring), 200)
    _, _, predicted = observe(fj.make_env(ring, reward_noise=2.0), 200)
    assert clean.reward.any() and rms(predicted - clean.reward) < 0.05


def test_it_does_not_tell_apart_states_that_look_alike():
    transitions = np.full((2, 1, 2), 0.5)
    mdp = fj.FiniteMDP(transitions, [[0.0], [2.0]], features=[[1.0], [1.0]], time_limit=9)
    _, trajectory, predicted = observe(mdp, 50)
    assert set(np.unique(trajectory.reward)) == {0, 2}
    np.testing.assert_allclose(predicted, 8 / 9, atol=0.05)  # Each episode starts at 0.


def test_a_full_table_pools_the_rest_and_loses_no_step():
    rng, table = np.random.default_rng(0), Table.of(16, Kinds(1, 1, False))
    for _ in range(40):
        state = rng.integers(1, 200, (32, 4)).astype("u4")
        cells = Cells(np.int32(state % 2), scramble(state), np.stack([state] * 3, axis=-1))
        table = jax.jit(Table.updated)(table, cells, np.float32(3 * (state % 2)), state > 0)
    assert table.keys[2:].all() and table.refitted().visits.sum() == 40 * 32 * 4
    np.testing.assert_allclose(table.predict(cells)[0], 3 * (state % 2), atol=1e-4)


def test_a_reward_that_counts_things_in_an_image_is_exact_although_no_image_repeats():
    class Harvest(fj.Env):
        observation_space, action_space = fj.Box(0, 1, (6, 6, 2), bool), fj.Discrete(2)

        def reset(self, key):
            return jnp.zeros((6, 6, 2), bool)

        def observe(self, state):
            return state

        def step(self, key, state, action):
            onward = state.at[*jax.random.randint(key, (2,), 0, 6), action].set(False)
            onward |= (jax.random.uniform(key, state.shape) < 0.002) & ~state
            return onward, jnp.float32(onward[..., 0].sum() < state[..., 0].sum()), False, {}

    _, clean, _ = observe(fj.make_env(Harvest()), 200)
    _, _, predicted = observe(fj.make_env(Harvest(), reward_noise=1.0), 200)
    assert clean.reward.any() and rms(predicted - clean.reward) < 0.05


class Quiz(fj.Env):
    """It pays for naming the parity of the state. The start, which is 0, never comes again."""

    action_space = fj.Discrete(2)

    def __init__(self, states, as_index):
        self.states, self.observation_space = (
            states,
            fj.Discrete(states) if as_index else fj.Box(shape=()),
        )

    def reset(self, key):
        return jnp.int32(0)

    def observe(self, state):
        return state.astype(self.observation_space.dtype)

    def step(self, key, state, action):
        return jax.random.randint(key, (), 1, self.states), state % 2 == action, False, {}


@pytest.mark.parametrize("env", [Quiz(300, True), Quiz(9, False)], ids=["overflow", "lone start"])
def test_exact_rewards_come_back_whatever_the_table_can_hold(env):
    _, trajectory, predicted = observe(fj.make_env(env), 200)
    np.testing.assert_allclose(predicted, trajectory.reward, atol=0.01)


class HiddenDebt(fj.Env):
    """The first action can take 0.1 at once, and then 1 is lost at the end, with nothing to see."""

    observation_space, action_space = fj.Box(shape=(1,)), fj.Discrete(2)

    def reset(self, key):
        return jnp.int32(0), jnp.int32(0)

    def observe(self, state):
        return jnp.float32(state[0])[None]

    def step(self, key, state, action):
        time, debt = state
        debt = jnp.where(time == 0, action, debt)
        return (time + 1, debt), debt * (0.1 * (time == 0) - (time == 2)), time == 2, {}


def test_a_reward_that_it_cannot_explain_is_still_learned():
    agent = fj.factored_fiac(network=fj.MLP((16,)), learning_rate=3e-3)
    run = train(agent, HiddenDebt(), 40_000, seeds=4, grid={"reward_noise": [0.0, 1.0]})
    assert (run.final("episode_return") > -0.1).all()  # Taking the bait returns −0.9.


def test_noise_of_any_shape_is_not_taken_for_evidence():
    def belief(key, slope):
        x, y = jax.random.t(key, 2.5, (2, 200, 64))
        y = y * jnp.exp(jnp.sin(3 * x)) + slope * x
        return jax.lax.scan(lambda e, xy: (e.updated(*xy, 1.0), None), Evidence.empty(), (x, y))[0]

    keys = jax.random.split(jax.random.key(0), 50)
    assert jax.vmap(belief, (0, None))(keys, 0.0).belief.max() == 0
    assert jnp.median(jax.vmap(belief, (0, None))(keys, 0.3).belief) == 1


def test_masked_steps_do_not_reach_the_model():
    stats, _, _ = observe(fj.make_env(Counter()), 3, episodic=True, rollout=20, num_envs=2)
    assert stats.steps == stats.table.refitted().visits.sum() == 3 * 2 * 7
