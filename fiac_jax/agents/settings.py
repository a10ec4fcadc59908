"""Keywords: checking each, and handing it to the part of an agent that owns it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypedDict

import flax.linen as nn
import optax

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.agents.agent import Agent
from fiac_jax.agents.critics import Critic
from fiac_jax.agents.features import Feature, Window
from fiac_jax.agents.reward_model import RewardModel


class Settings(TypedDict, total=False):
    """The keywords of the presets. `Agent` and its parts describe them."""

    learning_rate: float
    critic_learning_rate: float | None
    gamma: float
    lam: float
    entropy: float
    max_grad_norm: float | None
    num_envs: int
    rollout: int
    baseline: bool
    episodic: bool
    discount_weighting: bool
    network: nn.Module
    optimizer: Callable[[Any], optax.GradientTransformation]
    schedule: Callable[[Any], Any] | None
    normalize_obs: bool
    critic: Critic
    reward_model: RewardModel | None
    window: int
    feature: Feature
    embed: int
    epochs: int
    minibatches: int
    clip: float
    bootstrap_offset: float


def configure(agent: Agent, **settings: Any) -> Agent:
    """Return `agent` with some settings changed, each of them checked."""
    if "critic" in settings:
        agent = agent.replace(critic=_CHECKS["critic"]("critic", settings.pop("critic")))
    for name in settings:
        checks.known(f"setting of {agent.preset}", name, setting_names(agent))
    if "window" in settings:
        if "feature" in settings:
            raise InputError("give window or feature, not both: window=K is short for a Window")
        length = checks.integer("window", settings.pop("window"), low=0)
        settings["feature"] = Window(states=length, actions=length)
    if "rollout" in settings:
        agent = agent.replace(rollout_is_default=False)
    critic, rule = (_configured(part, settings) for part in (agent.critic, agent.rule))
    return _configured(agent, settings).replace(critic=critic, rule=rule)


def settings_of(agent: Agent) -> dict[str, Any]:
    """The value of each keyword, with the critic's inside `critic`."""
    return _owned(agent) | _owned(agent.rule)


def setting_names(agent: Agent) -> list[str]:
    """The keywords that `agent` accepts."""
    names = [*_owned(agent), *_owned(agent.critic), *_owned(agent.rule)]
    return [*names, "window"] if "feature" in names else names


def _owned(part: Any) -> dict[str, Any]:
    return {f.name: getattr(part, f.name) for f in dataclasses.fields(part) if f.name in _CHECKS}


def _configured(part: Any, settings: dict[str, Any]) -> Any:
    values = {name: settings.get(name, value) for name, value in _owned(part).items()}
    return part.replace(**{name: _CHECKS[name](name, value) for name, value in values.items()})


def _optional(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else check(name, value)


def _instance(kind: Any, description: str) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kind) or isinstance(value, type):
            raise InputError(f"{name} must be {description}, not {value!r:.60}")
        return value

    return check


def _positive(name: str, value: Any) -> float:
    if checks.number(name, value) <= 0:
        raise InputError(f"{name} must be above 0, not {value}")
    return float(value)


_non_negative = functools.partial(checks.number, low=0)
_fraction = functools.partial(checks.number, low=0, high=1)
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("learning_rate", "entropy"), _non_negative),
    **dict.fromkeys(("gamma", "lam"), _fraction),
    **dict.fromkeys(("num_envs", "rollout", "embed", "epochs", "minibatches"), checks.integer),
    **dict.fromkeys(("baseline", "episodic", "discount_weighting", "normalize_obs"), checks.flag),
    "critic_learning_rate": _optional(_non_negative),
    "max_grad_norm": _optional(_positive),
    "clip": _positive,
    "bootstrap_offset": checks.number,
    "network": _instance(nn.Module, "a Flax Linen module such as MLP((64, 64))"),
    "optimizer": _instance(Callable, "a function from a rate to an optimiser, such as optax.adam"),
    "schedule": _optional(_instance(Callable, "a function from steps to a factor on the rates")),
    "critic": _instance(Critic, "a Critic such as StateCritic() or FutureCritic()"),
    "reward_model": _optional(_instance(RewardModel, "a RewardModel()")),
    "feature": _optional(_instance((Window, Callable), "a Window, a FinalReward() or a function")),
}
