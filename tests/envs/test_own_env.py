import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fiac_jax as fj
from tests.helpers import KEY, Corridor, Signs, assert_close, collect, tiny, train


def test_the_library_adds_the_limit_the_resets_and_the_noise():
    agent, env = tiny(fj.a2c, rollout=400), fj.make_env(Corridor(), reward_noise=0.5)
    steps = jax.device_get(collect(agent, env, fj.init(agent, env, KEY))[1])
    cell, time, noise = 0, 0, []
    for t in range(400):
        successor = max(cell + 2 * steps.action[t, 0] - 1, 0)
        found = (steps.obs, steps.time, steps.next_obs, steps.terminated, steps.truncated)
        assert [x[t, 0] for x in found] == [cell, time, successor, successor == 5, time == 9]
        noise.append(steps.reward[t, 0] - (successor == 5))
        cell, time = (0, 0) if successor == 5 or time == 9 else (successor, time + 1)
    assert steps.terminated[:, 0].any() and np.std(noise) == pytest.approx(0.5, rel=0.15)


@pytest.mark.parametrize(("ends", "values"), [(True, [3, 2, 1]), (False, [10, 10, 10])])
def test_a_limit_that_is_part_of_the_task_is_not_bootstrapped(ends, values):
    class Clock(Corridor):
        time_limit = 3

        def step(self, key, state, action):
            return (state + 1) % 3, 1.0, False, {}

    gamma = 1.0 if ends else 0.9
    run = train(fj.one_step_ac(gamma=gamma), fj.make_env(Clock(), ends_at_limit=ends), 3000)
    assert_close(run.member(0)[2].params.critic["params"]["table"][:3, 0], np.array(values), 1e-3)


def test_a_typed_key_in_the_state_is_carried_and_saved(tmp_path):
    class Drifting(Corridor):
        def reset(self, key):
            return {"key": key, "cell": 0}

        def observe(self, state):
            return state["cell"]

        def step(self, key, state, action):
            own, draw = jax.random.split(state["key"])
            return {"key": own, "cell": action}, jax.random.uniform(draw), False, {"label": "x"}

    whole = train(fj.one_step_ac(), Drifting(), 50, log_points=2)
    train(fj.one_step_ac(), Drifting(), 25, checkpoint=tmp_path, log_points=1)
    resumed = train(fj.one_step_ac(), Drifting(), 50, checkpoint=tmp_path, log_points=1)
    assert resumed.metrics.identical(whole.metrics) and len(np.unique(whole.final())) == 2


def test_settings_go_to_the_constructor():
    @dataclasses.dataclass
    class Sized(Corridor):
        cells: int = 6

        def __post_init__(self):
            self.observation_space = fj.Discrete(self.cells)

    for source in (Sized, Sized()):
        env = fj.make_env(source, cells=9, time_limit=4)
        assert (env.observation_space, env.time_limit) == (fj.Discrete(9), 4)
    with pytest.raises(fj.InputError, match="prize cannot be set on an instance"):
        fj.make_env(Corridor(), prize=2.0)


def test_a_constructor_runs_once_and_a_limit_reaches_the_environment(tmp_path):
    class Bandit(Corridor):
        def __init__(self, pays):
            self.pays = pays + np.random.default_rng().uniform()

        def reset(self, key):
            return None

        def observe(self, state):
            return 0

        def step(self, key, state, action):
            return None, self.pays.sum() / self.time_limit, False, {}

    env = fj.make_env(Bandit, pays=np.ones(2))
    run = train(
        fj.one_step_ac(), env, 40, seeds=1, grid={"time_limit": [2, 5]}, checkpoint=tmp_path
    )
    played = fj.load_run(tmp_path, env=env).policy(time_limit=5).evaluate(episodes=1)
    np.testing.assert_allclose(run.final(), played["episode_return"].item(), 1e-5)
    with pytest.raises(fj.InputError, match="pays cannot be rebuilt"):
        fj.load_run(tmp_path, env=Bandit)


def broken(base=Corridor, **members):
    return type("Broken", (base,), members)()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (fj.Env(), "must have an observation_space"),
        (broken(reset=fj.Env.reset), "must implement reset"),
        (broken(action_space=3), "action_space must be"),
        (broken(action_space={"a": fj.Discrete(2)}), "not a dict"),
        (broken(observation_space={}), "observation_space must be"),
        (broken(time_limit=0), "time_limit"),
        (broken(step=lambda *x: (0, 0.0, False)), r"\(state, reward, terminated, info\)"),
        (broken(step=lambda *x: (0.5, 0.0, False, {})), r"int32\[\] after reset but float32"),
        (broken(step=lambda *x: (0, jnp.ones(2), False, {})), "reward must be one number"),
        (broken(step=lambda _, k, s, a: (1 if a else 0, 0.0, False, {})), "written in JAX"),
        (broken(observe=lambda _, state: jnp.zeros(3, int)), r"shape \(3,\)"),
        (broken(observe=lambda _, state: state / 2), "whole numbers"),
        (broken(action_mask=lambda _, state: jnp.ones(3, bool)), "the action mask"),
        (broken(action_mask=lambda _, state: jnp.array([0, -jnp.inf])), "booleans"),
        (broken(Signs, observe=lambda _, state: {"cue": state[1]}), "with the keys"),
        (broken(Signs, action_space=fj.Box(-1, 1, (2,))), "not a Box"),
    ],
)
def test_a_faulty_environment_is_named_at_once(env, message):
    with pytest.raises(fj.InputError, match=message):
        fj.make_env(env)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            broken(observe=lambda _, cell: jnp.where(cell == 3, -1, cell)),
            r"outside Discrete\(n=6\)",
        ),
        (broken(action_mask=lambda _, cell: jnp.full(2, cell != 3)), "allows no action"),
    ],
)
def test_a_fault_that_only_shows_on_the_way_stops_training_and_evaluation(env, message):
    agent, env = tiny(fj.a2c), fj.make_env(env)
    with pytest.raises(fj.InputError, match=message):
        train(agent, env, 640)
    with pytest.raises(fj.InputError, match=message):
        fj.Policy.of(agent, env, fj.init(agent, env, KEY).model).evaluate()


@pytest.mark.parametrize(
    "make",
    [
        lambda: fj.Discrete(0),
        lambda: fj.MultiDiscrete(()),
        lambda: fj.MultiDiscrete((2, 0)),
        lambda: fj.Box(0, 1, (2, 0)),
        lambda: fj.Box(1, 0, (2,)),
        lambda: fj.Box([0, 0, 0], 1, (2,)),
    ],
)
def test_an_empty_space_is_refused(make):
    with pytest.raises(fj.InputError):
        make()
