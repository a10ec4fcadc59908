"""The jobs whose saves are kept in `tests/fixtures`. A saved job must never change."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from gymnax.environments import environment, spaces

import fiac_jax as fj

# As the changelog says, these bring back the defaults that the jobs were saved with.
EARLIER = {"normalize_obs": False, "normalize_returns": False, "normalize_actions": False}
EARLIER |= {"critic_rate_ratio": 1, "max_grad_norm": 0.5}
SMALL = EARLIER | {"num_envs": 2, "rollout": 8, "learning_rate": 0.01}
WINDOW = {"window": 2, "embed": 2, "entropy": 2.5e-3}
STEPS = 160


@struct.dataclass
class Place(environment.EnvState):
    cell: int


class Walk(environment.Environment):
    """A noisy walk round four cells, shown as a frame of bytes."""

    default_params = environment.EnvParams(max_steps_in_episode=7)

    def __init__(self):
        self.pay = np.array([0.0, 1.0, -1.0, 2.0], np.float32)
        self.goal = 3

    def show(self, cell):
        return (3 * (jnp.arange(16) % 4 == cell)).astype(jnp.uint8).reshape(4, 4, 1)

    def reset_env(self, key, params):
        cell = jax.random.randint(key, (), 0, 2)
        return self.show(cell), Place(0, cell)

    def step_env(self, key, state, action, params):
        cell = (state.cell + (jnp.sum(action) > 0) + jax.random.bernoulli(key, 0.2)) % 4
        reward = jnp.asarray(self.pay)[cell]
        return self.show(cell), Place(state.time + 1, cell), reward, cell == self.goal, {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 3, (4, 4, 1), jnp.uint8)


class WalkInParts(Walk):
    def show(self, cell):
        return {"where": jnp.array([[0.5], [-2.0]]) * cell, "cell": cell}

    def action_space(self, params):
        return spaces.Box(-1, 1, (2,))

    def observation_space(self, params):
        return spaces.Dict({"where": spaces.Box(-9, 9, (2, 1)), "cell": spaces.Discrete(4)})


class Eye(nn.Module):
    @nn.compact
    def __call__(self, frames):
        x = nn.tanh(nn.Conv(2, (3, 3), padding="VALID")(frames / 3))
        return nn.tanh(nn.Dense(5)(x.reshape(len(x), -1)))


def ring():
    transitions = np.stack([np.eye(3), np.roll(np.eye(3), 1, axis=1)], axis=1)
    return fj.FiniteMDP(transitions, np.arange(6.0).reshape(3, 2), time_limit=5)


def jobs():
    """Format 1: an agent, a task, a grid, the parts to pass again, and flat observations."""
    frames = np.stack([Walk().show(cell) for cell in range(4)])
    parts = [[0.5 * cell, -2.0 * cell, *np.eye(4)[cell]] for cell in range(4)]
    net = {"network": fj.MLP((4,)), **SMALL}
    return {
        "frames": (
            fj.fiac(network=Eye(), **WINDOW, **SMALL),
            fj.make_env(Walk()),
            None,
            {"env": Walk(), "network": Eye()},
            frames,
        ),
        "parts": (
            fj.fiac(reward_model=fj.RewardModel(), **WINDOW, **net | {"normalize_obs": True}),
            fj.make_env(WalkInParts(), reward_noise=0.1),
            None,
            {"env": WalkInParts()},
            np.array(parts),
        ),
        "discounts": (
            fj.one_step_ac(bootstrap_offset=0.5, schedule=lambda steps: 1 / (1 + steps / 100)),
            ring(),
            {"gamma": [0.5, 0.9]},
            {"env": ring()},
            np.arange(3),
        ),
        "pole": (
            fj.ppo(clip=0.1, entropy=0.01, **net),
            fj.make_env("CartPole-v1", length=0.7, polemass_length=0.05),
            None,
            {},
            np.linspace(-0.2, 0.2, 8).reshape(2, 4),
        ),
    }


class Penalised(struct.PyTreeNode):
    beta: float = 1.0

    def __call__(self, distribution, batch):
        kl = batch.distribution.kl(distribution)
        return self.beta * kl - batch.advantage * distribution.log_prob(batch.action), {"kl": kl}


class Squash(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(3)(x))


def with_memory_and_masks():
    """Format 2: an agent, a task, and the parts to pass again."""

    class Dials(fj.Env):
        observation_space = {"cell": fj.Discrete(3), "level": fj.Box(0, 9, (2,), np.uint8)}  # noqa: RUF012
        action_space, time_limit = fj.MultiDiscrete((3, 2)), 5

        def reset(self, key):
            return jax.random.randint(key, (), 0, 3)

        def observe(self, cell):
            return {"cell": cell, "level": jnp.array([cell, 9 - cell], jnp.uint8)}

        def action_mask(self, cell):
            return jnp.arange(3) != cell, jnp.ones(2, bool)

        def step(self, key, cell, action):
            return action[0], cell * action[1] - 0.5, False, {}

    own = {
        "network": fj.GRU(3, encoder=Squash()),
        "feature": lambda steps: steps.reward * steps.time,
        "actor_loss": Penalised(),
        "optimizer": lambda rate: optax.rmsprop(rate),
        "schedule": lambda steps: 1 / (1 + steps / 100),
    }
    agent = fj.ppo(critic=fj.FutureCritic(embed=8), entropy=0.01, **own, **SMALL)
    return agent.replace(normalize_obs=True), Dials(), own | {"env": Dials()}


def in_other_units():
    """Format 3: an agent, and a task with images and a box of actions far from zero."""

    class Lamp(fj.Env):
        observation_space = fj.Box(0, 3, (4, 4, 1), np.uint8)
        action_space, time_limit = fj.Box(300, 500, (1,)), 5

        def reset(self, key):
            return jax.random.randint(key, (), 0, 4)

        def observe(self, cell):
            return Walk().show(cell)

        def step(self, key, cell, action):
            return (cell + 1) % 4, cell * action[0], False, {}

    rates = {"learning_rate": 0.01, "critic_rate_ratio": 2, "max_grad_norm": 1}
    sizes = {"network": fj.CNN((2,), 4), "num_envs": 2, "rollout": 8}
    return fj.fiac(lam=0.6, **WINDOW, **rates, **sizes), Lamp()


def with_a_reward_model():
    """Format 4: an agent with the reward model's table and network, and a task."""
    settings = {"critic_rate_ratio": 2, "max_grad_norm": 1, "lam": 0.8, "entropy": 0.015}
    sizes = {"network": fj.MLP((4,)), "num_envs": 2, "rollout": 8}
    agent = fj.factored_fiac(learning_rate=0.01, **settings, **sizes)
    return agent, fj.make_env(Walk(), reward_noise=0.5)


def probs_after_one_step(policy):
    obs, mask = {"cell": 1, "level": [1, 8]}, [True, False, True, True, True]
    _, memory = policy.step(None, obs, policy.start(), greedy=True, mask=mask)
    return np.concatenate(policy.probs(obs, memory, mask=mask))
