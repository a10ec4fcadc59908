"""From gradients to new parameters: clipping, schedules and the optimiser."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.algorithms.agent import Agent
from fiac_jax.algorithms.model import ActorCritic


@dataclass(frozen=True)
class LinearDecay:
    """A schedule that takes the rates from their full value to `end` times it over `steps`."""

    steps: int
    end: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", checks.integer("a schedule's steps", self.steps))
        object.__setattr__(self, "end", checks.number("a schedule's end", self.end, low=0))

    def __call__(self, steps: Array) -> Array:
        return 1 + (self.end - 1) * jnp.minimum(steps / float(self.steps), 1)


def check_optimizer(agent: Agent) -> None:
    """Try the user's two functions, so that a fault in one is named before any tracing."""

    def use(number: Array) -> Any:
        factor = 1.0 if agent.schedule is None else agent.schedule(number)
        return callable(agent.optimizer(number * factor).update)

    try:
        jax.eval_shape(use, 0.0)
    except (AttributeError, TypeError) as error:
        raise InputError(
            "optimizer must map a rate to an optax transformation, and schedule must map steps "
            f"to a number with jax.numpy: {checks.short(error, 150)}"
        ) from error


def init_optimizers(agent: Agent, params: ActorCritic) -> ActorCritic:
    return ActorCritic(*(agent.optimizer(agent.learning_rate).init(x) for x in params))


def descend(
    agent: Agent, params: ActorCritic, opt_state: ActorCritic, grads: ActorCritic, steps: Array
) -> tuple[ActorCritic, ActorCritic, Array]:
    """Returns new parameters and optimiser states, and the actor's gradient norm, unclipped."""
    factor = 1.0 if agent.schedule is None else agent.schedule(steps)

    def step(rate: Any, params: Any, opt_state: Any, grads: Any) -> tuple[Any, Any, Array]:
        norm = optax.tree.norm(grads)
        if agent.max_grad_norm is not None:
            grads = optax.tree.scale(jnp.minimum(1, agent.max_grad_norm / norm), grads)
        updates, new_state = agent.optimizer(jnp.float32(rate * factor)).update(
            grads, opt_state, params
        )
        return (
            optax.apply_updates(params, updates),
            optax.tree.cast_like(new_state, opt_state),
            norm,
        )

    stepped = map(step, agent.rates, params, opt_state, grads)
    new_params, new_state, norms = zip(*stepped, strict=True)
    return ActorCritic(*new_params), ActorCritic(*new_state), norms[0]
