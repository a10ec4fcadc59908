"""The named algorithms. Each puts a critic and a rule together, and takes `Agent`'s keywords."""

from collections.abc import Callable
from typing import Any, Unpack

import optax

from fiac_envs.checks import InputError
from fiac_jax.agents.agent import Agent
from fiac_jax.agents.critics import Critic, FutureCritic, StateCritic
from fiac_jax.agents.networks import MLP, Table
from fiac_jax.agents.reward_model import RewardModel
from fiac_jax.agents.rules import Clipped, Rule
from fiac_jax.agents.settings import Settings, configure

# An actor that trusts F or Q alone collapses onto one action if it outruns that critic.
_CAUTIOUS = {"learning_rate": 5e-4, "lam": 0.6}


def fiac(**settings: Unpack[Settings]) -> Agent:
    """Future-Informed Actor-Critic: the score is weighted by `F(s, a, z) − V(s)`.

    It adds `window=K` (20 states and actions), or any `feature`, and `embed`. The paper's form is
    `fiac(episodic=True, baseline=False, num_envs=1, max_grad_norm=None, embed=32,
    network=MLP((256, 256, 256), layer_norm=True))`.
    """
    return _preset("fiac", FutureCritic(), settings, **_CAUTIOUS)


def q_td_ac(**settings: Unpack[Settings]) -> Agent:
    """The score is weighted by `Q(s, a) − V(s)`: it is `fiac` with no feature."""
    return _preset("q_td_ac", FutureCritic(feature=None), settings, **_CAUTIOUS)


def v_td_ac(**settings: Unpack[Settings]) -> Agent:
    """The score is weighted by the one-step TD error, `r + γV(s′) − V(s)`."""
    # Without LayerNorm, V rises fastest at extreme observations, and the actor goes after those.
    return _preset("v_td_ac", StateCritic(one_step=True), settings, network=MLP(layer_norm=True))


def a2c(**settings: Unpack[Settings]) -> Agent:
    """The score is weighted by `y − V(s)`, with y the λ-return. `lam=1` is the original."""
    return _preset("a2c", StateCritic(), settings)


def factored_fiac(**settings: Unpack[Settings]) -> Agent:
    """`a2c` on learned mean rewards, which is the window critic F in closed form.

    It needs Markov observations and rewards that do not drift; otherwise use `fiac`.
    """
    return _preset("factored_fiac", StateCritic(), settings, reward_model=RewardModel())


def ppo(**settings: Unpack[Settings]) -> Agent:
    """Proximal policy optimisation, with any `critic`. It adds `epochs`, `minibatches`, `clip`."""
    defaults = {"lam": 0.95, "entropy": 0.01, "rollout": 128}
    return _preset("ppo", StateCritic(), settings, rule=Clipped(), **defaults)


def one_step_ac(**settings: Unpack[Settings]) -> Agent:
    """Tabular actor-critic: after every transition, plain SGD on `γᵗ δ log π` and on `½δ²`.

    It adds `bootstrap_offset`, a deliberate fault in every nonterminal next value.
    """
    agent = _preset(
        "one_step_ac",
        StateCritic(one_step=True),
        settings,
        network=Table(),
        optimizer=optax.sgd,
        learning_rate=0.1,
        critic_learning_rate=0.2,
        gamma=0.9,
        lam=0.0,
        entropy=0.0,
        max_grad_norm=None,
        num_envs=1,
        rollout=1,
        discount_weighting=True,
    )
    if agent.lam and agent.rollout == 1 and not agent.episodic:
        raise InputError("lam has no effect on one_step_ac unless its rollout is longer than 1")
    return agent


def _preset(name: str, critic: Critic, settings: Settings, **defaults: Any) -> Agent:
    parts: dict[str, Any] = {"rule": Rule()} | defaults
    agent = configure(Agent(critic, preset=name, **parts), **settings)
    return agent if agent.critic.td_safe or "lam" in settings else agent.replace(lam=1.0)


PRESETS: dict[str, Callable[..., Agent]] = {
    preset.__name__: preset
    for preset in (factored_fiac, fiac, a2c, q_td_ac, v_td_ac, ppo, one_step_ac)
}
