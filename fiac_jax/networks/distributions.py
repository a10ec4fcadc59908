"""Action distributions. Sampling takes noise, not a key, so a rollout can draw it all at once.

Each has `entropy`, `log_prob(action)` and `kl(other)`, with one value for each step. Its
`score(action)` is the gradient of `log_prob` in the logits, or in the mean over the deviation.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fiac_envs.spaces import Box, MultiDiscrete, Space
from fiac_jax.networks.actions import UnitBox

# Its exponential is exactly 0, and unlike −inf it gives no NaN when that 0 multiplies it.
_MASKED_LOGIT = -1e30
_OVERSHOOT_WEIGHT = 0.1


class Categorical(NamedTuple):
    """A softmax policy. Derived values are fields, so a look-up table holds them too."""

    log_probs: Array  # [..., actions]
    cumulative: Array  # [..., actions]: of the probabilities
    entropy: Array  # [...]
    logits: Array  # [..., actions]

    @classmethod
    def of(cls, logits: Array) -> "Categorical":
        log_probs = jax.nn.log_softmax(logits)
        probs = jnp.exp(log_probs)
        return cls(log_probs, jnp.cumsum(probs, axis=-1), -(probs * log_probs).sum(axis=-1), logits)

    @property
    def probs(self) -> Array:
        return jnp.exp(self.log_probs)

    def masked(self, mask: Array | None) -> "Categorical":
        if mask is None:
            return self
        masked = Categorical.of(jnp.where(mask, self.logits, _MASKED_LOGIT))
        # A parallel sum may round differently at a masked action, which could then be drawn.
        flat = jax.lax.cummax(jnp.where(mask, masked.cumulative, 0), axis=mask.ndim - 1)
        return masked._replace(cumulative=flat)

    def sample(self, noise: Array, greedy: bool = False) -> Array:
        if greedy:
            return jnp.argmax(self.log_probs, axis=-1).astype(jnp.int32)
        passed = self.cumulative[..., :-1] <= noise[..., None] * self.cumulative[..., -1:]
        return passed.sum(axis=-1, dtype=jnp.int32)

    def log_prob(self, action: Array) -> Array:
        chosen = action[..., None] == jax.lax.broadcasted_iota(
            jnp.int32, self.log_probs.shape, action.ndim
        )
        return jnp.where(chosen, self.log_probs, 0).sum(axis=-1)

    def score(self, action: Array) -> Array:
        return jax.nn.one_hot(action, self.logits.shape[-1], dtype=jnp.float32) - self.probs

    def kl(self, other: "Categorical") -> Array:
        """KL(self ‖ other)."""
        return (self.probs * (self.log_probs - other.log_probs)).sum(axis=-1)


class MultiCategorical(NamedTuple):
    """An independent softmax for each choice of a `MultiDiscrete` space."""

    choices: tuple[Categorical, ...]

    @property
    def entropy(self) -> Any:
        return sum(choice.entropy for choice in self.choices)

    @property
    def probs(self) -> tuple[Array, ...]:
        return tuple(choice.probs for choice in self.choices)

    def masked(self, mask: Array | None) -> "MultiCategorical":
        if mask is None:
            return self
        masks = MultiDiscrete(tuple(x.logits.shape[-1] for x in self.choices)).split(mask)
        return MultiCategorical(tuple(map(Categorical.masked, self.choices, masks)))

    def sample(self, noise: Array, greedy: bool = False) -> Array:
        return jnp.stack([x.sample(noise[..., i], greedy) for i, x in enumerate(self.choices)], -1)

    def log_prob(self, action: Array) -> Any:
        return sum(x.log_prob(action[..., i]) for i, x in enumerate(self.choices))

    def score(self, action: Array) -> Array:
        return jnp.concatenate([x.score(action[..., i]) for i, x in enumerate(self.choices)], -1)

    def kl(self, other: "MultiCategorical") -> Any:
        """KL(self ‖ other)."""
        return sum(map(Categorical.kl, self.choices, other.choices))


class Gaussian(NamedTuple):
    """A diagonal normal policy. The environment clips the action to its bounds."""

    mean: Array  # [..., dimensions]
    log_std: Array  # [..., dimensions]

    @property
    def entropy(self) -> Array:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(axis=-1)

    def masked(self, mask: None) -> "Gaussian":
        return self

    def sample(self, noise: Array, greedy: bool = False) -> Array:
        spread = 0 if greedy else jnp.exp(self.log_std) * noise.reshape(self.mean.shape)
        return (self.mean + spread).reshape(noise.shape)

    def log_prob(self, action: Array) -> Array:
        z = self.score(action)
        return (-0.5 * z**2 - self.log_std - 0.5 * math.log(2 * math.pi)).sum(axis=-1)

    def score(self, action: Array) -> Array:
        return (action.reshape(self.mean.shape) - self.mean) * jnp.exp(-self.log_std)

    def kl(self, other: "Gaussian") -> Array:
        """KL(self ‖ other)."""
        log_ratio, z = (
            self.log_std - other.log_std,
            (self.mean - other.mean) / jnp.exp(other.log_std),
        )
        return (0.5 * (jnp.exp(2 * log_ratio) + z**2 - 1) - log_ratio).sum(axis=-1)


Distribution = Categorical | MultiCategorical | Gaussian


def of(space: Space, output: Array, param: Callable[..., Array]) -> Distribution:
    """The distribution that a head's `output` stands for. `param` declares a parameter."""
    if isinstance(space, Box):
        log_std = param("log_std", nn.initializers.zeros, (space.size,), jnp.float32)
        policy = Gaussian(output, jnp.broadcast_to(log_std, output.shape))
        if not isinstance(space, UnitBox):
            return policy
        centre, radius = (jnp.broadcast_to(x, output.shape) for x in (space.centre, space.radius))
        return Gaussian(centre + radius * policy.mean, policy.log_std + jnp.log(radius))
    if isinstance(space, MultiDiscrete):
        return MultiCategorical(tuple(map(Categorical.of, space.split(output))))
    return Categorical.of(output)


def overshoot(space: Space, policy: Distribution) -> Array:
    """A penalty on a Gaussian whose mean is outside a `UnitBox`, or whose spread is wider than it.

    Actions out there are all clipped alike, so no advantage would bring the mean back, and the
    entropy bonus would widen the spread for nothing.
    """
    if not (isinstance(space, UnitBox) and isinstance(policy, Gaussian)):
        return jnp.float32(0)
    low, high, radius, is_bounded = (
        jnp.broadcast_to(jnp.float32(x), policy.mean.shape)
        for x in (space.low, space.high, space.radius, space.is_bounded)
    )
    beyond = (jax.nn.relu(policy.mean - high) + jax.nn.relu(low - policy.mean)) / radius
    wider = is_bounded * jax.nn.relu(policy.log_std - jnp.log(radius))
    return _OVERSHOOT_WEIGHT * (beyond**2 + wider**2).sum(axis=-1)


def action_noise(key: Array, space: Space, shape: tuple[int, ...]) -> Array:
    """The noise that `sample` turns into `shape` actions."""
    draw: Any = jax.random.normal if isinstance(space, Box) else jax.random.uniform
    return draw(key, (*shape, *space.shape), jnp.float32)
