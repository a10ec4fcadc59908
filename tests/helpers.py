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

ROOT = Path(__file__).parent.parent
TINY = {"network": fj.MLP((8,)), "num_envs": 2, "rollout": 8}
NEURAL = (fj.a2c, fj.v_td_ac, fj.q_td_ac, fj.fiac, fj.factored_fiac, fj.ppo)
ALL_PRESETS = (*NEURAL, fj.one_step_ac)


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
        all_obs=None,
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
    stdout, stderr = process.communicate(timeout=500)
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
