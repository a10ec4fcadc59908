"""The named algorithms. Each is an `Agent` with its defaults, and takes settings as keywords."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import optax

from fiac_envs.checks import InputError
from fiac_jax.algorithms.agent import Agent, MinibatchAgent
from fiac_jax.algorithms.losses import PPOLoss
from fiac_jax.core.settings import fields_of
from fiac_jax.critics.future import FutureCritic
from fiac_jax.critics.rewards.model import RewardModel
from fiac_jax.critics.state import OffsetCritic, StateCritic
from fiac_jax.networks.torsos import MLP, Table

PRESETS: dict[str, Callable[..., Agent]] = {}
IN_TASK_UNITS: dict[str, Any] = {
    "normalize_obs": False,
    "normalize_returns": False,
    "normalize_actions": False,
}


def declared(agent: Agent) -> dict[str, tuple[Any, str]]:
    """The value and the description of each setting that the library declares for `agent`."""
    return {
        name: (getattr(part, name), field.metadata["doc"])
        for part in (agent, agent.critic, agent.actor_loss)
        for name, field in fields_of(part).items()
        if "doc" in field.metadata
    }


def _preset(defaults: Callable[[], Agent]) -> Callable[..., Agent]:
    """Make a function of keywords, whose signature and help show the defaults."""

    @functools.wraps(defaults)
    def build(**settings: Any) -> Agent:
        agent = dataclasses.replace(defaults(), preset=defaults.__name__).replace(**settings)
        if agent.lam and agent.rollout == defaults().rollout == 1 and not agent.episodic:
            raise InputError(
                f"lam has no effect on {agent.preset} unless its rollout is longer than 1"
            )
        return agent

    shown, kind = declared(defaults()), inspect.Parameter
    keywords = [kind(name, kind.KEYWORD_ONLY, default=x) for name, (x, _) in shown.items()]
    vars(build)["__signature__"] = inspect.Signature(
        [*keywords, kind("of_parts", kind.VAR_KEYWORD)]
    )
    lines = "".join(f"\n    {name}: {doc}" for name, (_, doc) in shown.items())
    build.__doc__ = (
        f"{inspect.getdoc(defaults)}\n\nArgs:{lines}\n    **of_parts: The fields of its parts."
    )
    PRESETS[defaults.__name__] = build
    return build


@_preset
def factored_fiac() -> Agent:
    """`a2c` on learned mean rewards, which is the window critic F in closed form."""
    return Agent(reward_model=RewardModel())


@_preset
def fiac() -> Agent:
    """Future-Informed Actor-Critic: the advantage is `F(s, a, z) − V(s)`.

    `paper_fiac` is the algorithm as it was published.
    """
    return Agent(FutureCritic(), learning_rate=7e-4, lam=0.6, entropy=0.04)


@_preset
def paper_fiac() -> Agent:
    """The paper's Algorithm 1 with its networks: one episode an update, and no baseline.

    It learns in the task's own units, so its rate and its entropy bonus need tuning for each task.
    """
    return Agent(
        FutureCritic(embed=32),
        network=MLP((256, 256, 256), layer_norm=True),
        learning_rate=2.5e-4,
        critic_rate_ratio=1.0,
        lam=0.9,
        entropy=1e-3,
        max_grad_norm=None,
        num_envs=1,
        baseline=False,
        episodic=True,
        **IN_TASK_UNITS,
    )


@_preset
def a2c() -> Agent:
    """Advantage actor-critic with GAE. `lam=1` is the original."""
    return Agent()


@_preset
def q_td_ac() -> Agent:
    """The advantage is `Q(s, a) − V(s)`: it is `fiac` with no feature."""
    critic = FutureCritic(feature=None)
    return Agent(critic, learning_rate=5e-4, critic_rate_ratio=3.0, lam=0.6, entropy=0.05)


@_preset
def v_td_ac() -> Agent:
    """The advantage is the one-step TD error, `r + γV(s′) − V(s)`."""
    return Agent(StateCritic(one_step=True))


@_preset
def ppo() -> Agent:
    """Proximal policy optimisation, with any `critic`."""
    return MinibatchAgent(
        actor_loss=PPOLoss(),
        learning_rate=1e-3,
        lam=0.95,
        entropy=0.02,
        num_envs=8,
        rollout=128,
    )


@_preset
def one_step_ac() -> Agent:
    """The lesson's tabular learner: after each transition, SGD on `γᵗ δ log π` and on `½δ²`."""
    return Agent(
        OffsetCritic(one_step=True),
        network=Table(),
        optimizer=optax.sgd,
        learning_rate=0.1,
        critic_learning_rate=0.2,
        critic_rate_ratio=1.0,
        gamma=0.9,
        lam=0.0,
        entropy=0.0,
        max_grad_norm=None,
        num_envs=1,
        rollout=1,
        discount_weighting=True,
        **IN_TASK_UNITS,
    )
