import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fiac_jax as fj
from tests.helpers import (
    ALL_PRESETS,
    KEY,
    Counter,
    collect,
    endless,
    random_mdp,
    run_python,
    tiny,
    train,
)

OTHER_VALUES = {
    "learning_rate": 0.05,
    "critic_learning_rate": 0.03,
    "gamma": 0.5,
    "lam": 0.2,
    "entropy": 0.5,
    "max_grad_norm": 1e-7,
    "clip": 1e-4,
    "bootstrap_offset": 1.0,
    "num_envs": 4,
    "rollout": 12,
    "baseline": False,
    "episodic": True,
    "discount_weighting": True,
    "network": fj.MLP((8,), layer_norm=True),
    "optimizer": optax.rmsprop,
    "schedule": fj.LinearDecay(20),
    "normalize_obs": True,
    "normalize_returns": True,
    "critic": fj.StateCritic(one_step=True),
    "reward_model": fj.RewardModel(),
    "window": 1,
    "feature": fj.FinalReward(),
    "embed": 3,
    "epochs": 1,
    "minibatches": 2,
    "one_step": True,
    "widths": (3,),
    "layer_norm": True,
    "actor_loss": lambda policy, batch: (batch.advantage * policy.log_prob(batch.action), {}),
}
NUMBERS = list(OTHER_VALUES)[:8]
FEATURED = fj.make_env(random_mdp(0, time_limit=5, features=np.arange(10.0).reshape(5, 2))[0], 0.5)


def params_after(agent, updates=6):
    state = fj.init(agent, FEATURED, KEY)
    for _ in range(updates):
        state, _ = fj.update(agent, FEATURED, state)
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(state.model.params)])


def base_agent(preset):
    if preset is fj.one_step_ac:
        return preset(rollout=2, lam=0.5, max_grad_norm=9.0)
    return tiny(preset, critic_learning_rate=0.01)


def changes_the_result(preset, names):
    agent = base_agent(preset)
    before = params_after(agent)
    for name in set(names) & set(agent.keywords):
        value = OTHER_VALUES[name]
        if isinstance(value, bool):
            value = not functools.reduce(getattr, agent.keywords[name], agent)
        elif name == "critic":
            value = fj.StateCritic(one_step=preset is not fj.one_step_ac)
        elif value == getattr(agent, name, None):
            value = None
        if (preset, name) != (fj.one_step_ac, "normalize_obs"):  # A table reads an index.
            after = params_after(agent.replace(**{name: value}))
            assert not np.array_equal(before, after), f"{name} was ignored"


@pytest.mark.parametrize("preset", ALL_PRESETS)
def test_every_number_changes_the_result(preset):
    # `score_gamma` must leave learning alone, and the other two need another agent or task.
    tested_elsewhere = {"score_gamma", "critic_rate_ratio", "normalize_actions"}
    assert {x for x in preset().keywords if "." not in x} <= {*OTHER_VALUES, *tested_elsewhere}
    changes_the_result(preset, NUMBERS)


@pytest.mark.slow
@pytest.mark.parametrize("preset", [fj.fiac, fj.ppo, fj.one_step_ac])
def test_every_other_keyword_changes_the_result(preset):
    changes_the_result(preset, OTHER_VALUES.keys() - NUMBERS)


@pytest.mark.parametrize("preset", ALL_PRESETS)
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gamma": 1.5}, "gamma"),
        ({"learning_rate": -1}, "learning_rate"),
        ({"learning_rate": "0.1"}, "must be a number"),
        ({"lam": float("nan")}, "lam"),
        ({"learning_rat": 1}, "did you mean learning_rate"),
        ({"num_envs": 2.5}, "whole number"),
        ({"baseline": "no"}, "True or False"),
        ({"network": (64, 64)}, "Flax"),
        ({"optimizer": optax.adam(1e-3)}, "function from a rate"),
        ({"critic": fj.StateCritic}, "Critic"),
    ],
)
def test_bad_settings(preset, settings, message):
    with pytest.raises(fj.InputError, match=message):
        preset(**settings)


def test_settings_that_do_not_apply():
    for make, message in [
        (lambda: fj.a2c(window=5), "unknown setting of a2c"),
        (lambda: fj.fiac(window=5, feature=None), "not both"),
        (lambda: fj.one_step_ac(lam=0.5), "no effect"),
        (lambda: fj.ppo(bootstrap_offset=1), "unknown setting of ppo"),
        (lambda: fj.ppo(lr=1e-3), "did you mean learning_rate"),
        (lambda: fj.fiac().replace(gamma=2), "gamma"),
        (lambda: fj.init(fj.a2c(rollout=10**9), FEATURED, KEY), "rollout × num_envs"),
        (lambda: fj.Window(), "needs states"),
        (lambda: fj.init(fj.ppo(minibatches=7), FEATURED, KEY), "equal parts"),
        (lambda: fj.init(fj.one_step_ac(), fj.make_env(Counter()), KEY), "finite MDP"),
        (lambda: fj.init(fj.a2c(episodic=True), endless(None), KEY), "needs a rollout"),
        (lambda: fj.one_step_ac(critic_rate_ratio=2), "no effect"),
        (lambda: fj.init(fj.fiac(feature=lambda x: x.reward[0]), FEATURED, KEY), r"\[T, N, ...\]"),
    ]:
        with pytest.raises(fj.InputError, match=message):
            make()


def test_replace_applies_a_setting_as_a_keyword_does():
    lake = fj.make_env("FrozenLake8x8-v1")
    assert fj.fiac(episodic=True).rollout_in(lake) == 200
    assert fj.fiac(episodic=True).replace(rollout=50).rollout_in(lake) == 50
    assert fj.fiac().replace(window=3, embed=2) == fj.fiac(window=3, embed=2) != fj.fiac()
    assert fj.fiac().replace(feature=lambda trajectory: trajectory.reward).lam == 1
    rates = jax.vmap(lambda rate: fj.ppo().replace(clip=rate))(jnp.array([0.125, 0.25]))
    assert rates.actor_loss.clip.tolist() == [0.125, 0.25]


def test_the_critics_rate_follows_the_actors_unless_it_has_its_own():
    assert fj.a2c(learning_rate=0.5, critic_rate_ratio=4).rates == (0.5, 2)
    assert fj.a2c(learning_rate=0.5, critic_learning_rate=0.1).rates == (0.5, 0.1)
    grid = {"critic_rate_ratio": [1, 2], "critic_learning_rate": [0.1]}
    with pytest.raises(fj.InputError, match="no effect"):
        train(fj.a2c(), FEATURED, 1000, grid=grid)


def test_numpy_scalars_and_whole_numbers_make_the_same_agent():
    odd = fj.fiac(learning_rate=1, gamma=np.float32(0.5), rollout=np.int64(8), baseline=np.True_)
    assert odd == fj.fiac(learning_rate=1.0, gamma=0.5, rollout=8)


def test_a_users_feature_defaults_to_monte_carlo_unless_declared_safe():
    def feature(trajectory):
        return trajectory.reward

    assert (fj.fiac(feature=feature).lam, fj.fiac(feature=feature, lam=0.5).lam) == (1, 0.5)
    feature.td_safe = True
    assert fj.fiac(feature=feature).lam == fj.fiac().lam < 1


@pytest.mark.parametrize("preset", ALL_PRESETS)
def test_a_time_limit_is_not_an_end(preset):
    rate = 0.1 if preset is fj.one_step_ac else 0.01
    agent = tiny(preset, gamma=0.9, critic_learning_rate=rate)
    agent, env, model = train(agent, endless(time_limit=5), 16_000, seeds=1).member()

    @jax.jit
    def predict():
        trajectory = collect(agent, env, fj.init(agent, env, KEY))[1]
        if model.scales is not None:
            trajectory = model.scales.attached_to(trajectory)
        return agent.critic.predict(model.params.critic, agent.network, trajectory)

    for estimate in jax.tree.leaves(predict()):
        np.testing.assert_allclose(estimate, 10, atol=0.25)


def test_an_episodic_rollout_holds_one_episode_and_its_horizon_ends_the_return():
    agent, env = tiny(fj.a2c, episodic=True, rollout=9, num_envs=1), fj.make_env(Counter())
    state = fj.init(agent, env, KEY)
    for length, ended in ((7, True), (20, False)):
        state, trajectory, episodes = collect(agent, fj.make_env(env, length=length), state)
        last = min(length, 9) - 1
        assert (
            trajectory.obs[0, 0, 0] == 0
            and trajectory.live.sum() == episodes.episode_length == last + 1
        )
        assert trajectory.final[last, 0] and trajectory.terminated[last, 0] == ended


def test_steps_and_schedules_stay_right_past_32_bits():
    agent, env = fj.one_step_ac(schedule=fj.LinearDecay(2**34)), endless(5)
    state = fj.init(agent, env, KEY).replace(step_count=jnp.array([0, 2**32 - 1], jnp.uint32))
    state, _ = fj.update(agent, env, state)
    assert state.step_count.tolist() == [1, 0] and state.steps == 2.0**32
    assert state.model.params.critic["params"]["table"][0, 0] == pytest.approx(0.2 * 0.75)


def test_a_discrete_observation_is_embedded():
    shapes = jax.eval_shape(fj.init, fj.fiac(), fj.make_env("FrozenLake-misc"), KEY).model.params
    tables = [
        x.shape for path, x in jax.tree.leaves_with_path(shapes) if path[-1].key == "embedding"
    ]
    assert sorted(tables) == [(4, 16), (16, 16), (16, 32), (16, 32)]


def test_the_program_does_not_grow_with_epochs_or_the_window():
    def size(**settings):
        agent = fj.ppo(critic=fj.FutureCritic(), **settings)
        state = jax.eval_shape(fj.init, agent, FEATURED, KEY)
        return str(jax.make_jaxpr(fj.update)(agent, FEATURED, state)).count(" = ")

    assert size(epochs=5, window=9) == size(epochs=30, window=90)


def test_jvp_passes_through_whole_updates():
    env = fj.make_env("Pendulum-v1")
    # With γ = 0, the targets, which no derivative passes, do not depend on the critic.
    agent = tiny(fj.ppo, optimizer=optax.sgd, epochs=1, max_grad_norm=None, gamma=0)
    state = fj.init(agent, env, KEY)

    def loss_after_learning(rate):
        faster = agent.replace(critic_learning_rate=rate)
        return fj.update(faster, env, fj.update(faster, env, state)[0])[1].critic_loss

    rate, step = jnp.float32(1e-3), 1e-4
    slope = jax.jvp(loss_after_learning, (rate,), (jnp.float32(1),))[1]
    expected = (loss_after_learning(rate + step) - loss_after_learning(rate - step)) / (2 * step)
    assert slope == pytest.approx(float(expected), rel=0.02)


def test_vmapping_init_does_not_deadlock_and_64_bit_mode_works():
    code = """
        import jax, fiac_jax as fj
        agent = fj.ppo(critic=fj.FutureCritic(), reward_model=fj.RewardModel())
        env, keys = fj.make_env("CartPole-v1"), jax.random.split(jax.random.PRNGKey(0), 16)
        states = jax.jit(jax.vmap(lambda key: fj.init(agent, env, key)))(keys)
        _, info = jax.vmap(fj.update, (None, None, 0))(agent, env, states)
        run = fj.train(fj.factored_fiac(), fj.make_env("Umbrella"), 1024, 2, progress=False)
        probs = run.policy(0).probs([0, 0, 1])
        print(len(set(info.grad_norm.tolist())), run.metrics.diverged.any().item(), probs.dtype)
    """
    assert run_python(code, JAX_ENABLE_X64="1").split() == ["16", "False", "float32"]
