"""Other libraries' PPO, set to do the same work as ours, with their evaluation off."""

import gymnax
import jax
import jax.numpy as jnp
from gymnax.environments import spaces
from jax.sharding import Mesh, PartitionSpec

import fiac_jax as fj
from benchmarks.direct_fiac import Lake
from fiac_jax.algorithms.presets import IN_TASK_UNITS


def plain_ppo(**settings):
    """Our PPO as the peers have it: no normalisers, and one rate for actor and critic."""
    shared = {"num_envs": 4, "critic_rate_ratio": 1, "max_grad_norm": 0.5}
    return fj.ppo(**IN_TASK_UNITS | shared | settings)


class OneHotLake(Lake):
    default_params = gymnax.EnvParams(max_steps_in_episode=200)

    def reset(self, key, params=None):
        cell, state = super().reset(key)
        return jax.nn.one_hot(cell, self.num_states), state

    def step(self, key, state, action, params=None):
        cell, *rest = super().step(key, state, action)
        return jax.nn.one_hot(cell, self.num_states), *rest

    def action_space(self, params):
        return spaces.Discrete(self.num_actions)

    def observation_space(self, params):
        return spaces.Box(0, 1, (self.num_states,))


class FiveValues:
    """rejax expects the single `done` of older gymnax releases."""

    def __init__(self, env):
        self.default_params, self.reset = env.default_params, env.reset
        self.action_space, self.observation_space = env.action_space, env.observation_space
        self._step = env.step

    def step(self, key, state, action, params):
        obs, state, reward, terminated, truncated, info = self._step(key, state, action, params)
        return obs, state, reward, terminated | truncated, info

    def __deepcopy__(self, memo):
        return self


def rejax_ppo(task, agent, steps):
    """rejax's PPO with the settings of `agent`. `steps` must be a whole number of updates."""
    import rejax

    assert steps % (agent.num_envs * agent.rollout) == 0
    ppo = rejax.PPO.create(
        env=FiveValues(OneHotLake() if task == "FrozenLake8x8-v1" else gymnax.make(task)[0]),
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": agent.network.widths},
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
        num_envs=agent.num_envs,
        num_steps=agent.rollout,
        num_epochs=agent.epochs,
        num_minibatches=agent.minibatches,
        clip_eps=agent.actor_loss.clip,
        learning_rate=agent.learning_rate,
        gamma=agent.gamma,
        gae_lambda=agent.lam,
        ent_coef=agent.entropy,
        max_grad_norm=agent.max_grad_norm,
    )
    return ppo.replace(eval_callback=lambda *_: jnp.zeros(()))


def rejax_train(task, agent, steps, sharded=False):
    """`jit(vmap(train))` from keys to each seed's networks and count of steps."""
    ppo = rejax_ppo(task, agent, steps)

    def train(key):
        state, _ = ppo.train(key)
        return state.actor_ts.params, state.critic_ts.params, state.global_step

    if not sharded:
        return jax.jit(jax.vmap(train))
    mesh, by_seed = Mesh(jax.devices(), "seeds"), PartitionSpec("seeds")
    return jax.jit(
        jax.shard_map(
            jax.vmap(train), mesh=mesh, in_specs=by_seed, out_specs=by_seed, check_vma=False
        )
    )


def ajax_train(task, agent, steps):
    """What ajax-rl's `train` runs, compiled once, from keys to each seed's state and steps."""
    from ajax import PPO

    layers = tuple(part for width in agent.network.widths for part in (str(width), "tanh"))
    ppo = PPO(
        task,
        n_envs=agent.num_envs,
        n_steps=agent.rollout,
        n_epochs=agent.epochs,
        num_minibatches=agent.minibatches,
        actor_architecture=layers,
        critic_architecture=layers,
        actor_learning_rate=agent.learning_rate,
        critic_learning_rate=agent.learning_rate,
        ent_coef=agent.entropy,
    )
    train = ppo.get_make_train()(
        env_args=ppo.env_args,
        actor_optimizer_args=ppo.actor_optimizer_args,
        critic_optimizer_args=ppo.critic_optimizer_args,
        network_args=ppo.network_args,
        agent_config=ppo.agent_config,
        total_timesteps=steps,
        num_episode_test=1,
        run_ids=[],
        logging_config=None,
    )

    def train_all(keys):
        state, _ = jax.vmap(train)(jax.random.key_data(keys), jnp.arange(len(keys)))
        return state.actor_state.params, state.critic_state.params, state.collector_state.timestep

    return jax.jit(train_all)
