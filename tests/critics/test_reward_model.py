import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fiac_jax as fj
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


def test_a_large_one_off_reward_is_not_lost():
    env = fj.make_env("FrozenLake8x8-v1", reward_noise=1.0)
    stats, trajectory, _ = observe(env, 100)
    jackpot = trajectory.replace(
        state_id=trajectory.state_id.at[0, 0].set(62),
        action=trajectory.action.at[0, 0].set(2),
        next_state_id=trajectory.next_state_id.at[0, 0].set(63),
        terminated=trajectory.terminated.at[0, 0].set(True),
        reward=trajectory.reward.at[0, 0].set(100.0),
    )
    predicted = jax.jit(lambda: stats.updated(jackpot).predict(jackpot))()
    assert predicted[0, 0] == pytest.approx(100, abs=1)
    assert np.abs(predicted.ravel()[1:]).max() < 0.1


def test_a_large_one_off_reward_is_not_lost_on_continuous_observations():
    stats, trajectory, _ = observe(fj.make_env("CartPole-v1", reward_noise=1.0), 50)
    jackpot = trajectory.replace(reward=trajectory.reward.at[5, 0].set(100.0))
    assert jax.jit(stats.predict)(jackpot)[5, 0] == pytest.approx(100)


def test_it_finds_an_action_that_wins_by_a_tenth_of_the_noise():
    bandit = fj.FiniteMDP.from_outcomes([[[(1.0, 0, mean, True)] for mean in (0, 0, 0.1)]])
    agent = fj.factored_fiac(network=fj.MLP((8,)), learning_rate=3e-3)
    run = train(agent, fj.make_env(bandit, reward_noise=1.0), 150_000, seeds=8)
    assert all(run.policy(seed).probs(0)[2] > 0.9 for seed in run.seeds)


@pytest.mark.parametrize(
    ("name", "noise"), [("CartPole-v1", 2), ("Pendulum-v1", 3), ("Pendulum-v1", 0)]
)
def test_the_regression_removes_most_noise_and_adds_little(name, noise):
    _, clean, _ = observe(fj.make_env(name), 100)
    _, _, predicted = observe(fj.make_env(name, reward_noise=noise), 100)
    assert rms(predicted - clean.reward) < 0.15 * noise + 0.05 * rms(clean.reward)


def test_memory_is_linear_in_the_transitions():
    env = fj.make_env("Taxi-v4")
    state = jax.eval_shape(lambda: fj.init(fj.factored_fiac(), env, jax.random.key(0)))
    assert sum(x.size for x in jax.tree.leaves(state.model.reward_stats)) == 4 * 500 * 6


def test_masked_steps_do_not_reach_the_model():
    stats, _, _ = observe(fj.make_env(Counter()), 3, episodic=True, rollout=20, num_envs=2)
    assert stats.steps == jnp.float32(3 * 2 * 7)
