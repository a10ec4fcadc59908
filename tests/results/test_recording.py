import gymnax
import jax
import numpy as np
import pytest
from gymnax.wrappers import LogWrapper
from PIL import Image, ImageSequence

import fiac_jax as fj
from fiac_jax.algorithms.state import init_model
from tests.helpers import KEY, Corridor, tiny, train


def frames_in(path):
    with Image.open(path) as gif:
        return [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]


def untrained(env, **settings):
    agent = tiny(fj.a2c, **settings)
    return fj.Policy.of(agent, env, jax.jit(init_model)(agent, env, KEY))


def test_a_grid_shows_the_path_that_the_policy_takes(tmp_path):
    policy = train(fj.one_step_ac(), "HazardGrid", 5000, seeds=1).policy()
    policy.record(tmp_path / "new" / "walk.gif", greedy=True)
    cells = []
    for frame in frames_in(tmp_path / "new" / "walk.gif"):
        is_agent = np.abs(frame - np.array([213, 94, 0])).sum(axis=-1) < 30
        row, column = np.argwhere(is_agent).mean(axis=0) * 3 // len(frame)
        cells.append(int(3 * row + column))
    expected = [0]
    while expected[-1] != 8:
        expected.append(expected[-1] + (-3, 1, 3, -1)[policy.act(None, expected[-1], greedy=True)])
    assert cells == expected


class Drawn(Corridor):
    def step(self, key, state, action):
        return state + 1, 0.0, state == 4, {}

    def render(self, state):
        return np.full((2, 3, 3), 40 * int(state), np.uint8)


def test_your_own_renderer_gets_every_state_to_the_last(tmp_path):
    untrained(fj.make_env(Drawn()), network=fj.GRU(4)).record(tmp_path / "own.gif")
    assert [frame[0, 0, 0] for frame in frames_in(tmp_path / "own.gif")] == [*range(0, 240, 40)]


SUITES = ("navix::Navix-Empty-5x5-v0", "jumanji::Game2048-v1")
OTHERS = (
    "Catch-bsuite",
    "Pong-misc",
    "Breakout-MinAtar",
    "FrozenLake-misc",
    "CliffWalking-v1",
    *SUITES,
)


@pytest.mark.parametrize(
    "name",
    [
        *("Taxi-v4", "CartPole-v1", "gymnasium::Pendulum-v1"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS),
    ],
)
def test_each_kind_of_environment_moves(name, tmp_path):
    with jax.numpy_rank_promotion("allow"):  # Some suites' own code relies on it.
        untrained(fj.make_env(name)).record(tmp_path / "episode.gif", max_steps=12)
    first, *others = frames_in(tmp_path / "episode.gif")
    assert 0 < len(others) <= 12 and any((frame != first).any() for frame in others)


def test_a_wrapped_environment_is_drawn_by_what_it_wraps(tmp_path):
    env = fj.make_env(LogWrapper(gymnax.make("CartPole-v1")[0]))
    untrained(env).record(tmp_path / "episode.gif", max_steps=3)
    assert frames_in(tmp_path / "episode.gif")[0].shape == (400, 600, 3)


def test_bad_input_writes_nothing(tmp_path):
    policy = untrained(fj.make_env(Corridor()))
    for name, message in (("a.gif", r"render\(state\)"), ("a.mp4", r"\.gif")):
        with pytest.raises(fj.InputError, match=message):
            policy.record(tmp_path / name)
    assert not list(tmp_path.iterdir())
