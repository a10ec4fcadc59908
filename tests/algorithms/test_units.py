"""Learning does not depend on a task's units, and what it reports stays in them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fiac_jax as fj
from fiac_jax.algorithms.own_parts import made_up_trajectory
from fiac_jax.algorithms.presets import IN_TASK_UNITS
from fiac_jax.algorithms.scales import Scales
from fiac_jax.networks import distributions
from fiac_jax.networks.actions import as_unit_box
from fiac_jax.networks.normalizers import ImageStandardizer, Standardizer
from tests import plain
from tests.helpers import KEY, NEURAL, assert_close, random_mdp, tiny, train, trajectory_with


class Puck(fj.Env):
    """Push a puck to the origin. The last entry of an observation is constant."""

    observation_space, time_limit = fj.Box(shape=(3,)), 6

    def __init__(self, pay=1.0, factor=(1, 1, 1), offset=(0, 0, 0), box=(-1, 1), sparse=False):
        self.pay, self.box, self.sparse = pay, box, sparse
        self.factor, self.offset = np.float32(factor), np.float32(offset)
        self.action_space = fj.Box(*box, (2,))

    def reset(self, key):
        return jax.random.normal(key, (2,))

    def observe(self, place):
        return self.factor * jnp.append(place, 0.3) + self.offset

    def step(self, key, place, action):
        low, high = self.box
        place += (action - low) / (high - low) - 0.5
        is_out = place[0] > 1.5
        return place, self.pay * (is_out if self.sparse else 1 - place @ place), is_out, {}


OTHER_UNITS = {"factor": (1e4, 1e-5, 7), "offset": (-3e4, 2e-5, 1e3), "box": (300, 500)}
PLACES = np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32)


def policies(agent, puck, updates=6):
    """The mean and the log-spread at `PLACES`, on the scale of −1 to 1: first and last."""
    env, (low, high) = fj.make_env(puck), puck.box
    state = first = fj.init(agent, env, KEY)
    for _ in range(updates):
        state, _ = fj.update(agent, env, state)

    def on_unit_scale(state):
        policy, radius = fj.Policy.of(agent, env, state.model), (high - low) / 2
        mean, log_std = policy.distribution(jax.vmap(puck.observe)(PLACES), policy.start())
        return np.stack([(mean - low) / radius - 1, log_std - np.log(radius)])

    return on_unit_scale(first), on_unit_scale(state)


def gap_after_a_change_of_units(agent, sparse=False, **units):
    """As a share of how far the policy moved."""
    first, last = policies(agent, Puck(sparse=sparse))
    other = policies(agent, Puck(sparse=sparse, **units))[1]
    return np.abs(other - last).max() / np.abs(last - first).max()


@pytest.mark.parametrize(
    "preset", [x if x is fj.ppo else pytest.param(x, marks=pytest.mark.slow) for x in NEURAL]
)
def test_other_units_change_the_first_updates_only_by_rounding(preset):
    agent = tiny(preset, learning_rate=0.01)
    assert gap_after_a_change_of_units(agent, pay=1e-4, **OTHER_UNITS) < 2e-3
    assert gap_after_a_change_of_units(agent, sparse=True, pay=1e4) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"feature": fj.Window(states=2, actions=2, rewards=2), "network": fj.GRU(3)},
        {"feature": fj.FinalReward(), "episodic": True, "baseline": False},
    ],
)
def test_so_they_do_with_memory_whole_episodes_and_rewards_as_features(settings):
    assert gap_after_a_change_of_units(tiny(fj.fiac, **settings), pay=1e3, **OTHER_UNITS) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("switch", IN_TASK_UNITS)
def test_each_normaliser_is_needed_for_that(switch):
    agent = tiny(fj.a2c, **{switch: False})
    assert gap_after_a_change_of_units(agent, pay=1e-4, **OTHER_UNITS) > 0.1


def test_the_reward_model_gives_the_same_rewards_in_any_units():
    model, spaces = fj.RewardModel(), (fj.Box(shape=(2,)), fj.Discrete(2))

    @jax.jit
    def predictions(unit, pay):
        def learn(stats, key):
            steps = rollout(key)
            return model.updated(stats, steps), model.predict(stats, steps) / pay

        def rollout(key):
            keys = (jax.random.fold_in(key, i) for i in range(99))
            steps = made_up_trajectory(
                fj.make_env("CartPole-v1"),
                spaces,
                (64, 4),
                lambda *x: jax.random.uniform(next(keys), x),
            )
            reward = pay * (steps.obs[..., 0] / 5 + 2 * steps.reward)
            return steps.replace(
                obs=unit * (steps.obs + 3), next_obs=unit * (steps.next_obs + 3), reward=reward
            )

        return jax.lax.scan(
            learn,
            model.init(KEY, fj.make_env("CartPole-v1"), rollout(KEY)),
            jax.random.split(KEY, 12),
        )

    stats, plain = predictions(1.0, 1.0)
    assert stats.smooth.evidence.belief == 1
    assert_close(predictions(1e4, 1e-4)[1], plain, 2e-2)


def scaled_mdp(pay):
    _, transitions, rewards = random_mdp(0)
    return fj.FiniteMDP(transitions, pay * rewards, terminal=[4], time_limit=6)


@given(st.floats(-4, 4))
def test_rewards_of_any_size_give_the_same_policy_and_metrics_in_their_own_units(exponent):
    def trained(pay):
        run = train(tiny(fj.fiac, window=2, learning_rate=0.01), scaled_mdp(pay), 128, seeds=1)
        in_units = run.metrics["exact_return"] / pay, run.metrics["critic_loss"] / pay**2
        return run.policy().probs(np.arange(5)), *map(np.array, in_units)

    assert_close(trained(10**exponent), trained(1.0), 1e-3)


def test_a_checkpoint_refuses_a_feature_that_has_begun_to_use_the_scale(tmp_path):
    env, options = scaled_mdp(1.0), {"checkpoint": tmp_path, "log_points": 1}
    train(tiny(fj.fiac, feature=lambda x: x.reward), env, 16, **options)
    with pytest.raises(fj.InputError, match="critic gives other"):
        train(tiny(fj.fiac, feature=lambda x: x.reward / x.reward_scale), env, 32, **options)


def test_the_audit_speaks_in_the_tasks_units():
    small, large = (
        fj.audit(train(tiny(fj.a2c, critic_learning_rate=0.01), scaled_mdp(pay), 8000, seeds=1))
        for pay in (1.0, 1024.0)
    )
    assert large.critic.error < 0.3 * large.critic.scale and large.gradient.cosine.value > 0.8
    assert_close(large.critic.estimate[:4], 1024 * small.critic.estimate[:4])
    assert_close(large.gradient.variance.value, 1024**2 * small.gradient.variance.value)


def test_the_scales_equal_a_plain_loop_over_returns_that_span_rollouts():
    rng, gamma = np.random.default_rng(0), 0.9
    whole = trajectory_with(*rng.random((2, 12, 3)) < 0.1)
    ends = np.roll(whole.terminated | whole.truncated, 1, axis=0)
    whole = whole.replace(time=jnp.int32(~ends), reward=whole.reward + 1)

    def sums(length):
        """Of the squares of rewards and of returns, as far as `length` steps tell."""
        columns = [plain.steps_of(whole, n)[:length] for n in range(3)]
        rests = [plain.rest_of_episode(steps, t) for steps in columns for t in range(length)]
        returns = [sum(gamma**k * x["reward"] for k, x in enumerate(rest)) for rest in rests]
        return np.array([np.sum(whole.reward[:length] ** 2), np.sum(np.square(returns))])

    scales = Scales.of(3)
    for start in (0, 4, 8):
        scales = scales.updated(jax.tree.map(lambda x, t=start: x[t : t + 4], whole), gamma)
    by_rollout = np.diff([sums(length) for length in (0, 4, 8, 12)], axis=0) / 12
    assert_close(scales.mean_squares, np.average(by_rollout, axis=0, weights=[1, 3, 5]))


def standardized(kind, space, batches):
    """A normaliser that has seen `[rollouts, T, N, ...]` observations."""
    normalizer, steps = kind.of(space), trajectory_with(*np.zeros((2, *batches.shape[1:3]), bool))
    for obs in batches:
        normalizer = jax.jit(kind.updated)(normalizer, steps.replace(obs=obs, next_obs=obs))
    return normalizer


def test_the_normaliser_matches_numpy_and_a_constant_or_a_rare_entry_stays_small():
    obs = np.random.default_rng(0).normal(size=(3, 100, 4, 4))
    obs = np.float32(obs * [1e-6, 1, 0, 0] + [0, 1e4, 1000.1, 0])
    obs[1, 0, 0, 3] = 1
    normalizer, rows = standardized(Standardizer, fj.Box(shape=(4,)), obs), obs.reshape(-1, 4)
    seen, exact = np.array(normalizer(rows)), np.float64(rows[:, :2])
    np.testing.assert_allclose(seen[:, :2], (exact - exact.mean(0)) / exact.std(0), atol=2e-3)
    assert (seen[:, 2] == 0).all() and normalizer(np.full(4, 5.0))[2] == 0
    assert seen[:, 3].max() == 10 and -0.1 < seen[:, 3].min() < 0


def test_endings_that_differ_only_in_the_final_observation_can_be_told_apart():
    transitions = np.broadcast_to([0.5, 0.25, 0.25], (3, 2, 3))
    env = fj.FiniteMDP(transitions, np.ones((3, 2)), terminal=[1, 2], features=np.eye(3))
    agent = tiny(fj.fiac, window=2)
    _, goal, hole = fj.update(agent, env, fj.init(agent, env, KEY))[0].model.normalizer(np.eye(3))
    assert goal[1] > 1 > 0 > hole[1]


def test_the_pixels_of_a_channel_share_their_statistics():
    frames = np.random.default_rng(0).integers([9, 255, 1], size=(2, 5, 2, 4, 3, 3), dtype=np.uint8)
    frames[..., 0, 0, 0], frames[..., 2] = 0, 77
    space = fj.Box(0, 255, (4, 3, 3), np.uint8)
    seen, pixels = standardized(ImageStandardizer, space, frames)(frames), frames.reshape(-1, 3)
    expected = (frames - pixels.mean(0)) / np.maximum(pixels.std(0), 1e-9)
    np.testing.assert_allclose(seen, expected, atol=1e-4)


def test_each_entry_of_a_box_is_mapped_by_the_bounds_that_it_has():
    largest = np.finfo(np.float32).max
    box = as_unit_box(fj.Box([300, 5, -np.inf, -largest, 2], [500, np.inf, -7, largest, 2]))
    policy = distributions.of(box, jnp.full(5, 0.5), lambda *_: jnp.zeros(5))
    assert_close(policy.mean, np.array([450, 5.5, -6.5, 0.5, 2.5]))
    assert_close(policy.log_std, np.log([100, 1, 1, 1, 1]))
    slopes = jax.grad(lambda x: distributions.overshoot(box, x))(
        policy._replace(log_std=policy.log_std + 1)
    )
    assert np.sign(slopes).tolist() == [[0, 0, 1, 0, 1], [1, 0, 0, 0, 1]]
