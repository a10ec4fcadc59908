"""A user's own parts: finding them in an agent, and running each on seeded inputs.

The probes tell whether the code has changed since JAX traced it, or since a run was saved.
"""

import itertools
from collections.abc import Callable, Collection
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from fiac_envs.checks import InputError
from fiac_envs.finite.mdp import FiniteMDP
from fiac_envs.probes import CodeVersion, Probe, differ, seeded, seeded_like
from fiac_envs.spaces import Space
from fiac_envs.task import Task
from fiac_jax.algorithms.agent import Agent
from fiac_jax.algorithms.losses import averaged
from fiac_jax.algorithms.model import action_space_for, normalizer_for
from fiac_jax.algorithms.optimizers import check_optimizer
from fiac_jax.core.arrays import Tree, take
from fiac_jax.core.settings import values_of
from fiac_jax.core.trajectory import Batch, Trajectory
from fiac_jax.networks import distributions
from fiac_jax.networks.network import Network

_STEPS, _ENVS = 16, 5


def is_own(part: Any) -> bool:
    """Whether `part` is, or holds, code that is neither this library's nor optax's own."""
    if part is None or isinstance(part, int | float | str | np.generic | np.ndarray | jax.Array):
        return False
    if isinstance(part, tuple):
        return any(map(is_own, part))
    if type(part).__module__.startswith("fiac_jax."):
        return any(map(is_own, values_of(part).values()))
    return getattr(optax, getattr(part, "__name__", ""), None) is not part


def probes(agent: Agent, env: Task, skip: Collection[str] = ()) -> dict[str, Probe]:
    """A probe of each of the user's own parts, by its keyword."""
    names = [name for name in _PROBES if name not in skip and is_own(getattr(agent, name))]
    if not skip:
        check_optimizer(agent)
    return {name: _PROBES[name](agent, env) for name in names}


def code_version(agent: Agent, env: Task, skip: Collection[str] = ()) -> CodeVersion:
    """The version of the user's own parts as they stand now, after checking their network."""
    found = probes(agent, env, skip)
    if "network" in found:
        check_rows(agent.network, found["network"])
    return CodeVersion.of(found.values())


def network_probe(network: nn.Module, space: Space) -> Probe:
    """The outputs for a few short sequences: side by side, and each on its own."""
    module: Any = Network(network, space, 3)
    uniform, first = seeded(3, _ENVS, space.size), seeded(3, _ENVS) < 0.2

    def outputs(params: Tree, uniform: Array, first: Array) -> dict[str, Array]:
        def run(obs: Any, first: Array) -> Array:
            return module.apply(params, None, obs, first)[1]

        obs = space.pick(uniform)
        if isinstance(network, nn.RNNCellBase):
            alone = jax.vmap(run, 1, 1)(*take((obs, first), np.s_[:, :, None]))
        else:
            alone = jax.vmap(jax.vmap(run))(*take((obs, first), np.s_[:, :, None, None]))
        return {"outputs": run(obs, first), "outputs alone": alone.reshape(3, _ENVS, -1)}

    shapes = _shapes(lambda key: module.init(key, None, space.pick(uniform), first))
    if set(shapes) - {"params"}:
        raise InputError(
            "a network may have no state but its parameters, so batch norm does not fit"
        )
    return Probe(outputs, seeded_like(shapes), uniform, first)


def check_rows(network: nn.Module, probe: Probe) -> None:
    if differ(*probe.outputs.values()):
        raise InputError(
            f"in {type(network).__name__}, one row of a batch changes the output for another. Rows "
            "are unrelated observations, and not time. For memory, pass GRU() or a Flax cell such "
            "as nn.LSTMCell(64) itself as the network"
        )


def made_up_trajectory(
    env: Task, spaces: tuple[Space, ...], steps: tuple[int, int], uniform: Callable[..., Any]
) -> Trajectory:
    """A rollout in `spaces` of observations and actions, from a source of numbers from 0 to 1."""
    space, actions = spaces
    terminated, truncated = uniform(2, *steps) > 0.9
    states = None
    if isinstance(env, FiniteMDP):
        states = jnp.int32(uniform(2, *steps) * (env.num_states - 1))
    policy = distributions.of(actions, uniform(*steps, actions.size), lambda *_: jnp.float32(0))
    action = policy.sample(uniform(*steps, *actions.shape))
    return Trajectory(
        obs=space.pick(uniform(*steps, space.size)),
        action=action,
        reward=4 * uniform(*steps) - 1,
        next_obs=space.pick(uniform(*steps, space.size)),
        terminated=terminated,
        truncated=truncated,
        final=terminated,
        live=jnp.ones(steps, bool),
        time=jnp.int32((env.time_limit or 1000) * uniform(*steps) ** 4),
        log_prob=policy.log_prob(action),
        distribution=policy,
        action_mask=jnp.ones((*steps, actions.size), bool) if env.is_masked else None,
        state_id=None if states is None else states[0],
        next_state_id=None if states is None else states[1],
        reward_scale=jnp.ones(steps, jnp.float32),
        value_scale=jnp.ones(steps, jnp.float32),
        observation_space=space,
        action_space=actions,
    )


def _seeded_trajectory(agent: Agent, env: Task, *spaces: Space) -> Trajectory:
    seeds = itertools.count()
    steps = (agent.rollout_in(env), min(agent.num_envs, _ENVS))
    spaces = spaces or (_seen_space(agent, env), action_space_for(agent, env))
    made = made_up_trajectory(
        env, spaces, steps, lambda *x: jnp.asarray(seeded(*x, seed=next(seeds)))
    )
    if not agent.normalize_returns:
        return made
    # With scales of 1, a probe could not tell whether a part uses them.
    return made.replace(reward_scale=made.reward_scale / 2, value_scale=made.value_scale * 3)


def _seen_space(agent: Agent, env: Task) -> Space:
    return jax.eval_shape(lambda: normalizer_for(agent, env)).space


def _critic_probe(agent: Agent, env: Task) -> Probe:
    def outputs(critic: Any, params: Tree) -> dict[str, Any]:
        trajectory = _seeded_trajectory(agent, env)
        prediction = critic.predict(params, agent.network, trajectory, None)
        assessment = critic.assess(prediction, trajectory, 0.9, 0.7)
        return {
            "predictions": prediction,
            "targets": assessment,
            "losses": critic.loss(prediction, assessment[0]),
            "refreshed parameters": [
                leaf.sum() for leaf in jax.tree.leaves(critic.refresh(params))
            ],
        }

    critic = agent.critic.for_agent(agent.baseline, agent.episodic)
    shapes = _shapes(lambda key: critic.init(key, agent.network, _seeded_trajectory(agent, env)))
    return Probe(outputs, critic, seeded_like(shapes))


def _actor_loss_probe(agent: Agent, env: Task) -> Probe:
    def outputs(own: Agent) -> dict[str, Any]:
        steps = _seeded_trajectory(agent, env)
        reward = steps.reward
        batch = Batch(
            **vars(steps),
            returns=reward + 1,
            advantage=1 - reward,
            weight=0 * reward + 1,
            value=reward,
        )

        def loss(output: Array, log_std: Array) -> Array:
            policy = distributions.of(steps.action_space, output, lambda *_: log_std)
            return averaged("actor_loss", own.actor_loss(policy, batch), batch)[0]

        output = jnp.asarray(2 * seeded(*reward.shape, env.action_space.size, seed=99))
        return {"gradients": jax.grad(loss, (0, 1))(output, jnp.float32(-0.1))}

    return Probe(outputs, Agent(actor_loss=agent.actor_loss))


def _reward_model_probe(agent: Agent, env: Task) -> Probe:
    def outputs(model: Any, env: Task) -> dict[str, Array]:
        trajectory = _seeded_trajectory(agent, env, env.observation_space, env.action_space)
        stats = model.init(jax.random.key(0, impl="philox4x32"), env, trajectory)
        return {"rewards": model.predict(model.updated(stats, trajectory), trajectory)}

    return Probe(outputs, agent.reward_model, env)


def _optimizer_probe(agent: Agent, env: Task) -> Probe:
    def outputs(params: Tree, grads: Tree) -> dict[str, Any]:
        optimizer = agent.optimizer(jnp.float32(0.1))

        def step(state: Any, grads: Tree) -> tuple[Any, Tree]:
            updates, new_state = optimizer.update(grads, state, params)
            return optax.tree.cast_like(new_state, state), updates

        return {"updates": jax.lax.scan(step, optimizer.init(params), grads)[1]}

    def layer(values: np.ndarray) -> Tree:
        return {"params": {"head": {"kernel": values, "bias": values[..., 0]}}}

    sizes = np.float32(10 ** (8 * seeded(_STEPS, 1, 1) - 6))
    return Probe(outputs, layer(seeded(3, 3)), layer(sizes * (seeded(_STEPS, 3, 3) - 0.5)))


def _schedule_probe(agent: Agent, env: Task) -> Probe:
    schedule: Any = agent.schedule
    steps = np.array([0, *np.geomspace(1, 2**40, 4095).round()], np.float32)
    # Without arcsinh, huge factors far in the future would hide a change in the others.
    return Probe(lambda steps: {"factors": jnp.arcsinh(jax.vmap(schedule)(steps) * 1.0)}, steps)


def _shapes(function: Callable[[Array], Any]) -> Any:
    with CodeVersion.fresh().active():
        return jax.eval_shape(lambda: function(jax.random.key(0, impl="philox4x32")))


_PROBES: dict[str, Callable[[Agent, Task], Probe]] = {
    "network": lambda agent, env: network_probe(agent.network, _seen_space(agent, env)),
    "critic": _critic_probe,
    "actor_loss": _actor_loss_probe,
    "reward_model": _reward_model_probe,
    "optimizer": _optimizer_probe,
    "schedule": _schedule_probe,
}
