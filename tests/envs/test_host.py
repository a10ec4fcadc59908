"""Gymnasium environments, which are stepped on the host."""

import contextlib
import functools
import os
import threading

import gymnasium
import jax
import numpy as np
import psutil
import pytest
import xarray as xr
from gymnasium import spaces

import fiac_jax as fj
from fiac_envs.host.pool import Pool
from fiac_envs.host.replay import Replay
from fiac_jax.algorithms.collector import Collector
from fiac_jax.core.arrays import take
from tests.helpers import ALL_PRESETS, KEY, assert_close, collect, shaken_state, tiny, train
from tests.hosted import Breaks, Odd, OutOfFuelError, Paying


def children():
    return {child.pid for child in psutil.Process().children()}


def recorded_trajectories(agent, env, rollouts, greedy=False):
    blank = Replay.of(env, agent.rollout, agent.num_envs)
    state, found = shaken_state(agent, blank), []
    with contextlib.closing(Pool([env] * agent.num_envs, 1)) as pool:
        collector = Collector(pool, (1, agent.num_envs), agent.network, greedy)
        collector.restart(np.array([[1, 2]]))
        for _ in range(rollouts):
            inputs = take((state.model, state.key, state.running.memory), None)
            recording, _ = collector.record(*inputs, agent.rollout)
            state, steps, _ = collect(agent, blank.replace(recording=take(recording, 0)), state)
            found.append(steps)
    return jax.tree.map(lambda *x: np.concatenate(x), *found)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_a_trajectory_is_what_a_plain_loop_gives(name):
    env = fj.make_env(f"gymnasium::{name}", time_limit=16)
    steps = recorded_trajectories(tiny(fj.a2c, rollout=50), env, 3)
    for i, seed in enumerate(np.random.SeedSequence([1, 2]).generate_state(2)):
        plain, time = gymnasium.make(name, max_episode_steps=16), 0
        obs, _ = plain.reset(seed=int(seed))
        for now in (take(steps, (t, i)) for t in range(150)):
            following, *rest, _ = plain.step(now.action)
            ours = (now.obs, now.time, now.next_obs, now.reward, now.terminated, now.truncated)
            assert_close(ours, (obs, time, following, *rest))
            obs, time = (plain.reset()[0], 0) if any(rest[1:]) else (following, time + 1)
    assert steps.truncated.any() and steps.terminated.any() == (name == "CartPole-v1")


def test_a_policy_with_memory_learns_from_the_distribution_that_acted():
    agent = tiny(fj.a2c, network=fj.GRU(4), rollout=10)
    env = fj.make_env("gymnasium::Pendulum-v1", time_limit=7)
    steps = recorded_trajectories(agent, env, 3, greedy=True)
    assert_close(steps.distribution.mean, steps.action)
    assert steps.action.std() > 0.05


@pytest.mark.parametrize(
    ("settings", "value"),
    [
        ({"time_limit": 2}, 10),
        ({"length": 2}, 1.9),
        ({"time_limit": 2, "ends_at_limit": True}, 1.9),
    ],
)
def test_a_limit_bootstraps_and_an_end_does_not(settings, value):
    run = train(fj.one_step_ac(), fj.make_env(Paying, **settings), 800, 1)
    assert run.member(0)[2].params.critic["params"]["table"][0, 0] == pytest.approx(value, 1e-2)


@pytest.mark.parametrize("preset", ALL_PRESETS[:-1])
def test_every_preset_takes_odd_spaces_and_masks(preset):
    run = train(tiny(preset), fj.make_env(Odd), 64)  # The environment checks each action.
    assert np.isfinite(run.metrics["critic_loss"]).all()


def test_a_policy_learns_odd_spaces_and_acts_on_them_as_they_are(tmp_path):
    run = train(fj.ppo(), fj.make_env(Odd), 12_000, checkpoint=tmp_path / "run")
    assert (run.final() > 0.8).all()
    np.testing.assert_allclose(run.metrics["info_is_success"], run.metrics["episode_return"])
    assert fj.load_run(tmp_path / "run", env=Odd).metrics.identical(run.metrics)
    run.policy(0).save(tmp_path / "policy")
    policy, env = fj.load_policy(tmp_path / "policy", env=Odd), Odd()
    for seed in range(10):
        obs, info = env.reset(seed=seed)
        assert env.step(policy.act(None, obs, True, mask=info["action_mask"]))[1] == 1
    played = policy.evaluate(episodes=150)
    assert played["episode_return"].mean() > 0.8 and played.sizes["episode"] == 150
    np.testing.assert_array_equal(played["info_is_success"], played["episode_return"])


def test_a_discrete_space_may_start_anywhere():
    class Echo(gymnasium.Env):
        observation_space, action_space = spaces.Discrete(3, start=7), spaces.Discrete(3, start=-1)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.cue = int(self.np_random.integers(7, 10))
            return self.cue, {}

        def step(self, action):
            return self.cue, float(action == self.cue - 8), True, False, {}

    policy = train(fj.ppo(), fj.make_env(Echo), 5000, 1).policy()
    assert policy.act(None, [7, 8, 9], greedy=True).tolist() == [-1, 0, 1]
    with pytest.raises(fj.InputError, match="start=7"):
        policy.act(KEY, 0)


def test_a_seed_gives_one_result_in_any_batch_and_any_number_of_processes():
    def metrics(seeds, workers):
        env = fj.make_env("gymnasium::CartPole-v1", reward_noise=0.3, workers=workers)
        return train(tiny(fj.ppo), env, 320, seeds).metrics

    before, together = children(), metrics([3, 4, 5], 1)
    xr.testing.assert_identical(metrics([3, 4, 5], 3), together)
    xr.testing.assert_allclose(metrics([4], 1), together.sel(seed=[4]), rtol=1e-4)
    assert len({*together["critic_loss"].values[:, -1]}) == 3 and children() == before


@pytest.mark.parametrize("episodic", [False, True])
def test_grids_reach_each_environment_and_every_step_is_counted(episodic):
    built = []

    def make(pay=1.0):
        built.append(Paying(length=3, pay=pay))
        return built[-1]

    agent, grid = tiny(fj.a2c, episodic=episodic), {"pay": [1.0, 2.0], "num_envs": [1, 2]}
    run = train(agent, fj.make_env(make), 70, 3, grid=grid)
    returns = run.metrics["episode_return"]
    assert (returns == 3 * returns["pay"]).all() and (run.metrics["info_paid"] == returns).all()
    assert sum(env.steps for env in built) == 4 * 3 * 64 and all(env.is_closed for env in built)


@pytest.mark.parametrize("workers", [1, 2])
def test_an_exception_arrives_as_it_is_after_a_save(workers, tmp_path):
    fuse, before = tmp_path / "fuse", children()
    fuse.write_text(str(os.getpid() if workers == 2 else 0))  # That process does not break.
    env = fj.make_env(Breaks, fuse=str(fuse), after=85, workers=workers)
    options = {"checkpoint": tmp_path / "run", "log_points": 3}
    with pytest.raises(OutOfFuelError, match="at step 85") as raised:
        train(tiny(fj.a2c), env, 288, **options)
    assert "saved" in raised.value.__notes__[0] and children() == before
    assert workers == 1 or "in step" in str(raised.value.__cause__)
    assert len(list(tmp_path.glob("closed-*"))) == workers
    earlier = fj.load_run(tmp_path / "run", env=env).metrics
    fuse.unlink()
    run = train(tiny(fj.a2c), fj.make_env(env, workers=1), 288, **options)
    xr.testing.assert_identical(run.metrics.isel(step=[0]), earlier)
    assert (run.metrics["live_steps"] == run.metrics["step"]).all()
    assert (run.metrics["episode_return"] == 3).all()  # No episode spans the break.


def test_a_worker_that_dies_or_cannot_start_is_named(tmp_path):
    (tmp_path / "fuse").write_text(str(os.getpid()))
    dying = fj.make_env(Breaks, fuse=str(tmp_path / "fuse"), after=3, dies=True, workers=2)
    before, lock = children(), threading.Lock()
    with pytest.raises(RuntimeError, match="ended with status 9"):
        train(tiny(fj.a2c), dying, 64)
    with pytest.raises(fj.InputError, match="workers=1"):
        train(tiny(fj.a2c), fj.make_env(lambda: lock and Paying(), workers=2), 64)
    assert children() == before


def test_a_seed_that_diverges_sends_no_nan_to_its_environment():
    class Strict(gymnasium.Wrapper):
        def step(self, action):
            assert self.action_space.contains(action)
            return super().step(action)

    env = fj.make_env(lambda: Strict(gymnasium.make("Pendulum-v1")))
    run = train(tiny(fj.a2c), env, 160, grid={"learning_rate": [1e-3, 1e30]})
    assert run.metrics["diverged"][..., -1].values.tolist() == [[False] * 2, [True] * 2]


def test_a_save_opens_after_its_id_is_retired(tmp_path):
    gymnasium.register("Passing-v0", Paying, max_episode_steps=4)
    env = fj.make_env("gymnasium::Passing")
    run = train(tiny(fj.a2c), env, 64, grid={"pay": [1.0, 2.0]}, checkpoint=tmp_path)
    del gymnasium.registry["Passing-v0"]
    opened = fj.load_run(tmp_path)
    xr.testing.assert_identical(opened.metrics, run.metrics)
    assert_close(*(x.policy(0, pay=2.0).probs(1) for x in (opened, run)))
    with pytest.raises(fj.InputError, match="Passing-v0 cannot be built as it was"):
        opened.policy(0, pay=2.0).evaluate()


@pytest.mark.parametrize(
    "source",
    [
        lambda x: lambda: gymnasium.make("Pendulum-v1", g=x),
        lambda x: functools.partial(Paying, 2, pay=x),
        lambda x: type(f"Paying{x:.0f}", (Paying,), {}),
    ],
)
def test_a_checkpoint_tells_two_environments_with_the_same_spaces_apart(source, tmp_path):
    train(tiny(fj.a2c), fj.make_env(source(10.0)), 64, checkpoint=tmp_path)
    with pytest.raises(fj.InputError, match="different run"):
        train(tiny(fj.a2c), fj.make_env(source(5.0)), 128, checkpoint=tmp_path)


def test_a_setting_that_a_save_cannot_hold_is_asked_for_again(tmp_path):
    gymnasium.register("Arrays-v0", Paying, max_episode_steps=4)
    env = fj.make_env("gymnasium::Arrays-v0", pay=np.array([2.0]))
    train(tiny(fj.a2c), env, 64, 1, checkpoint=tmp_path)
    with pytest.raises(fj.InputError, match="cannot hold its pay"):
        fj.load_run(tmp_path).policy().evaluate()
    assert (fj.load_run(tmp_path, env=env).policy().evaluate()["episode_return"] == 8).all()
    del gymnasium.registry["Arrays-v0"]


def test_a_constructor_keeps_its_own_keywords_and_those_of_its_base():
    class Crew(Paying):
        def __init__(self, workers=1, **rest):
            super().__init__(**rest)
            self.pay *= workers

    env = fj.make_env(Crew, workers=7)
    run = train(tiny(fj.a2c), env, 64, 1, grid={"length": [1, 2]})
    assert env.workers == 1 and run.final().values.ravel().tolist() == [7, 14]


def test_a_number_that_only_some_episodes_give_is_averaged_over_those():
    class Seldom(Paying):
        def step(self, action):
            return *super().step(action)[:4], {"score": 10} if self.steps % 24 == 0 else {}

    run = train(tiny(fj.a2c), fj.make_env(Seldom, length=2), 1600, 1, log_points=100)
    assert run.metrics["info_score"].isnull().any() and run.final("info_score") == 10


def altered(**members):
    return type("Altered", (Paying,), members)


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (Paying(), {}, "a class, or a function"),
        (lambda: gymnasium.make_vec("CartPole-v1"), {}, "one new environment"),
        (lambda: gymnasium.wrappers.NormalizeReward(Paying()), {}, "leave out NormalizeReward"),
        ("gymnasium::CartPol-v1", {}, "did you mean CartPole-v1"),
        ("gymnasium::CartPole-v1", {"gravity": 3}, "cannot build CartPole-v1.*gravity"),
        ("gymnasium::CartPole-v1", {"action_mask": True}, "action_mask"),
        ("gymnasium::CartPole-v1", {"workers": 0}, "workers"),
        ("gymnasium::absent_module:Thing-v0", {}, "cannot import absent_module"),
        (Paying, {"pai": 2}, "did you mean pay"),
        (functools.partial(gymnasium.make, "CartPole-v1"), {"time_limit": 900}, "own limit of 500"),
        (altered(observation_space=spaces.Text(5)), {}, "not Text"),
        (altered(observation_space=spaces.Box(0, 1, (3,))), {}, r"shape \(\.\.\., 3\)"),
        (altered(action_space=spaces.Dict(x=spaces.Discrete(2))), {}, "action_space must be"),
        (altered(reset=lambda self, **options: 0), {}, r"must return \(observation, info\)"),
    ],
)
def test_a_faulty_request_is_named_at_once(source, settings, message):
    with pytest.raises(fj.InputError, match=message):
        fj.make_env(source, **settings)


def test_what_cannot_work_on_the_host_says_so():
    with pytest.raises(fj.InputError, match="runs on the host"):
        fj.init(fj.a2c(), fj.make_env(Paying), KEY)
    only = Paying()
    with pytest.raises(fj.InputError, match="a new environment each time"):
        train(tiny(fj.a2c), fj.make_env(lambda: only), 64)


@pytest.mark.slow
def test_a_policy_carries_over_between_gymnaxs_cartpole_and_gymnasiums():
    envs = [fj.make_env(name) for name in ("CartPole-v1", "gymnasium::CartPole-v1")]
    for home, away in (envs, envs[::-1]):
        run = train(fj.ppo(), home, 100_000, 3)
        scores = [run.policy(x).evaluate(away, 20)["episode_return"].mean() for x in run.seeds]
        assert np.median(scores) >= 475
