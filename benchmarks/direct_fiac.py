"""FIAC written the usual way, as one `jit(vmap(train))`: the yardstick for the library's speed.

It is streaming, has no baseline, and uses the paper's networks. The rollout is a scan, and the
losses are batched over time. A separate V(s) supplies the bootstrap where collection stops.
"""

import flax.linen as nn
import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax

WINDOW, EMBED, WIDTH = 20, 32, 256
GAMMA, LAM, ENTROPY, RATE = 0.99, 0.9, 1e-3, 2.5e-4


class Lake:
    """Gymnasium's FrozenLake8x8-v1 with gymnax's six-value step."""

    num_actions, num_states = 4, 64

    def __init__(self):
        table = gymnasium.make("FrozenLake8x8-v1").unwrapped.P
        rows = np.array([[(table[s][a] * 3)[:3] for a in range(4)] for s in range(64)])
        self.successor, self.reward = jnp.int32(rows[..., 1]), jnp.float32(rows[..., 2])
        self.ends = jnp.bool_(rows[..., 3])

    def reset(self, key, params=None):
        return jnp.int32(0), (jnp.int32(0), jnp.int32(0))

    def step(self, key, state, action, params=None):
        cell, time = state
        taken = (cell, action, jnp.int32(3 * jax.random.uniform(key)))
        successor, terminated, truncated = self.successor[taken], self.ends[taken], time >= 199
        cell, time = (jnp.where(terminated | truncated, 0, x) for x in (successor, time + 1))
        info = {"final_observation": successor}
        return cell, (cell, time), self.reward[taken], terminated, truncated, info


def dense(width):
    return nn.Dense(width, kernel_init=nn.initializers.orthogonal())


def block(x, outputs):
    for _ in range(3):
        x = jnp.tanh(nn.LayerNorm()(dense(WIDTH)(x)))
    return dense(outputs)(x)


class OfState(nn.Module):
    states: int | None
    outputs: int

    @nn.compact
    def __call__(self, obs):
        return block(nn.Embed(self.states, EMBED)(obs) if self.states else obs, self.outputs)


class OfFuture(nn.Module):
    states: int | None
    actions: int

    @nn.compact
    def __call__(self, obs, action, next_obs, terminated, done):
        embed_state = nn.Embed(self.states, EMBED) if self.states else lambda x: x
        embed_action = nn.Embed(self.actions, EMBED)
        length = len(obs)
        ahead = jnp.arange(length)[:, None] + jnp.arange(WINDOW)
        step = jnp.minimum(ahead, length - 1)
        stopped_before = jnp.cumsum(done[step], axis=1) - done[step] > 0
        live = (ahead < length) & ~stopped_before
        ended = jnp.cumsum(terminated[step] & live, axis=1) > 0
        has_action = live & ~done[step] & (ahead + 1 < length)
        slots = jnp.concatenate(
            [
                embed_state(next_obs)[step] * live[..., None],
                embed_action(jnp.roll(action, -1))[step] * has_action[..., None],
                jnp.stack([live, ended], axis=-1),
            ],
            axis=-1,
        )
        window = jnp.tanh(dense(EMBED)(slots)).reshape(length, -1)
        return block(jnp.concatenate([embed_state(obs), embed_action(action), window], -1), 1)[:, 0]


def make(task, rollout, updates):
    """Return `train(keys)`, which runs `updates` updates for each key, from initialisation."""
    env = Lake() if task == "FrozenLake8x8-v1" else gymnax.make(task)[0]
    states = getattr(env, "num_states", None)
    actor, value = OfState(states, env.num_actions), OfState(states, 1)
    future = OfFuture(states, env.num_actions)
    optimizer = optax.adam(RATE)

    def init(key):
        keys = jax.random.split(key, 5)
        obs, env_state = env.reset(keys[0])
        flag, batch = jnp.zeros(1, bool), obs[None]
        params = {
            "actor": actor.init(keys[1], obs),
            "value": value.init(keys[2], obs),
            "future": future.init(keys[3], batch, jnp.int32(flag), batch, flag, flag),
        }
        return params, optimizer.init(params), obs, env_state, keys[4]

    def loss(params, obs, action, reward, next_obs, terminated, truncated):
        done = terminated | truncated
        stops = done.at[-1].set(True)
        f = future.apply(params["future"], obs, action, next_obs, terminated, done)
        v_next = value.apply(jax.lax.stop_gradient(params["value"]), next_obs)[:, 0]
        bootstrap = jnp.where(stops, v_next, jnp.roll(jax.lax.stop_gradient(f), -1))

        def backward(y, step):
            r, end, stop, following = step
            y = r + GAMMA * ~end * jnp.where(stop, following, (1 - LAM) * following + LAM * y)
            return y, y

        _, y = jax.lax.scan(backward, 0.0, (reward, terminated, stops, bootstrap), reverse=True)
        log_probs = jax.nn.log_softmax(actor.apply(params["actor"], obs))
        chosen = jnp.take_along_axis(log_probs, action[:, None], axis=1)[:, 0]
        entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
        critic = (y - f) ** 2 + (y - value.apply(params["value"], obs)[:, 0]) ** 2
        return jnp.mean(0.5 * critic - jax.lax.stop_gradient(f) * chosen - ENTROPY * entropy)

    def update(carry, _):
        params, opt_state, obs, env_state, key = carry

        def act(carry, keys):
            obs, env_state = carry
            action = jax.random.categorical(keys[0], actor.apply(params["actor"], obs))
            new_obs, env_state, reward, *ends, info = env.step(keys[1], env_state, action)
            return (new_obs, env_state), (obs, action, reward, info["final_observation"], *ends)

        key, rollout_key = jax.random.split(key)
        keys = jax.random.split(rollout_key, (rollout, 2))
        (obs, env_state), trajectory = jax.lax.scan(act, (obs, env_state), keys)
        steps, opt_state = optimizer.update(jax.grad(loss)(params, *trajectory), opt_state)
        carry = (optax.apply_updates(params, steps), opt_state, obs, env_state, key)
        return carry, trajectory[2].sum()

    def train(keys):
        run = jax.vmap(lambda carry: jax.lax.scan(update, carry, length=updates))
        (params, *_), rewards = run(jax.lax.map(init, keys))
        return params, rewards

    return jax.jit(train)
