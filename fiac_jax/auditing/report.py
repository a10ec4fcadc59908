"""An audit's result: its numbers, its verdict in words, and its figure."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fiac_jax.auditing.critic import CriticAudit
from fiac_jax.auditing.gradient import GradientAudit

if TYPE_CHECKING:
    from fiac_jax.results.style import Figure

_ACCURATE = 0.1  # An error below this share of the values' size is called small.


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` found. Printing it gives the verdict."""

    label: str
    episodes: int  # how many were sampled
    episode_limit: int  # the step at which they were cut off
    horizon: int | None  # the one that the agent targets
    critic: CriticAudit
    gradient: GradientAudit

    def __repr__(self) -> str:
        return self.verdict

    @property
    def verdict(self) -> str:
        """The findings in plain words."""
        critic, gradient = self.critic, self.gradient
        aim = "with no horizon" if self.horizon is None else f"over {self.horizon} steps"
        closeness = "close to" if critic.error <= _ACCURATE * critic.scale else "far from"
        bias, spread = gradient.critic_squared_bias
        if gradient.finding == "biased":
            finding = f"The critic biases the gradient: its bias is {self._size(bias)}."
        elif gradient.finding == "inconclusive":
            finding = (
                "Whether the critic biases the gradient is undecided: events too rare for "
                f"{self.episodes:,} episodes could explain the gap. Sample more episodes."
            )
        else:
            finding = (
                "The critic shows no bias in the gradient beyond sampling error, which could hide "
                f"one of about {self._size(max(bias, 0) + 2 * spread)}."
            )
        return "\n".join(
            [
                f"The critic is {closeness} the exact {critic.kind} {aim}: its error is "
                f"{critic.error:.3g} on values of size {critic.scale:.3g}. Apart from that, "
                f"cutting episodes off after {self.episode_limit} steps moves the values by "
                f"{critic.horizon_gap:.3g}.",
                finding,
                f"The time limit's bias is {self._size(gradient.time_limit_squared_bias)}, and "
                f"that of dropping γᵗ is {self._size(gradient.discount_squared_bias)}.",
                f"The sampled gradient's cosine with the exact one is {gradient.cosine}, and one "
                f"episode's signal-to-noise ratio is {gradient.signal_to_noise}.",
                f"This holds for {self.label} at these parameters only.",
            ]
        )

    def plot(self) -> "Figure":
        """The critic against the exact values, and the sizes of the gradient's errors."""
        from fiac_jax.results.style import COLOURS, Figure, plain, tidy

        critic, gradient = self.critic, self.gradient
        figure = Figure(width=10.5)
        figure.suptitle(plain(f"Audit of {self.label}"))
        values, sizes = figure.subplots(1, 2)
        seen = ~np.isnan(critic.estimate)
        area = 6 + 200 * critic.weight[seen] / critic.weight.max()
        values.scatter(critic.exact[seen], critic.estimate[seen], area, color=COLOURS[0], alpha=0.5)
        ends = [critic.exact[seen].min(), critic.exact[seen].max()]
        values.plot(
            ends, ends, color="black", linewidth=1, linestyle="--", label="a perfect critic"
        )
        values.legend(frameon=False)
        values.set_title("Larger points are visited more", fontsize="medium")
        tidy(values, f"Exact {critic.kind} (discounted return)", "The critic's estimate")

        bars = {
            "exact gradient": (gradient.squared_norm, 0.0),
            "whole bias": gradient.squared_bias,
            "from the critic": gradient.critic_squared_bias,
            "from the time limit": (gradient.time_limit_squared_bias, 0.0),
            "from dropping γᵗ": (gradient.discount_squared_bias, 0.0),
        }
        squared, spread = np.array(list(bars.values())).T
        low, size, high = np.sqrt(
            np.maximum([squared - 2 * spread, squared, squared + 2 * spread], 0)
        )
        colours = [COLOURS[0], COLOURS[1], *[COLOURS[4]] * 3]
        sizes.barh(list(bars), size, xerr=[size - low, high - size], color=colours)
        sizes.invert_yaxis()
        sizes.set_title(f"The critic's part: {gradient.finding}", fontsize="medium")
        tidy(sizes, "Norm in the actor's parameters, ± 2 standard errors", "")
        return figure

    def _size(self, squared: float) -> str:
        if not squared:
            return "nil"
        if not self.gradient.squared_norm:
            return f"{squared**0.5:.2g} in norm, where the exact gradient is zero"
        return (
            f"{(squared / self.gradient.squared_norm) ** 0.5:.3g} times the exact gradient's norm"
        )
