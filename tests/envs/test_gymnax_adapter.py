import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from gymnax.wrappers.purerl import GymnaxWrapper

import fiac_jax as fj
from tests.helpers import Counter, CounterState, assert_close, tiny, train


class Doubled(GymnaxWrapper):
    def step(self, key, state, action, params=None):
        obs, state, reward, *rest = self._env.step(key, state, action, params)
        return obs, state, 2 * reward, *rest


def play(env, steps):
    def step(state, key):
        state, outcome = env.step(key, state, jnp.int32(1))
        return state, (env.observe(state).value, outcome)

    key = jax.random.key(0, impl="philox4x32")
    return jax.jit(lambda: jax.lax.scan(step, env.reset(key), jax.random.split(key, steps))[1])()


def test_the_fast_path_equals_gymnaxs_own_step_and_wrappers_are_not_skipped():
    obs, fast = play(fj.make_env(Counter(), length=3, time_limit=3), 7)
    wrapped_obs, wrapped = play(fj.make_env(Doubled(Counter()), length=3, time_limit=3), 7)
    assert_close((wrapped_obs, wrapped), (obs, fast._replace(reward=2 * fast.reward)))
    assert fast.successor.value[:, 0].tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert obs[:, 0].tolist() == [1, 2, 0, 1, 2, 0, 1]
    assert fast.terminated.tolist() == fast.truncated.tolist() == [0, 0, 1, 0, 0, 1, 0]


def test_keywords_reach_the_constructor_and_the_params():
    assert fj.make_env("Catch-bsuite", rows=4, columns=3).observation_space.shape == (4, 3)
    assert fj.make_env("CartPole-v1", gravity=3, time_limit=9).params.gravity == 3.0


def test_two_environments_of_one_name_share_a_compilation():
    first, second = fj.make_env("CartPole-v1"), fj.make_env("CartPole-v1", gravity=5.0)
    assert jax.tree.structure(first) == jax.tree.structure(second)


def test_nested_observations_are_flattened_with_indices_one_hot():
    class Nested(Counter):
        def reset_env(self, key, params):
            return {"x": jnp.zeros((2, 1)), "cell": jnp.int32(0)}, CounterState(time=0)

        def step_env(self, key, state, action, params):
            return {"x": jnp.ones((2, 1)), "cell": jnp.int32(2)}, *super().step_env(
                key, state, action, params
            )[1:]

        def observation_space(self, params):
            return spaces.Dict({"x": spaces.Box(0, 1, (2, 1)), "cell": spaces.Discrete(3)})

    assert play(fj.make_env(Nested()), 1)[0].tolist() == [[1, 1, 0, 0, 1]]


class FiveValues(Counter):
    def step(self, key, state, action, params=None):
        return self.step_env(key, state, action, params)


class ChangesType(Counter):
    def step_env(self, key, state, action, params):
        return jnp.zeros(1), CounterState(time=state.time + 0.5), 0.0, False, {}


class NoStep(Counter):
    step_env = gymnax.environments.environment.Environment.step_env


class NoSpace(Counter):
    action_space = gymnax.environments.environment.Environment.action_space


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (FiveValues(), "terminated, truncated"),
        (ChangesType(), r"state.time is int32\[\] after reset but float32"),
        (NoStep(), "must implement step_env"),
        (NoSpace(), "must implement action_space"),
        (object(), "lacks default_params"),
        (Counter, "a class"),
    ],
)
def test_a_faulty_environment_is_named_at_once(env, message):
    with pytest.raises(fj.InputError, match=message):
        fj.make_env(env)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in gymnax.registered_envs if "MNIST" not in name])
def test_every_environment_trains(name):
    agent = tiny(fj.fiac, window=2, reward_model=fj.RewardModel())
    with jax.numpy_rank_promotion("allow"):  # Some of gymnax's own code relies on it.
        metrics = train(agent, name, 48, seeds=1).metrics
    assert not metrics["diverged"].any()
    assert np.isfinite(metrics["critic_loss"]).all() and (metrics["grad_norm"] > 0).all()
