"""The audit with no tables: against the exact audit, closed forms, and planted faults."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fiac_jax as fj
from tests.helpers import random_mdp, shaken, tiny, train

FROZEN = {"learning_rate": 0, "gamma": 0.9}


class Opaque(fj.Env):
    """A finite MDP that does not show its tables."""

    def __init__(self, mdp):
        self.observation_space, self.action_space = mdp.observation_space, mdp.action_space
        self.reset, self.step, self.observe = mdp.reset, mdp.step, mdp.observe
        self.action_mask, self.time_limit = mdp.action_mask, mdp.time_limit


def with_shaken_networks(run):
    models = [x.replace(params=shaken(x.params, scale=0.4)) for x in run._models]
    return dataclasses.replace(run, _models=models)


def both_audits(agent, mdp, **settings):
    """Of one model, whose policy is far from uniform and whose critic is far from right."""
    run = with_shaken_networks(train(agent, fj.make_env(mdp, **settings), 64, 1))
    env = fj.make_env(Opaque(mdp), **settings)
    hidden = dataclasses.replace(run, _points=[run._points[0]._replace(env=env)])
    return fj.audit(run, episodes=2**15), fj.audit(hidden, episodes=2**14)


FEATURES = np.array([[0, 1], [0, 1], [1, 0], [1, 1], [2, 2], [0, 0]])


@pytest.mark.parametrize(
    ("agent", "options", "settings"),
    [
        (tiny(fj.a2c, **FROZEN), {"features": FEATURES}, {"reward_noise": 1.0}),
        (tiny(fj.fiac, window=2, **FROZEN), {"action_mask": np.eye(6, 3) == 0}, {}),
        (tiny(fj.q_td_ac, episodic=True, **FROZEN), {}, {}),
    ],
    ids=["look-alikes and noise", "a window and masks", "a horizon"],
)
def test_it_agrees_with_the_exact_audit_within_its_own_error(agent, options, settings):
    mdp = random_mdp(1, states=6, actions=3, time_limit=4, **options)[0]
    exact, sampled = both_audits(agent, mdp, **settings)
    assert exact.is_exact and not sampled.is_exact and sampled.critic.kind == exact.critic.kind
    names = ["error", "look_alike_error", "mean_error", "scale"]
    for name in names + ["horizon_gap", "total_gap"] * (not agent.episodic):
        error = sampled.critic.standard_errors[name]
        assert abs(getattr(sampled.critic, name) - getattr(exact.critic, name)) < 3.5 * error, name
        assert error < 0.12 * max(exact.critic.scale, exact.critic.error), name
    plain = ("squared_norm", "time_limit_squared_bias", "discount_squared_bias")
    pairs = [[x.gradient.estimate(name) for x in (exact, sampled)] for name in plain]
    for name in ("squared_bias", "critic_squared_bias", "variance", "cosine"):
        pairs.append([getattr(x.gradient, name) for x in (exact, sampled)])
    for (first, error), (second, other_error) in pairs:
        assert abs(first - second) <= 3.5 * np.hypot(error, other_error) + 1e-9
    assert sampled.gradient.standard_errors["squared_norm"] < 0.15 * exact.gradient.squared_norm
    assert sampled.gradient.finding == exact.gradient.finding == "biased"


class Cue(fj.Env):
    """A cue is shown, then hidden. The second action is paid by how near it comes to the cue."""

    observation_space, action_space = fj.Box(shape=(2,)), fj.Box(shape=(1,))

    def reset(self, key):
        return jax.random.choice(key, jnp.array([0.0, 4.0])), 0

    def observe(self, state):
        return jnp.array([state[0] * (state[1] == 0), state[1]])

    def step(self, key, state, action):
        cue, time = state
        return (cue, time + 1), -time * (action[0] - cue) ** 2, time == 1, {}


def test_plain_returns_pass_with_continuous_actions_and_memory():
    agent = tiny(fj.a2c, network=fj.GRU(4), lam=1, episodic=True, rollout=2, **FROZEN)
    found = fj.audit(with_shaken_networks(train(agent, Cue(), 64, 1)))
    assert found.gradient.finding == "no bias found" and found.gradient.cosine.value > 0.97
    assert found.gradient_shares["from the critic"].high < 0.25
    assert np.isnan(found.critic.look_alike_error)


@pytest.mark.slow
def test_look_alike_states_are_blamed_until_the_critic_has_memory():
    agent = tiny(fj.a2c, learning_rate=0, critic_learning_rate=0.01, gamma=1.0, num_envs=16)
    blind = fj.audit(train(agent, Cue(), 30_000, 1))
    # The policy is N(0, 1), so values are −1 or −17. Half of the visits cannot tell which.
    for name, true in {"look_alike_error": 32**0.5, "scale": 145**0.5}.items():
        assert abs(getattr(blind.critic, name) - true) < 3.5 * blind.critic.standard_errors[name]
    assert blind.critic.look_alike_error == pytest.approx(blind.critic.error, rel=0.1)
    right, _, advice = blind.verdict.splitlines()
    assert "Look-alike states, not the critic" in right and "GRU" in advice
    seeing = fj.audit(train(agent.replace(network=fj.GRU(8)), Cue(), 30_000, 1))
    assert "close to" in seeing.verdict and "Look-alike" not in seeing.verdict
    untrained = fj.audit(train(agent, Cue(), 128, 1))
    assert "far from" in untrained.verdict and "Look-alike" not in untrained.verdict


@pytest.mark.slow
def test_a_planted_bias_is_flagged_on_cartpole():
    agent = fj.a2c(critic=fj.one_step_ac().critic, one_step=False, lam=1, rollout=500, num_envs=1)
    sound = agent.replace(episodic=True, learning_rate=0)
    faulty = agent.replace(lam=0.5, bootstrap_offset=30, learning_rate=0)
    found = [fj.audit(train(x, "CartPole-v1", 500, 1)) for x in (sound, faulty)]
    assert [x.gradient.finding for x in found] == ["no bias found", "biased"]
    assert found[0].gradient_shares["from the critic"].high < 0.3


def test_values_go_on_past_a_time_limit_and_one_size_is_given_everywhere():
    class Steady(Cue):
        time_limit = 3

        def step(self, key, state, action):
            return state, 1 + 0.1 * action[0], False, {}

    found = fj.audit(train(tiny(fj.a2c, **FROZEN), Steady(), 64, 1))
    assert found.critic.scale == pytest.approx(10, rel=0.02)
    left = np.array([2.71, 1.9, 1])
    assert found.critic.horizon_gap == pytest.approx(np.sqrt(((10 - left) ** 2).mean()), rel=0.03)
    drawn = {text.get_text() for axes in found.plot().axes for text in axes.texts}
    assert drawn == {*map(str, (found.critic_shares | found.gradient_shares).values())}
    assert str(found.critic_shares["the critic's error"]) in found.verdict
    assert str(found.gradient_shares["from the critic"]) in found.verdict


def test_a_task_that_cannot_go_on_past_its_limit_is_named():
    class Clock(Cue):
        observation_space, time_limit = fj.Discrete(4), 3

        def observe(self, state):
            return state[1]

        def step(self, key, state, action):
            return (state[0], state[1] + 1), 1.0, False, {}

    with pytest.raises(fj.InputError, match="ends_at_limit=True"):
        fj.audit(train(tiny(fj.a2c, **FROZEN), Clock(), 64, 1))
