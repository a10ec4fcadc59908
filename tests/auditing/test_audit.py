import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import fiac_jax as fj
from fiac_jax.auditing.gradient import TrueGradients, audit_gradient
from tests.helpers import random_mdp, tiny, train

GRID, UNIFORM = fj.make_env("HazardGrid"), np.full((9, 4), 0.25)
EXACT = fj.evaluate_exact(GRID, UNIFORM, 0.9)
FROZEN = {"network": fj.Table(), "learning_rate": 0, "gamma": 0.9, "discount_weighting": True}


class ExactWindow(fj.Critic):
    """The exact F for z = (s′): the reward plus γ V(s′). Its baseline may be made to see z."""

    baseline_sees_z: bool = struct.field(pytree_node=False, default=False)

    def init(self, key, network, trajectory):
        return {}

    def predict(self, params, network, trajectory, memory):
        v = jnp.float32(EXACT.values)
        f = trajectory.reward + 0.9 * ~trajectory.terminated * v[trajectory.next_obs]
        return fj.Prediction(v[trajectory.obs], None, f)

    def assess(self, prediction, trajectory, gamma, lam):
        # V(s, z) = E[F | s, z], which is F here, because s and s′ decide the reward.
        baseline = prediction.action_value if self.baseline_sees_z else prediction.value
        return fj.Assessment(prediction.action_value, prediction.action_value, baseline)


def audit_of(agent, steps=256, env=GRID, **options):
    return fj.audit(train(agent, env, steps, seeds=1), **options)


def numeric_gradient(horizon):
    def value(logits):
        probs = np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)
        return fj.evaluate_exact(GRID, probs, 0.9, horizon).discounted_return

    return np.array([value(x) - value(-x) for x in 1e-5 * np.eye(36).reshape(36, 9, 4)]) / 2e-5


def assert_unbiased(gradient):
    assert gradient.finding == "no bias found"
    bias, error = gradient.critic_squared_bias
    assert abs(bias) < 3 * error < 0.1 * gradient.squared_norm
    assert gradient.cosine.value > 0.97


def test_monte_carlo_returns_show_no_bias():
    found = audit_of(fj.a2c(lam=1, episodic=True, **FROZEN), episodes=2**16)
    assert_unbiased(found.gradient)
    assert found.gradient.squared_norm == pytest.approx(np.sum(numeric_gradient(24) ** 2), 1e-4)
    assert found.gradient.time_limit_squared_bias == found.gradient.discount_squared_bias == 0
    assert found.horizon == 24 and "no bias" in found.verdict and "far from" in found.verdict


def test_the_exact_f_shows_no_bias_and_no_error():
    found = audit_of(fj.fiac(critic=ExactWindow(), **FROZEN))
    assert_unbiased(found.gradient)
    assert found.gradient.squared_norm == pytest.approx(np.sum(numeric_gradient(None) ** 2), 1e-4)
    assert found.critic.kind == "Q" and found.critic.error < 1e-4 < found.critic.horizon_gap
    assert found.critic.total_gap == pytest.approx(found.critic.horizon_gap, 1e-3)


def test_the_time_limit_and_dropping_the_discount_are_not_blamed_on_the_critic():
    agent = fj.fiac(critic=ExactWindow(), **FROZEN | {"discount_weighting": False})
    gradient = audit_of(agent, env=fj.make_env(GRID, time_limit=8)).gradient
    assert gradient.finding == "no bias found"
    parts = (
        gradient.time_limit_squared_bias,
        gradient.discount_squared_bias,
        gradient.squared_bias.value,
    )
    assert min(parts) > 10 * abs(gradient.critic_squared_bias.value)


def test_a_baseline_that_sees_the_future_is_flagged():
    found = audit_of(fj.fiac(critic=ExactWindow(baseline_sees_z=True), **FROZEN))
    assert found.gradient.critic_is_biased and "biases the gradient" in found.verdict


def test_the_offset_is_flagged_where_a_sound_critic_is_nearly_right():
    agent = fj.one_step_ac(learning_rate=0, critic_learning_rate=0.005)
    run = train(agent, GRID, 100_000, seeds=1, grid={"bootstrap_offset": [0, 5]})
    sound, faulty = (fj.audit(run, bootstrap_offset=x) for x in (0, 5))
    assert faulty.gradient.critic_is_biased and faulty.critic.mean_error > 10
    assert sound.critic.error < 0.5 and "close to" in sound.verdict
    assert (
        sound.gradient.critic_squared_bias.value < 0.02 * faulty.gradient.critic_squared_bias.value
    )
    values = run.member(bootstrap_offset=0)[2].params.critic["params"]["table"][:, 0]
    expected = np.average((values - EXACT.values) ** 2, weights=sound.critic.weight[:, 0]) ** 0.5
    assert sound.critic.error == pytest.approx(expected, 1e-2)


def test_a_neural_future_critic_on_features_with_no_time_limit():
    env = fj.make_env("Umbrella", length=4, time_limit=None)
    agent = tiny(
        fj.ppo,
        critic=fj.FutureCritic(),
        window=3,
        reward_model=fj.RewardModel(),
        normalize_obs=True,
    )
    early, late = (
        audit_of(agent.replace(critic_learning_rate=0.01), x, env, episodes=1024)
        for x in (16, 8000)
    )
    assert late.episode_limit == 4 and late.critic.error < 0.2 * late.critic.scale
    assert early.critic.error > 0.5 * early.critic.scale
    assert all(axes.get_xlabel() for axes in late.plot().axes)


def test_the_estimates_and_their_errors_are_calibrated_on_known_noise():
    rng, target, bias = np.random.default_rng(0), np.ones(20), np.full(20, 0.2)
    exact = TrueGradients(target, target, target, 0 * target)
    audits = [
        audit_gradient(target + bias + rng.normal(size=(64, 20)), 5, exact) for _ in range(40)
    ]
    for name, truth in (("squared_bias", 0.8), ("variance", 100), ("signal_to_noise", 0.288)):
        values, errors = np.array([getattr(found, name) for found in audits]).T
        assert abs(values.mean() - truth) < 3 * values.std() / 40**0.5
        assert errors.mean() == pytest.approx(values.std(), rel=0.35)
    assert not any(
        audit_gradient(target + rng.normal(size=(64, 20)), 5, exact).critic_is_biased
        for _ in range(40)
    )


def test_plain_returns_show_no_bias_with_masks_and_a_limit_that_ends_the_task():
    mask = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 0], [1, 1, 1], [1, 1, 1]], bool)
    mdp = random_mdp(0, actions=3, action_mask=mask, time_limit=3)[0]
    env = fj.make_env(mdp, ends_at_limit=True)
    found = audit_of(fj.a2c(lam=1, rollout=10**4, num_envs=1, **FROZEN), 10**4, env, episodes=2**16)

    def value(logits):
        probs = mask * np.exp(logits) / (mask * np.exp(logits)).sum(axis=-1, keepdims=True)
        return fj.evaluate_exact(mdp, probs, 0.9, horizon=3).discounted_return

    slopes = np.array([value(x) - value(-x) for x in 1e-5 * np.eye(15).reshape(15, 5, 3)]) / 2e-5
    assert_unbiased(found.gradient)
    assert found.gradient.squared_norm == pytest.approx(np.sum(slopes**2), 1e-4)
    assert found.horizon == 3
