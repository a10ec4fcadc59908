"""An audit's result: its numbers, and its verdict in words."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fiac_envs.task import Task
from fiac_jax.algorithms.agent import Agent
from fiac_jax.auditing.critic import CriticAudit
from fiac_jax.auditing.estimates import Share
from fiac_jax.auditing.gradient import GradientAudit
from fiac_jax.critics.state import StateCritic

if TYPE_CHECKING:
    from fiac_jax.results.style import Figure

_SMALL = 0.1  # A smaller share is not worth acting on.


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` found. Printing it gives the verdict."""

    label: str
    is_exact: bool  # whether the reference is dynamic programming, and not rollouts
    episodes: int  # how many were sampled
    episode_limit: int  # the step at which they were cut off
    horizon: int | None  # the one that the agent targets
    critic: CriticAudit
    gradient: GradientAudit
    remedy: str  # how this agent could lean less on its critic

    @classmethod
    def of(cls, agent: Agent, env: Task, **found: Any) -> "Audit":
        horizon = found["episode_limit"] if agent.episodic or env.ends_at_limit else None
        if not isinstance(agent.critic, StateCritic) or agent.critic.one_step:
            remedy = "an advantage from real returns, as in a2c or ppo"
        elif agent.lam < 1:
            remedy = f"a lam above {agent.lam:g}" + ", or no reward model" * bool(
                agent.reward_model
            )
        else:
            remedy = "no reward model" if agent.reward_model else "a longer rollout"
        return cls(f"{agent.preset} on {env.name}", horizon=horizon, remedy=remedy, **found)

    def __repr__(self) -> str:
        return self.verdict

    @property
    def critic_shares(self) -> dict[str, Share]:
        """Root-mean-square gaps, over the size of the true values."""
        squares = self.critic.squares
        rows = {
            "the critic's error": squares["error"],
            "forced by look-alike states": squares["look_alike_error"],
            "the time limit's effect": squares["horizon_gap"],
        }
        known = {name: x for name, x in rows.items() if not math.isnan(x.value)}
        return {name: Share.of(x, squares["scale"]) for name, x in known.items()}

    @property
    def gradient_shares(self) -> dict[str, Share]:
        """Norms of the bias and of its sources, over the norm of the true gradient."""
        gradient = self.gradient
        rows = {
            "the whole bias": gradient.squared_bias,
            "from the critic": gradient.critic_squared_bias,
            "from the time limit": gradient.estimate("time_limit_squared_bias"),
            "from dropping γᵗ": gradient.estimate("discount_squared_bias"),
        }
        return {name: Share.of(x, gradient.estimate("squared_norm")) for name, x in rows.items()}

    @property
    def verdict(self) -> str:
        """Three lines: is the critic right, is the gradient biased, and what to try next."""
        return f"{self._of_critic}\n{self._of_gradient}\n{self._advice}"

    @property
    def method(self) -> str:
        """What the verdict rests on."""
        reference = "exact dynamic programming" if self.is_exact else "rollouts and plain returns"
        aim = "with no horizon" if self.horizon is None else f"over {self.horizon} steps"
        return (
            f"This compares {self.episodes:,} episodes with {reference}, for values {aim}. Ranges "
            f"span two standard errors. It holds for {self.label} at these parameters only."
        )

    def plot(self) -> "Figure":
        """The critic against the true values, and the shares that the verdict gives."""
        from fiac_jax.auditing.figure import figure_of

        title = f"Audit of {self.label}"
        return figure_of(title, self.critic, self.critic_shares, self.gradient_shares)

    @property
    def _error(self) -> Share:
        return self.critic_shares["the critic's error"]

    @property
    def _blames_look_alikes(self) -> bool:
        forced, error = (self.critic.squares[x] for x in ("look_alike_error", "error"))
        return self._error.low > _SMALL and forced.is_resolved and forced.value > error.value / 2

    @property
    def _of_critic(self) -> str:
        true, error = f"the true {self.critic.kind}", self._error
        if error.high <= _SMALL:
            opening = f"The critic is close to {true}"
        elif error.low > _SMALL:
            opening = f"The critic is far from {true}"
        else:
            opening = f"The critic may or may not be within {_SMALL:.0%} of {true}"
        line = f"{opening}: its error, as a share of the values' size, is {error}."
        if self._blames_look_alikes:
            forced = self.critic_shares["forced by look-alike states"]
            line += (
                f" Look-alike states, not the critic, explain most of that: they force {forced}."
            )
        return line

    @property
    def _of_gradient(self) -> str:
        gradient, bias = self.gradient, self.gradient_shares["from the critic"]
        size = f"as a share of the true gradient, its bias is {bias}"
        if not gradient.estimate("squared_norm").is_resolved:
            size += ", because that gradient is too small to measure"
        if gradient.finding == "biased":
            return f"The critic biases the gradient: {size}."
        if gradient.finding == "inconclusive":
            return f"Rare events leave it undecided whether the gradient is biased: {size}."
        return f"The critic shows no bias in the gradient beyond sampling error: {size}."

    @property
    def _advice(self) -> str:
        shares, finding = self.gradient_shares, self.gradient.finding
        if self._blames_look_alikes:
            time = ", such as the time" * (self.horizon is not None)
            return f"Next, show the agent more{time}, or give it memory with network=GRU()."
        if not self.gradient.estimate("squared_norm").is_resolved:
            return "If the policy is not yet good, sample more episodes or audit an earlier one."
        if finding == "biased" and shares["from the critic"].value > _SMALL:
            return f"Next, try {self.remedy}, or a higher critic_rate_ratio."
        if finding == "inconclusive" or self._error.low <= _SMALL < self._error.high:
            return "Next, sample more episodes."
        if self._error.low > _SMALL:
            return "The error mainly adds variance here. Next, try a higher critic_rate_ratio."
        cures = {
            "from the time limit": "a longer time_limit",
            "from dropping γᵗ": "discount_weighting=True",
        }
        source = max(cures, key=lambda name: shares[name].low)
        if shares[source].low > _SMALL:
            return f"The bias {source} is {shares[source]}. If that matters, try {cures[source]}."
        return "Nothing here needs changing."
