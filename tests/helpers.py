"""Tiny tasks with known answers, and what several test files share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

import fiac_jax as fj
from fiac_envs.spaces import Discrete
from fiac_jax.algorithms import update
from fiac_jax.algorithms.model import ActorCritic
from fiac_jax.algorithms.state import init_model
from fiac_jax.networks.normalizers import Standardizer

ROOT = Path(__file__).parent.parent
TINY = {"network": fj.MLP((8,)), "num_envs": 2, "rollout": 8}
NEURAL = (fj.a2c, fj.v_td_ac, fj.q_td_ac, fj.fiac, fj.factored_fiac, fj.ppo)
ALL_PRESETS = (*NEURAL, fj.one_step_ac)
NO_MEMORY = ActorCritic(None, None)
KEY = jax.random.key(0)
collect, learn = jax.jit(update.collect), jax.jit(update.learn)


def tiny(preset, **settings):
    return preset(**settings) if preset is fj.one_step_ac else preset(**TINY | settings)


def train(agent, env, steps, seeds=2, **options):
    env = fj.make_env(env) if isinstance(env, str) else env
    return fj.train(agent, env, steps, seeds, **{"progress": False, "log_points": 4} | options)


def random_mdp(seed, states=5, actions=2, **options):
    """Dense random tables, in which the last state is terminal."""
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.ones(states), (states, actions))
    rewards = rng.normal(size=transitions.shape)
    return (
        fj.FiniteMDP(transitions, rewards, terminal=[states - 1], **options),
        transitions,
        rewards,
    )


def endless(time_limit):
    """One state that pays 1 a step for ever."""
    return fj.FiniteMDP(np.ones((1, 2, 1)), np.ones((1, 2)), time_limit=time_limit)


def trajectory_with(terminated, truncated, seed=0):
    """Random data with the given `[T, N]` flags."""
    rng, shape = np.random.default_rng(seed), np.shape(terminated)
    ints = [jnp.asarray(rng.integers(n, size=shape), jnp.int32) for n in (6, 3, 6, 2)]
    return fj.Trajectory(
        obs=ints[0],
        action=ints[1],
        next_obs=ints[2],
        time=ints[3],
        log_prob=jnp.zeros(shape),
        reward=jnp.asarray(rng.normal(size=shape), jnp.float32),
        terminated=jnp.asarray(terminated),
        truncated=jnp.asarray(truncated),
        final=jnp.asarray(terminated),
        live=jnp.ones(shape, bool),
        state_id=None,
        next_state_id=None,
        distribution=None,
        action_mask=None,
        reward_scale=jnp.ones(shape),
        value_scale=jnp.ones(shape),
        observation_space=Discrete(6),
        action_space=Discrete(3),
    )


def every_pattern():
    """A trajectory of 4 steps with one environment for each pattern of the two flags."""
    bits = (np.arange(256)[None] >> np.arange(8)[:, None]) & 1 == 1
    return trajectory_with(bits[:4], bits[4:])


def shaken(tree, seed=0, scale=0.3):
    """Parameters moved off their start, where heads are nearly zero."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: x + np.float32(scale * rng.normal(size=x.shape)), tree)


def random_params(agent, env):
    shapes = jax.eval_shape(init_model, agent, env, KEY).params
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    return jax.device_put(shaken(zeros, scale=0.5))


def shaken_state(agent, env):
    """A state whose networks give outputs that depend on their inputs."""
    state = fj.init(agent, env, KEY)
    normalizer = state.model.normalizer
    if isinstance(normalizer, Standardizer):
        normalizer = normalizer.replace(variance=normalizer.variance + 4)
    model = state.model.replace(params=random_params(agent, env), normalizer=normalizer)
    return state.replace(model=model)


def assert_close(actual, expected, tolerance=1e-4):
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for mine, theirs in pairs:
        np.testing.assert_allclose(mine, theirs, rtol=tolerance, atol=tolerance / 10)


def start_python(code, *arguments, devices=1, cwd=ROOT, **environ):
    flags = f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count={devices}"
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu", **environ},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    stdout, stderr = process.communicate(timeout=1200)
    assert process.returncode == 0, stderr
    return stdout


def run_python(code, *arguments, **options):
    return output_of(start_python(code, *arguments, **options))


@struct.dataclass
class CounterState(environment.EnvState):
    pass


@struct.dataclass
class CounterParams(environment.EnvParams):
    max_steps_in_episode: int = 2**30
    length: int = 7
    pay: float = 1.0


class Counter(environment.Environment):
    """Pays `pay` a step, observes its own count of steps, and terminates after `length`."""

    @property
    def default_params(self):
        return CounterParams()

    def reset_env(self, key, params):
        return jnp.zeros(1), CounterState(time=0)

    def step_env(self, key, state, action, params):
        time = state.time + 1
        return jnp.float32(time)[None], CounterState(time), params.pay, time >= params.length, {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, np.inf, (1,))


class Corridor(fj.Env):
    """Walk right for a reward at cell 5."""

    observation_space = fj.Discrete(6)
    action_space = fj.Discrete(2)
    time_limit = 10
    prize = 1.0

    def reset(self, key):
        return jnp.int32(0)

    def observe(self, state):
        return state

    def step(self, key, state, action):
        cell = jnp.maximum(state + 2 * action - 1, 0)
        return cell, self.prize * (cell == 5), cell == 5, {}


class Signs(fj.Env):
    """One step. Choice 0 must name the lit row of a picture, and choice 1 must repeat a cue.

    The mask forbids the row after the right one, and it costs 100 to choose it all the same.
    """

    observation_space = {  # noqa: RUF012
        "picture": fj.Box(0, 255, (3, 4), np.uint8),
        "cue": fj.Discrete(4),
        "noise": fj.Box(-1, 1, (2,)),
    }
    action_space = fj.MultiDiscrete((3, 4))
    time_limit = 1

    def reset(self, key):
        draws = jax.random.uniform(key, (4,))
        return jnp.int32(3 * draws[0]), jnp.int32(4 * draws[1]), 2 * draws[2:] - 1

    def observe(self, state):
        row, cue, noise = state
        picture = jnp.zeros((3, 4), jnp.uint8).at[row].set(255)
        return {"picture": picture, "cue": cue, "noise": noise}

    def action_mask(self, state):
        return jnp.arange(3) != (state[0] + 1) % 3, jnp.ones(4, bool)

    def step(self, key, state, action):
        row, cue, _ = state
        is_right = (action[0] == row) & (action[1] == cue)
        return state, is_right - 100.0 * (action[0] == (row + 1) % 3), True, {}
