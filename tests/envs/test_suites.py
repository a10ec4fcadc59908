"""Each JAX suite, against its own step function."""

import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import fiac_jax as fj
from fiac_envs import catalogue
from fiac_envs.adapters.foreign import _with_keys
from fiac_envs.suites.bridge import as_dicts
from tests.helpers import KEY, assert_close, collect, tiny, train

LIMIT = 14
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True, scope="module")
def _as_the_suites_expect():
    jax.config.update("jax_numpy_rank_promotion", "allow")
    yield
    jax.config.update("jax_numpy_rank_promotion", "raise")


class Case(NamedTuple):
    name: str
    instance: Any  # with the suite's own limit of LIMIT steps
    step: Any  # (key, our state, action) → the suite's observation, reward and `done`
    calm: Any  # (state, time) → the state and an action that keep the episode going
    reckless: Any  # the same, to end it


def like_brax(name, env, instance, ending):
    def step(key, state, action):
        state = env.step(state, action)
        return state.obs, state.reward, state.done

    return Case(name, instance, step, lambda x, t: (x, jnp.zeros(1)), lambda x, t: (x, ending))


def brax():
    from brax import envs

    env = envs.create("inverted_pendulum", LIMIT, auto_reset=False)
    batched = envs.create("inverted_pendulum", LIMIT, batch_size=3)
    return like_brax("brax::inverted_pendulum", env, batched, jnp.ones(1))


def mujoco_playground():
    from brax.envs.wrappers.training import EpisodeWrapper
    from mujoco_playground import registry, wrapper

    env = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    limited, batched = EpisodeWrapper(env, LIMIT, 1), wrapper.wrap_for_brax_training(env, LIMIT)
    # Only a NaN ends this task.
    return like_brax("mujoco_playground::CartpoleBalance", limited, batched, jnp.full(1, jnp.nan))


def jumanji():
    from jumanji import make, wrappers

    env = make("Snake-v1", time_limit=LIMIT)

    def step(key, state, action):
        _, timestep = env.step(state[1], action)
        return as_dicts(timestep.observation), timestep.reward, timestep.last()

    def legal(state, time):
        return state, state[0]["action_mask"].argmax()

    resetting = wrappers.AutoResetWrapper(env)
    return Case("jumanji::Snake-v1", resetting, step, legal, lambda x, t: (x, jnp.int32(0)))


def navix():
    from navix import make

    env = make("Navix-Empty-5x5-v0", max_steps=LIMIT)

    def step(key, state, action):
        timestep = env.step(state, action)
        return timestep.observation, timestep.reward, timestep.is_done()

    def to_the_goal(state, time):
        return state, jnp.int32([2, 2, 1, 2, 2][time])

    return Case("navix::Empty-5x5", env, step, lambda x, t: (x, jnp.int32(0)), to_the_goal)


def craftax():
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=False)
    params = env.default_params.replace(max_timesteps=LIMIT)

    def step(key, state, action):
        obs, _, reward, done, _ = env.step(key, state[1], action, params)
        return obs, reward, done

    def dying(state, time):
        obs, world = state
        return (obs, world.replace(player_health=0 * world.player_health)), jnp.int32(0)

    name = "craftax::Craftax-Classic-Symbolic-v1"
    return Case(name, env, step, lambda x, t: (x, jnp.int32(0)), dying)


def case_of(suite):
    pytest.importorskip(suite.__name__)
    return suite()


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


SUITES = [jumanji, navix, *slow(brax, craftax, mujoco_playground)]


@pytest.mark.parametrize("suite", SUITES)
def test_steps_are_the_suites_own_and_only_a_true_end_is_terminal(suite):
    case = case_of(suite)
    env = fj.make_env(case.name, time_limit=LIMIT)

    @jax.jit
    def both(key, state, action, time):
        draws = env.draw(key, ())
        theirs = case.step(draws[0], _with_keys(state), action)
        return *env.advance(draws, state, action, time), theirs

    first = jax.jit(env.reset)(KEY)
    for choose, is_true_end in ((case.calm, False), (case.reckless, True)):
        state = first
        for time in range(LIMIT):
            state, outcome, theirs = both(jax.random.key(time), *choose(state, time), time)
            done = outcome.terminated | outcome.truncated
            assert_close((outcome.obs, outcome.reward, done), theirs)
            if done:
                break
        assert (outcome.terminated, outcome.truncated) == (is_true_end, not is_true_end)
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(env.observe(state)))


@pytest.mark.parametrize("suite", SUITES)
def test_an_instance_brings_its_limit_and_loses_the_wrappers_that_batch_and_reset(suite):
    case = case_of(suite)
    env, named = fj.make_env(case.instance), fj.make_env(case.name, time_limit=LIMIT)
    assert env.time_limit == (10_000 if suite is craftax else LIMIT)
    assert (env.observation_space, env.action_space) == (
        named.observation_space,
        named.action_space,
    )
    shapes = (jax.eval_shape(x.reset, KEY) for x in (env, named))
    assert jax.tree.leaves(next(shapes)) == jax.tree.leaves(next(shapes))
    with pytest.raises(fj.InputError, match="cannot be set on an instance"):
        fj.make_env(case.instance, size=3)
    with pytest.raises(fj.InputError, match="unknown setting"):
        fj.make_env(case.name, size=3)


@pytest.mark.slow
@pytest.mark.parametrize("suite", [jumanji, navix, brax, craftax, mujoco_playground])
def test_grids_noise_checkpoints_and_policies_work(suite, tmp_path):
    env = fj.make_env(case_of(suite).name, time_limit=5)
    options = {"grid": {"reward_noise": [0.0, 5.0]}, "checkpoint": tmp_path / "run"}
    train(tiny(fj.ppo), env, 64, **options)
    run = train(tiny(fj.ppo), env, 128, **options)
    assert run.metrics.sizes["step"] == 8 and not run.metrics["diverged"].any()
    assert 1 < run.metrics["episode_length"].max() <= 5
    quiet, noisy = run.metrics["critic_loss"].mean(["seed", "step"])
    assert noisy > quiet + 5
    xr.testing.assert_identical(fj.load_run(tmp_path / "run").metrics, run.metrics)
    policy = run.policy(0, reward_noise=0.0)
    policy.save(tmp_path / "policy")
    played = (x.evaluate(episodes=3) for x in (policy, fj.load_policy(tmp_path / "policy")))
    xr.testing.assert_identical(next(played), next(played))
    assert suite is not craftax or "info_Achievements/collect_wood" in run.metrics


@pytest.mark.parametrize("name", ["Game2048", "Minesweeper", *slow("LevelBasedForaging", "TSP")])
def test_jumanjis_masks_arrive_in_each_of_their_forms(name):
    jumanji = pytest.importorskip("jumanji")
    agent, env = tiny(fj.a2c, rollout=40), fj.make_env(f"jumanji::{name}")
    state = fj.init(agent, env, KEY)
    steps = jax.device_get(collect(agent, env, state)[1])
    theirs = steps.obs["action_mask"]
    np.testing.assert_array_equal(steps.action_mask, theirs.reshape(40, 2, -1))
    by_choice = theirs.reshape(*steps.action.shape, -1)
    assert np.take_along_axis(by_choice, steps.action[..., None], -1).all() and not theirs.all()
    assert not env.observation_space.outside(steps.obs).any()
    if name == "Minesweeper":  # The cell that an action names is the one that opens.
        boards = steps.next_obs["board"].reshape(40, 2, -1)
        assert (np.take_along_axis(boards, steps.action[..., None], -1) >= 0).all()
    obs = jumanji.make(env.name).reset(KEY)[1].observation
    mask = obs.action_mask.ravel()
    action = fj.Policy.of(agent, env, state.model).act(KEY, obs, mask=mask)
    assert action.shape == env.action_space.shape


@pytest.mark.parametrize(("suite", "extra"), catalogue.EXTRAS.items())
def test_a_missing_suite_gives_its_install_command(suite, extra, monkeypatch):
    for module in [suite, *(name for name in sys.modules if name.startswith(f"{suite}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"fiac_envs.suites.{extra}", raising=False)
    with pytest.raises(fj.InputError, match=rf'^[^\n]*pip install "\.\[{extra}\]"$'):
        fj.make_env(f"{suite}::anything")


def test_names_are_forgiving_and_share_a_compilation():
    pytest.importorskip("navix")
    short, full = fj.make_env("Navix::doorkey-5x5"), fj.make_env("navix::Navix-DoorKey-5x5-v0")
    assert jax.tree.structure(short) == jax.tree.structure(full)
    assert fj.make_env(full, observation_fn="categorical").observation_space.shape == (5, 5)
    for name, hint in [("navix::Navix-DorKey-5x5-v0", "DoorKey-5x5"), ("bracks::ant", "brax")]:
        with pytest.raises(fj.InputError, match=f"did you mean.*{hint}"):
            fj.make_env(name)
