import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import fiac_jax as fj
from fiac_jax.algorithms.model import ActorCritic, acting
from fiac_jax.algorithms.update import gradients
from fiac_jax.critics import state
from fiac_jax.networks import network
from tests import plain
from tests.helpers import (
    NO_MEMORY,
    assert_close,
    collect,
    every_pattern,
    learn,
    random_mdp,
    random_params,
    shaken_state,
)

FEATURES = {
    "none": None,
    "states and actions": fj.Window(states=3, actions=3),
    "states": fj.Window(states=2),
    "actions": fj.Window(actions=2),
    "this reward": fj.Window(rewards=0),
    "uneven, longer than the rollout": fj.Window(states=9, actions=1, rewards=3),
    "final reward": fj.FinalReward(),
    "hidden final reward": fj.FinalReward(hide_first=True),
    "a user's": plain.reward_to_go,
}
NETWORK = fj.MLP((6, 6), layer_norm=True)
SHARED = {"network": NETWORK, "gamma": 0.9, "lam": 0.6, "entropy": 0.1}


def library_gradients(agent, params, trajectory):
    return jax.jit(lambda: gradients(agent, params, trajectory, NO_MEMORY)[0])()


@functools.cache
def rollouts(episodic, with_features=False):
    """An environment, and trajectories that end by termination and by running out of time."""
    features = np.random.default_rng(0).normal(size=(5, 3)) if with_features else None
    env = random_mdp(0, time_limit=None if episodic else 3, features=features)[0]
    agent = fj.a2c(episodic=episodic, rollout=6, num_envs=1 if episodic else 2, network=fj.MLP(()))
    state, found = fj.init(agent, env, jax.random.key(0)), {}
    for _ in range(100):
        state, trajectory, _ = collect(agent, env, state)
        ends = (np.any(x & trajectory.live) for x in (trajectory.terminated, trajectory.truncated))
        if trajectory.live.sum() > 3:
            found.setdefault(tuple(map(bool, ends)), trajectory)
    return env, [
        found[key] for key in ([(True, False), (False, True)] if episodic else [(True, True)])
    ]


@pytest.mark.parametrize("feature", FEATURES.values(), ids=FEATURES)
def test_gradients_equal_the_papers_algorithm(feature):
    agent = fj.paper_fiac(feature=feature, rollout=6, embed=4, **SHARED)
    env, trajectories = rollouts(episodic=True)
    params = random_params(agent, env)
    for trajectory in trajectories:
        expected = plain.algorithm_one(agent, params, trajectory)
        assert_close(library_gradients(agent, params, trajectory), expected)


@pytest.mark.parametrize(
    ("preset", "settings", "with_features"),
    [
        (fj.a2c, {}, False),
        (fj.a2c, {"baseline": False, "discount_weighting": True}, True),
        (fj.v_td_ac, {}, False),
        (fj.q_td_ac, {"baseline": False}, False),
        (fj.fiac, {"feature": fj.Window(3, 2, 1), "discount_weighting": True}, True),
        (fj.fiac, {"feature": fj.FinalReward(hide_first=True)}, False),
    ],
)
def test_streaming_gradients_equal_a_plain_loop_on_both_paths(
    preset, settings, with_features, monkeypatch
):
    agent = preset(num_envs=2, rollout=6, **SHARED, **settings)
    env, (trajectory,) = rollouts(episodic=False, with_features=with_features)
    params = random_params(agent, env)
    expected = plain.streaming(agent, params, trajectory)
    assert_close(library_gradients(agent, params, trajectory), expected)
    if not with_features:  # Five states are fewer than twelve steps, so that was a look-up.
        for module in (network, state):
            monkeypatch.setattr(module, "is_looked_up", lambda *_: False)
        assert_close(library_gradients(agent, params, trajectory), expected)


@pytest.mark.parametrize("feature", [fj.Window(3, 2, 4), fj.FinalReward(hide_first=True)])
def test_features_match_a_plain_loop_for_every_pattern_of_flags(feature):
    agent, trajectory = fj.fiac(feature=feature, network=fj.MLP((6,))), every_pattern()
    params = random_params(agent, random_mdp(0, states=6, actions=3)[0]).critic
    predict = jax.jit(lambda: agent.critic.predict(params, agent.network, trajectory).action_value)
    weights, expected = jax.device_get(params["future"]["params"]), np.zeros((4, 256))
    for n in range(256):
        steps = plain.steps_of(trajectory, n)
        for t in range(4):
            expected[t, n] = plain.future_value(
                weights, feature, plain.rest_of_episode(steps, t), False
            )
    assert_close(predict(), expected)


def test_ppo_equals_a_plain_clipped_loop():
    agent = fj.ppo(
        num_envs=2, rollout=6, epochs=3, minibatches=1, clip=0.05, optimizer=optax.sgd, **SHARED
    ).replace(learning_rate=0.3, critic_rate_ratio=0.5, max_grad_norm=0.4, normalize_returns=False)
    env = rollouts(episodic=False)[0]
    state, params = fj.init(agent, env, jax.random.key(0)), random_params(agent, env)
    state, trajectory, ended = collect(
        agent, env, state.replace(model=state.model.replace(params=params))
    )
    obs, action = trajectory.obs.ravel(), trajectory.action.ravel()

    def outputs(params):
        logits = jax.vmap(lambda x: plain.logits(params.actor, x))(obs)
        values = jax.vmap(lambda x: plain.of_state(params.critic["params"], x)[0])(jnp.arange(5))
        return jax.nn.log_softmax(logits), values

    old_log_probs, values = map(np.array, outputs(params))
    y = np.zeros((7, 2))
    for t in reversed(range(6)):
        lam, v_next = 0.6 * ~trajectory.stops[t], values[trajectory.next_obs[t]]
        y[t] = trajectory.reward[t] + 0.9 * ~trajectory.terminated[t] * (
            (1 - lam) * v_next + lam * y[t + 1]
        )
    y = y[:6].ravel()
    advantage = stats.zscore(y - values[obs])

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def slope(params):
        log_probs, values = outputs(params)
        ratio = jnp.exp(log_probs - old_log_probs)[jnp.arange(12), action]
        gain = jnp.minimum(ratio * advantage, ratio.clip(0.95, 1.05) * advantage)
        entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
        return jnp.mean(0.5 * (values[obs] - y) ** 2 - gain - 0.1 * entropy), ratio

    for _ in range(3):
        grads, ratio = slope(params)
        rates = np.array([-0.3, -0.15]) * [min(1, 0.4 / optax.tree.norm(grad)) for grad in grads]
        params = ActorCritic(*map(plain.add, params, grads, rates))
    assert np.abs(ratio - 1).max() > 0.05
    assert_close(learn(agent, state, trajectory, ended)[0].model.params, params)


def test_acting_from_a_table_equals_acting_from_the_network():
    agent, env = fj.a2c(**SHARED), rollouts(episodic=False)[0]
    model, obs = shaken_state(agent, env).model, jnp.arange(40) % 5
    inputs = (None, obs, obs < 0, None, jnp.linspace(0, 0.99, 40))
    by_table, by_network = (
        jax.jit(lambda n=n: acting(agent.network, model, n)(*inputs))() for n in (99, 1)
    )
    assert len(set(by_table[1].tolist())) == 2
    assert_close(by_table, by_network)
