import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from gymnax.wrappers.purerl import GymnaxWrapper

import fiac_jax as fj
from tests.helpers import KEY, Counter, CounterState, assert_close, collect, tiny, train


class Doubled(GymnaxWrapper):
    def step(self, key, state, action, params=None):
        obs, state, reward, *rest = self._env.step(key, state, action, params)
        return obs, state, 2 * reward, *rest


def play(env, steps):
    def step(state, key):
        state, outcome = env.advance(env.draw(key, ()), state, jnp.int32(1), 0)
        return state, (env.observe(state), outcome)

    key = jax.random.key(0, impl="philox4x32")
    return jax.jit(lambda: jax.lax.scan(step, env.reset(key), jax.random.split(key, steps))[1])()


def test_the_fast_path_equals_gymnaxs_own_step_and_wrappers_are_not_skipped():
    obs, fast = play(fj.make_env(Counter(), length=3, time_limit=3), 7)
    wrapped_obs, wrapped = play(fj.make_env(Doubled(Counter()), length=3, time_limit=3), 7)
    assert_close((wrapped_obs, wrapped), (obs, fast._replace(reward=2 * fast.reward)))
    assert fast.obs[:, 0].tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert obs[:, 0].tolist() == [1, 2, 0, 1, 2, 0, 1]
    assert fast.terminated.tolist() == fast.truncated.tolist() == [0, 0, 1, 0, 0, 1, 0]


def test_keywords_reach_the_constructor_and_the_params():
    assert fj.make_env("Catch-bsuite", rows=4, columns=3).observation_space.shape == (4, 3)
    assert fj.make_env("CartPole-v1", gravity=3, time_limit=9).params.gravity == 3.0


def test_two_environments_of_one_name_share_a_compilation():
    first, second = fj.make_env("CartPole-v1"), fj.make_env("CartPole-v1", gravity=5.0)
    assert jax.tree.structure(first) == jax.tree.structure(second)


def test_nested_observations_keep_their_parts():
    class Nested(Counter):
        def reset_env(self, key, params):
            return {"x": jnp.zeros((2, 1)), "cell": jnp.int32(0)}, CounterState(time=0)

        def step_env(self, key, state, action, params):
            return {"x": jnp.ones((2, 1)), "cell": jnp.int32(2)}, *super().step_env(
                key, state, action, params
            )[1:]

        def observation_space(self, params):
            return spaces.Dict({"x": spaces.Box(0, 1, (2, 1)), "cell": spaces.Discrete(3)})

    env = fj.make_env(Nested())
    obs = play(env, 1)[0]
    assert (obs["cell"].tolist(), obs["x"].tolist()) == ([2], [[[1], [1]]])
    assert env.observation_space.flatten(obs).tolist() == [[1, 1, 0, 0, 1]]


@pytest.mark.parametrize("name", ["masscart", "masspole", "length"])
def test_cartpoles_parameters_are_applied_as_in_gymnasium(name):
    env, theirs = fj.make_env("cartpole-v1", **{name: 3.0}), gymnasium.make("CartPole-v1").unwrapped
    setattr(theirs, name, 3.0)
    theirs.total_mass = theirs.masspole + theirs.masscart
    theirs.polemass_length = theirs.masspole * theirs.length
    theirs.reset(seed=0)
    obs, outcome = play(env, 4)
    theirs.state = np.float64(obs[0])
    assert_close(outcome.obs[1:], np.array([theirs.step(1)[0] for _ in range(3)]))


def test_a_parameter_that_only_shapes_a_space_is_accepted():
    class Wide(Counter):
        def action_space(self, params):
            return spaces.Discrete(int(params.pay))

        def step_env(self, key, state, action, params):
            return super().step_env(key, state, action, params.replace(pay=1.0))

    assert fj.make_env(Wide(), pay=5.0).action_space == fj.Discrete(5)


def test_a_limit_that_is_part_of_a_built_in_task_ends_it():
    ending = {"DiscountingChain-bsuite", "PointRobot-misc", "MetaMaze-misc"}
    ending |= {"BernoulliBandit-misc", "GaussianBandit-misc"}
    for name in (*ending, "Pendulum-v1", "CartPole-v1"):
        assert fj.make_env(name).ends_at_limit == (name in ending)
    chain = Doubled(gymnax.make("DiscountingChain-bsuite")[0])
    assert np.flatnonzero(play(fj.make_env(chain), 101)[1].terminated).tolist() == [99]
    assert not play(fj.make_env(chain, ends_at_limit=False), 101)[1].terminated.any()


def test_an_integer_box_gets_whole_actions_within_its_bounds():
    class Dial(Counter):
        def step_env(self, key, state, action, params):
            assert action.dtype == jnp.int32
            obs, state, _, *rest = super().step_env(key, state, action, params)
            return obs, state, jnp.float32(action[0]), *rest

        def action_space(self, params):
            return spaces.Box(-1, 2, (1,), jnp.int32)

    agent, env = tiny(fj.a2c, rollout=500), fj.make_env(Dial())
    state = fj.init(agent, env, KEY)
    assert set(collect(agent, env, state)[1].reward.ravel().tolist()) == {-1, 0, 1, 2}
    assert fj.Policy.of(agent, env, state.model).act(KEY, [0.0]).dtype == np.int32


def test_the_five_value_gymnax_is_named(monkeypatch):
    monkeypatch.delattr(gymnax.environments.environment.Environment, "is_truncated")
    with pytest.raises(fj.InputError, match="force-reinstall"):
        fj.make_env("CartPole-v1")


class FoldsItsLimit(Counter):
    def step_env(self, key, state, action, params):
        obs, state, reward, done, info = super().step_env(key, state, action, params)
        return obs, state, reward, done | (state.time >= params.max_steps_in_episode), info


class HalfScaled(GymnaxWrapper):
    def step(self, key, state, action, params=None):
        obs, *rest = self._env.step(key, state, action, params)
        return 0.1 * obs, *rest


def test_a_folded_limit_is_right_where_it_is_part_of_the_task():
    env = fj.make_env(FoldsItsLimit(), time_limit=3, ends_at_limit=True)
    assert play(env, 4)[1].terminated.tolist() == [0, 0, 1, 0]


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
        (FoldsItsLimit(), "folds max_steps_in_episode"),
        (Doubled(FoldsItsLimit()), "folds max_steps_in_episode"),
        (HalfScaled(Counter()), "must change that one too"),
        (NoStep(), "must implement step_env"),
        (NoSpace(), "must implement action_space"),
        (object(), "lacks default_params"),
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
