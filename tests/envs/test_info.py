"""The numbers in an environment's `info` are logged as they stand when an episode ends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fiac_jax as fj
from tests.helpers import Corridor, tiny, train


class Telling(Corridor):
    time_limit = 7

    def step(self, key, state, action):
        cell, reward, terminated, _ = super().step(key, state, action)
        info = {"success": terminated, "place": {"cell/last": cell}, "label": "a", "x": jnp.ones(2)}
        return cell, reward, terminated, info | {"unknown": jnp.nan}


def test_info_is_averaged_over_the_last_steps_of_episodes(tmp_path):
    run = train(tiny(fj.a2c), Telling(), 1600, checkpoint=tmp_path)
    logged = {name for name in run.metrics if name.startswith("info_")}
    assert logged == {"info_success", "info_place_cell/last", "info_unknown"}
    assert not run.metrics["diverged"].any() and run.metrics["info_success"].max() > 0
    np.testing.assert_allclose(run.metrics["info_success"], run.metrics["episode_return"])
    np.testing.assert_allclose(run.final("info_success"), run.final("episode_return"))
    assert fj.load_run(tmp_path, env=Telling()).metrics.identical(run.metrics)
    played = run.policy(0).evaluate(episodes=200)
    np.testing.assert_array_equal(played["info_success"], played["episode_return"])
    np.testing.assert_array_equal(played["info_place_cell/last"] == 5, played["info_success"])


def test_a_step_hands_on_the_whole_info():
    env, key = fj.make_env(Telling()), jax.random.key(0)
    assert env.step(key, env.reset(key), 1)[3]["x"].shape == (2,)


@pytest.mark.parametrize(("first", "then"), [(Corridor, Telling), (Telling, Corridor)])
def test_a_run_resumes_when_info_has_gained_or_lost_a_number(first, then, tmp_path):
    train(tiny(fj.a2c), fj.make_env(first(), time_limit=7), 64, checkpoint=tmp_path)
    run = train(tiny(fj.a2c), fj.make_env(then(), time_limit=7), 128, checkpoint=tmp_path)
    is_known = run.metrics["info_success"].notnull().all("seed").values.tolist()
    assert is_known == [first is Telling] * 4 + [then is Telling] * 4
