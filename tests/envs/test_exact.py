import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fiac_jax as fj
from fiac_envs.finite import chains, exact
from tests.helpers import endless, random_mdp

mdps = st.builds(random_mdp, st.integers(0, 10_000), st.integers(2, 7), st.integers(1, 3))


def random_policy(mdp, seed=0):
    return np.random.default_rng(seed).dirichlet(np.ones(mdp.num_actions), mdp.num_states)


@pytest.mark.parametrize(
    ("name", "optimal", "uniform"),
    [
        ("FrozenLake-v1", 0.542026, 0.012356),
        ("FrozenLake8x8-v1", 0.414640, 0.001100),
        ("CliffWalking-v1", -12.247898, -1072.236027),
        ("Taxi-v4", 6.327464, -384.804037),
        ("Umbrella", 0.99**49, 0),
    ],
)
def test_known_returns(name, optimal, uniform):
    env = fj.make_env(name)
    policies = (exact.optimal_policy(env, 0.99), exact.uniform_policy(env))
    found = [fj.evaluate_exact(env, probs).discounted_return for probs in policies]
    assert found == pytest.approx([optimal, uniform], abs=1e-6)
    assert exact.share_of_optimum(env, np.array(found), 0.99) == pytest.approx([1, 0])


@pytest.mark.parametrize(
    ("horizon", "expected"),
    [
        (24, (0.2322361089, 0.5864345151, 0.1813293759, -8.1835693124)),
        (None, (5 / 17, 12 / 17, 0, -8.2830221370)),
    ],
)
def test_hazard_grid_under_the_uniform_policy(horizon, expected):
    result = fj.evaluate_exact(fj.make_env("HazardGrid"), np.full((9, 4), 0.25), 0.9, horizon)
    found = (*result.end_probs[[8, 5]], result.unfinished, result.discounted_return)
    assert found == pytest.approx(expected, abs=1e-10)


def test_hazard_grid_under_the_optimal_policy():
    env = fj.make_env("HazardGrid")
    probs = exact.optimal_policy(env, 0.9)
    result = fj.evaluate_exact(env, probs, 0.9)
    assert (result.discounted_return, result.end_probs[8]) == pytest.approx((4.58, 1))
    assert fj.evaluate_exact(env, probs, 1).discounted_return == pytest.approx(7)


@given(mdps, st.floats(0, 0.95), st.integers(1, 6))
def test_values_match_a_plain_dense_iteration(tables, gamma, horizon):
    mdp, transitions, rewards = tables
    probs, values, by_horizon = random_policy(mdp), np.zeros(mdp.num_states), {}
    for steps in range(1, 600):
        values = np.einsum("sa,sat,sat->s", probs, transitions, rewards + gamma * values)
        values[-1] = 0
        by_horizon[steps] = values
    np.testing.assert_allclose(fj.evaluate_exact(mdp, probs, gamma).values, values, atol=1e-9)
    cut_off = fj.evaluate_exact(mdp, probs, gamma, horizon)
    np.testing.assert_allclose(cut_off.values, by_horizon[horizon], atol=1e-9)


@given(mdps, st.floats(0, 0.99), st.integers(0, 100))
def test_no_policy_beats_the_optimal_one(tables, gamma, seed):
    mdp = tables[0]
    best = fj.evaluate_exact(mdp, exact.optimal_policy(mdp, gamma), gamma)
    assert (
        best.values >= fj.evaluate_exact(mdp, random_policy(mdp, seed), gamma).values - 1e-9
    ).all()


@pytest.mark.parametrize(
    ("env", "probs", "gamma", "message"),
    [
        (endless(5), [[0.5, 0.4]], 0.9, "sum to 1"),
        (endless(5), [[1.5, -0.5]], 0.9, "negative"),
        (endless(5), [1.0], 0.9, "shape"),
        (endless(5), [[0.5, 0.5]], 1.5, "gamma"),
        (endless(5), [[0.5, 0.5]], 1, "needs a horizon"),
        ("CartPole-v1", [[1.0]], 0.9, "finite MDP"),
    ],
)
def test_bad_input(env, probs, gamma, message):
    with pytest.raises(fj.InputError, match=message):
        fj.evaluate_exact(fj.make_env(env), probs, gamma)


def test_masks_reach_the_exact_solver():
    env, taxi = fj.make_env("Taxi-v4", action_mask=True), gymnasium.make("Taxi-v4").unwrapped
    np.testing.assert_array_equal(env.mask, [taxi.action_mask(state) for state in range(500)])
    assert exact.optimal_return(env, 0.99) == pytest.approx(6.327464)
    assert -200 < fj.evaluate_exact(env, exact.uniform_policy(env)).discounted_return < 0
    with pytest.raises(fj.InputError, match="masks it"):
        fj.evaluate_exact(env, np.full((500, 6), 1 / 6))
    bandit = fj.FiniteMDP(np.ones((1, 3, 1)), [[1, 9, 2]], action_mask=[[True, False, True]])
    assert exact.optimal_return(bandit, 0.5) == pytest.approx(4)


def test_a_limit_that_is_part_of_the_task_is_the_horizon():
    # Staying pays 1 a step, and leaving pays 3 once: with time to watch, stay and then leave.
    table = [[[(1.0, 0, 1.0, False)], [(1.0, 0, 3.0, True)]]]
    env = fj.make_env(fj.FiniteMDP.from_outcomes(table), time_limit=4, ends_at_limit=True)
    assert fj.evaluate_exact(env, [[1, 0]], 1).discounted_return == pytest.approx(4)
    assert exact.optimal_return(env, 1) == pytest.approx(6)


@pytest.mark.parametrize("ends", [0.0, 0.01])
def test_a_large_tangled_mdp_is_solved_without_factorising(ends, monkeypatch):
    rng, shape = np.random.default_rng(0), (3000, 4, 3)
    columns = (
        rng.dirichlet(np.ones(3), shape[:2]),
        rng.integers(3000, size=shape),
        rng.normal(size=shape),
        rng.uniform(size=shape) < ends,
    )
    mdp = fj.FiniteMDP.from_outcomes(np.stack(columns, axis=-1).tolist())
    probs, values, (prob, successor, reward, terminated) = (
        random_policy(mdp),
        np.zeros(3000),
        columns,
    )
    for _ in range(600):
        values = (probs[..., None] * prob * (reward + 0.95 * ~terminated * values[successor])).sum(
            (1, 2)
        )
    monkeypatch.setattr(chains, "splu", None)
    found = fj.evaluate_exact(mdp, probs, 0.95)
    np.testing.assert_allclose(found.values, values, atol=1e-8)
    assert found.unfinished == pytest.approx(0 if ends else 1, abs=1e-8)
    assert exact.optimal_return(mdp, 0.95) > found.discounted_return
