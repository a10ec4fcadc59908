"""A costly reset is computed only when an episode ends, and gives what a cheap one would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fiac_jax as fj
from fiac_envs.adapters import resets
from tests.helpers import KEY, assert_close, collect, tiny, train


class Worlds(fj.Env):
    """Each episode shows the number that it drew, and ends with probability 0.1 a step."""

    observation_space, action_space = fj.Box(0, 1, (1,)), fj.Discrete(2)

    def reset(self, key):
        return jax.random.uniform(key, (1,))

    def observe(self, state):
        return state

    def step(self, key, state, action):
        return state, action * state[0], jax.random.uniform(key) < 0.1, {}


def test_resets_are_as_many_as_the_episodes_and_each_is_its_own_draw():
    drawn = []

    class Counted(Worlds):
        def reset(self, key):
            state = super().reset(key)
            jax.debug.callback(lambda x: drawn.append(float(x[0])), state)
            return state

    run = train(tiny(fj.a2c), Counted(), 1600, seeds=4)
    jax.effects_barrier()
    assert len(drawn) == run.metrics["episodes"].sum() + 4 * 2 == len(set(drawn))
    assert np.mean(drawn) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("env", "grid"), [(Worlds, None), ("MountainCar-v0", {"max_speed": [0.001, 0.07]})]
)
def test_waiting_changes_no_result(env, grid, monkeypatch):
    runs = []
    for threshold in (np.inf, 0):
        monkeypatch.setattr(resets, "_COSTLY", threshold)
        jax.clear_caches()
        runs.append(train(tiny(fj.a2c), fj.make_env(env, time_limit=5), 160, seeds=3, grid=grid))
    assert_close(*([run.metrics[x].values for x in run.metrics] for run in runs), 1e-3)


def test_only_needed_rows_are_computed_under_any_nesting_of_vmap():
    needed = np.random.default_rng(0).random((5, 40)) < 0.3
    rows, columns = np.arange(5.0), np.arange(40.0)

    def pick(is_needed, row, column):
        return resets.only_if(is_needed, lambda x, y, z: {"sum": 100 * x + y + z}, row, column, 1.0)

    found = jax.vmap(jax.vmap(pick, (0, None, 0)), (0, 0, None))(needed, rows, columns)["sum"]
    np.testing.assert_array_equal(found, needed * (100 * rows[:, None] + columns + 1))
    shared = jax.vmap(pick, (None, 0, None))(jnp.bool_(True), rows, 2.0)["sum"]
    np.testing.assert_array_equal(shared, 100 * rows + 3)


def test_a_rollout_holds_no_large_state_for_every_step_and_can_be_differentiated():
    class Large(Worlds):
        action_space = fj.Box(-1, 1, (1,))

        def reset(self, key):
            return jax.random.uniform(key, (10_000,))

        def observe(self, state):
            return state[:1]

        def step(self, key, state, action):
            return state + action[0], state.mean(), jax.random.uniform(key) < 0.1, {}

    agent, env = tiny(fj.a2c, rollout=200), fj.make_env(Large())
    state = fj.init(agent, env, KEY)
    memory = collect.lower(agent, env, state).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 200 * 2 * 10_000 * 4 / 4

    def total_reward(params):
        model = state.model.replace(params=params)
        return collect(agent, env, state.replace(model=model))[1].reward.sum()

    assert jax.grad(total_reward)(state.model.params).actor["params"]["log_std"] != 0
