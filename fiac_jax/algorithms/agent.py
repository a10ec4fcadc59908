"""The agent: its parts and its numbers, as one frozen pytree."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, Self

import flax.linen as nn
import jax
import optax

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.task import Task
from fiac_jax.algorithms.losses import ActorLoss, PolicyGradientLoss
from fiac_jax.core import settings
from fiac_jax.core.settings import (
    Path,
    fraction,
    instance,
    internal,
    non_negative,
    optional,
    setting,
)
from fiac_jax.critics.critic import Critic
from fiac_jax.critics.rewards.model import RewardModel
from fiac_jax.critics.state import StateCritic
from fiac_jax.networks.torsos import MLP
from fiac_jax.networks.window import Window

# What other libraries call our settings, so that an error can point to the right one.
SYNONYMS = {
    **{"lr": "learning_rate", "critic_lr": "critic_learning_rate", "discount": "gamma"},
    **{"gae_lambda": "lam", "lambda": "lam", "ent_coef": "entropy", "n_envs": "num_envs"},
    **{"n_steps": "rollout", "num_steps": "rollout", "clip_range": "clip", "clip_eps": "clip"},
}
# The fields of these parts are keywords too. Any other needs its path, as in `schedule.end`.
_OPEN_PARTS = ("critic", "actor_loss", "reward_model", "network")


@dataclasses.dataclass(frozen=True, eq=False)
class _Static:
    """An agent's static fields. A part that holds arrays can be compared only by identity."""

    values: dict[str, Any]

    def __eq__(self, other: Any) -> bool:
        try:
            return self.values == other.values
        except ValueError:
            return False

    def __hash__(self) -> int:
        return hash(tuple(self.values))


def _pytree(kind: Any) -> Any:
    """Register an agent's class. Its `actor_loss` is static unless it is a pytree itself."""

    def flatten(agent: Any) -> tuple[list[tuple[Any, Any]], Any]:
        static = {f.name for f in dataclasses.fields(agent) if not f.metadata["pytree_node"]}
        if jax.tree_util.all_leaves([agent.actor_loss]):
            static.add("actor_loss")
        values = {field.name: getattr(agent, field.name) for field in dataclasses.fields(agent)}
        fixed = _Static({name: values.pop(name) for name in sorted(static)})
        return [(jax.tree_util.GetAttrKey(k), x) for k, x in values.items()], (fixed, tuple(values))

    def unflatten(static: Any, leaves: Any) -> Any:
        return kind(**static[0].values, **dict(zip(static[1], leaves, strict=True)))

    jax.tree_util.register_pytree_with_keys(kind, flatten, unflatten)
    return kind


@_pytree
@dataclasses.dataclass(frozen=True)
class Agent:
    """An actor-critic algorithm that takes one optimiser step a rollout. Presets build one.

    Numbers are leaves, so they can be vmapped and never recompile; shapes and modules are static.
    """

    critic: Critic = setting(
        StateCritic(),
        instance(Critic, "a Critic such as StateCritic() or FutureCritic()"),
        "What estimates returns.",
    )
    actor_loss: ActorLoss = setting(
        PolicyGradientLoss(),
        instance(Callable, "a function of a distribution and a batch"),
        "What the actor minimises, apart from the entropy bonus.",
    )
    reward_model: RewardModel | None = setting(
        None,
        optional(instance(RewardModel, "a RewardModel()")),
        "If given, it replaces each reward with its estimated mean.",
    )
    network: nn.Module = setting(
        MLP(),
        instance(nn.Module, "a Flax Linen module such as MLP((64, 64))"),
        "The torso. The actor and each of the critic's networks have their own copy.",
        static=True,
    )
    learning_rate: float = setting(8e-4, non_negative, "The actor's rate.")
    critic_learning_rate: float | None = setting(
        None,
        optional(non_negative),
        "The critic's rate. None means `critic_rate_ratio` times `learning_rate`.",
    )
    critic_rate_ratio: float = setting(
        2.0, non_negative, "The critic's rate over the actor's, unless it has one of its own."
    )
    gamma: float = setting(0.99, fraction, "The discount that the agent learns with.")
    score_gamma: float | None = setting(
        None, optional(fraction), "The discount of reported returns. None follows `gamma`."
    )
    lam: float = setting(0.8, fraction, "The λ of the λ-return, and so of GAE.")
    entropy: float = setting(0.015, non_negative, "The weight of the entropy bonus.")
    max_grad_norm: float | None = setting(
        1.0,
        optional(checks.positive),
        "The actor's and the critic's gradients are each clipped to it.",
    )
    num_envs: int = setting(
        4, checks.integer, "The environments that each seed steps side by side.", static=True
    )
    rollout: int = setting(
        64, checks.integer, "The steps in each environment between two updates.", static=True
    )
    baseline: bool = setting(True, checks.flag, "Subtract V(s) in the advantage.", static=True)
    episodic: bool = setting(
        False,
        checks.flag,
        "Each rollout holds one episode, of at most `rollout` steps (by default the time limit).",
        static=True,
    )
    discount_weighting: bool = setting(
        False, checks.flag, "Weight step t of an episode by γᵗ.", static=True
    )
    optimizer: Callable[[Any], optax.GradientTransformation] = setting(
        optax.adam,
        instance(Callable, "a function from a rate to an optimiser, such as optax.adam"),
        "A function from a rate to an optax transformation.",
        static=True,
    )
    schedule: Callable[[Any], Any] | None = setting(
        None,
        optional(instance(Callable, "a function from steps to a factor on the rates")),
        "A function from the steps so far to a factor on both rates.",
        static=True,
    )
    normalize_obs: bool = setting(
        True,
        checks.flag,
        "Standardise observations by their running statistics. An index is embedded either way.",
        static=True,
    )
    normalize_returns: bool = setting(
        True,
        checks.flag,
        "Learn values and advantages in units of the running size of returns and rewards.",
        static=True,
    )
    normalize_actions: bool = setting(
        True,
        checks.flag,
        "Learn continuous actions from −1 to 1, with a penalty for leaving their bounds.",
        static=True,
    )
    preset: str = internal("agent")
    rollout_is_default: bool = internal(True)

    @property
    def keywords(self) -> dict[str, Path]:
        """Each keyword that this agent takes, and the path of the field that it sets."""
        paths = list(settings.paths_in(self))
        of_parts = [path for path in paths if len(path) == 2 and path[0] in _OPEN_PARTS]
        uses = collections.Counter(path[-1] for path in of_parts)
        found: dict[str, Path] = {path[-1]: path for path in of_parts if uses[path[-1]] == 1}
        for name in ("critic", "actor_loss"):  # The library's own fields keep their short names.
            fields = settings.fields_of(getattr(self, name)).items()
            found |= {word: (name, word) for word, field in fields if "doc" in field.metadata}
        found |= {".".join(path): path for path in paths}
        if ("critic", "feature") in paths:
            found |= {"feature": ("critic", "feature"), "window": ("critic", "feature")}
        return found

    @property
    def reported_gamma(self) -> Any:
        return self.gamma if self.score_gamma is None else self.score_gamma

    @property
    def rates(self) -> tuple[Any, Any]:
        """The actor's and the critic's."""
        rate, own = self.learning_rate, self.critic_learning_rate
        return rate, self.critic_rate_ratio * rate if own is None else own

    def replace(self, **given: Any) -> Self:
        """Return this agent with other settings, of its own or of its parts. Each is checked."""
        own: dict[Path, Any] = {
            (name,): x for name, x in given.items() if name in settings.fields_of(self)
        }
        agent = settings.changed(self, own)
        keywords, inner = agent.keywords, {}
        for name in given.keys() - settings.fields_of(self).keys():
            valid = [word for word in keywords if "." not in word or "." in name]
            path = keywords[checks.known(f"setting of {self.preset}", name, valid, SYNONYMS)]
            if path in inner:
                both = sorted(word for word in given if keywords.get(word) == path)
                raise InputError(f"give {' or '.join(both)}, not both: they set the same thing")
            inner[path] = _window(given[name]) if name == "window" else given[name]
        agent = settings.changed(agent, inner)
        is_ignored = agent.critic_learning_rate is not None and "critic_learning_rate" not in given
        if is_ignored and "critic_rate_ratio" in given:
            raise InputError("critic_rate_ratio has no effect unless critic_learning_rate is None")
        if self.critic.td_safe and not agent.critic.td_safe and "lam" not in given:
            agent = dataclasses.replace(agent, lam=1.0)
        is_default = self.rollout_is_default and "rollout" not in given
        return dataclasses.replace(agent, rollout_is_default=is_default)

    def rollout_in(self, env: Task) -> int:
        """The length of a rollout in `env`."""
        if not (self.episodic and self.rollout_is_default):
            return self.rollout
        if env.time_limit is None:
            raise InputError(f"{env.name} has no time limit, so episodic=True needs a rollout")
        return env.time_limit

    def batch_in(self, env: Task) -> int:
        """The steps simulated for one update in `env`."""
        return self.rollout_in(env) * self.num_envs


@_pytree
@dataclasses.dataclass(frozen=True)
class MinibatchAgent(Agent):
    """An agent that learns from each rollout as PPO does: in epochs of shuffled minibatches."""

    epochs: int = setting(4, checks.integer, "The passes over each rollout.", static=True)
    minibatches: int = setting(
        4,
        checks.integer,
        "The optimiser steps in each pass. Advantages are normalised within each.",
        static=True,
    )


def _window(length: Any) -> Window:
    length = checks.integer("window", length, low=0)
    return Window(states=length, actions=length)
