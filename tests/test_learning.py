"""The real defaults learn. Each test judges several seeds, far from both success and chance."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fiac_jax as fj
from tests.helpers import ALL_PRESETS, NEURAL, Corridor, Signs, train


def assert_learns(agent, env, steps, chance, at_least, seeds=4):
    """The same agent at a rate of zero plays at random, and must stay near `chance`."""
    grid = {"learning_rate": [0, agent.learning_rate]}
    random, trained = fj.iqm(train(agent, env, steps, seeds, grid=grid).final())["iqm"].values
    assert abs(random - chance) < 0.25 * (at_least - chance)
    assert trained > at_least


@pytest.mark.parametrize("preset", ALL_PRESETS)
def test_a_preset_finds_the_goal(preset):
    steps = 40_000 if preset in (fj.ppo, fj.one_step_ac) else 150_000
    # With γ = 0.9, the uniform policy returns −8.28 and the best one 4.58.
    assert_learns(preset(score_gamma=0.9), "HazardGrid", steps, chance=-8.28, at_least=3)


class Aim(Corridor):
    observation_space, action_space = fj.Box(shape=(1,)), fj.Box(-2, 2, (2,))

    def observe(self, state):
        return jnp.ones(1)

    def step(self, key, state, action):
        return state, -jnp.sum((action - jnp.array([0.5, -1.0])) ** 2), True, {}


@pytest.mark.slow
@pytest.mark.parametrize("preset", NEURAL)
def test_continuous_actions_learn(preset):
    steps = 100_000 if preset is fj.ppo else 400_000
    assert_learns(preset(), Aim(), steps, chance=-5.4, at_least=-1.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "steps"), [(x, 80_000 if x is fj.ppo else 250_000) for x in NEURAL]
)
def test_the_pole_stays_up(preset, steps):
    assert_learns(preset(), "CartPole-v1", steps, chance=22, at_least=300)


@pytest.mark.slow
@pytest.mark.parametrize("preset", [fj.a2c, fj.ppo])
def test_an_optimum_inside_the_bounds_is_found_from_a_start_far_past_a_bound(preset):
    agent, env, updates = preset(), fj.make_env(Aim()), 150 if preset is fj.ppo else 3500

    def past_the_bound(path, leaf):  # Five deviations out, so that every action is clipped.
        return leaf + 6 * jax.tree_util.keystr(path).endswith("['output']['head']['bias']")

    def greedy(state):
        return fj.Policy.of(agent, env, state.model).act(None, [1.0], greedy=True)

    def first_and_last(key):
        state = jax.tree.map_with_path(
            lambda path, x: past_the_bound(path, x) if path[0].name == "model" else x,
            fj.init(agent, env, key),
        )
        last = jax.lax.fori_loop(0, updates, lambda _, x: fj.update(agent, env, x)[0], state)
        return greedy(state), greedy(last)

    first, last = jax.jit(jax.vmap(first_and_last))(jax.random.split(jax.random.key(0), 5))
    np.testing.assert_allclose(first, 2, atol=0.05)
    np.testing.assert_allclose(np.median(last, axis=0), [0.5, -1], atol=0.4)


def test_a_cnn_learns_from_a_dict_with_several_masked_choices():
    # Chance is one of two allowed rows times one of four cues. A masked row would cost 100.
    assert_learns(fj.ppo(network=fj.CNN((4,), 32)), Signs(), 20_000, chance=1 / 8, at_least=0.8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "steps"), [(fj.ppo, 40_000), (fj.a2c, 80_000), (fj.fiac, 200_000)]
)
def test_a_gru_remembers(preset, steps):
    assert_learns(preset(network=fj.GRU(32)), "MemoryChain-bsuite", steps, chance=0, at_least=0.6)
