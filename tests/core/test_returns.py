import numpy as np
import rlax

from fiac_jax.core.returns import lambda_returns, targets
from fiac_jax.critics.state import next_values
from tests.helpers import assert_close, every_pattern


def test_the_lambda_return_equals_rlaxs():
    rng = np.random.default_rng(0)
    r_t, next_t = rng.normal(size=(2, 30)).astype(np.float32)
    discount_t, lambda_t = rng.uniform(size=(2, 30)).astype(np.float32)
    expected = rlax.lambda_returns(r_t, discount_t, next_t, lambda_t)
    lambda_t = np.append(lambda_t[:-1], np.float32(0))
    assert_close(lambda_returns(r_t, discount_t, next_t, lambda_t), expected)


def test_targets_match_a_plain_loop_for_every_pattern_of_flags():
    trajectory, gamma, lam = every_pattern(), 0.9, 0.7
    next_t = np.random.default_rng(1).normal(size=(4, 256))
    reward, terminated, truncated = map(
        np.array, (trajectory.reward, trajectory.terminated, trajectory.truncated)
    )
    expected = np.zeros((4, 256))
    for n in range(256):
        for t in (3, 2, 1, 0):
            if terminated[t, n]:
                onward = 0
            elif truncated[t, n] or t == 3:
                onward = next_t[t, n]
            else:
                onward = (1 - lam) * next_t[t, n] + lam * expected[t + 1, n]
            expected[t, n] = reward[t, n] + gamma * onward
    assert_close(targets(trajectory, np.float32(next_t), gamma, lam), expected)


def test_next_values_equal_a_second_pass_wherever_the_task_goes_on():
    trajectory = every_pattern()
    following = np.roll(trajectory.obs, -1, axis=0)
    next_obs = np.where(trajectory.stops, trajectory.next_obs, following)
    trajectory = trajectory.replace(next_obs=trajectory.obs.at[:].set(next_obs))
    found = next_values(lambda x: x**2.0, trajectory, trajectory.next_obs, trajectory.obs**2.0)
    goes_on = ~np.array(trajectory.terminated)
    assert_close(found[goes_on], next_obs[goes_on] ** 2.0)
