"""The algorithms as step-by-step loops that share nothing with the library but its parameters."""

import jax
import jax.numpy as jnp
import numpy as np

import fiac_jax as fj


def linear(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def mlp(params, x):
    torso = params["torso"]
    for i in range(sum(name.startswith("Dense") for name in torso)):
        x = linear(torso[f"Dense_{i}"], x)
        if norm := torso.get(f"LayerNorm_{i}"):
            x = (x - x.mean()) / jnp.sqrt(x.var() + 1e-6) * norm["scale"] + norm["bias"]
        x = jnp.tanh(x)
    return linear(params["head"], x)


def of_state(params, obs):
    return mlp(params, params["embedding"]["embedding"][obs] if "embedding" in params else obs)


def gru(params, memory, obs):
    """One step of `GRU` with an encoder of one layer: the new memory, and the output."""
    cell, size = params["torso"], len(memory)
    x = jnp.tanh(linear(cell["encoder"]["Dense_0"], params["embedding"]["embedding"][obs]))
    x, h = linear(cell["from_input"], x), linear(cell["from_memory"], memory)
    reset, keep = jax.nn.sigmoid(x + h)[: 2 * size].reshape(2, size)
    memory = keep * memory + (1 - keep) * jnp.tanh(x[2 * size :] + reset * h[2 * size :])
    y = linear(cell["to_output"], memory)
    y = (y - y.mean()) / jnp.sqrt(y.var() + 1e-6) * cell["norm"]["scale"] + cell["norm"]["bias"]
    return memory, jnp.maximum(y, 0)


def logits(actor, obs):
    return of_state(actor["params"] | actor["params"]["output"], obs)


def steps_of(trajectory, n):
    """One environment's steps as dicts of plain numbers."""
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "time")
    columns = {name: np.asarray(getattr(trajectory, name))[:, n] for name in names}
    return [{name: x[t] for name, x in columns.items()} for t in range(len(columns["obs"]))]


def rest_of_episode(steps, t):
    ends = [j for j in range(t, len(steps)) if steps[j]["terminated"] or steps[j]["truncated"]]
    return steps[t : ends[0] + 1 if ends else None]


def future_value(params, feature, rest, episodic):
    """F for the first of `rest`, the steps from t to where its episode or the rollout stops."""

    def state(obs):
        return params["states"]["embedding"][obs] if "states" in params else obs

    action, now, last = params["actions"]["embedding"], rest[0], rest[-1]
    inputs = [state(now["obs"]), action[now["action"]]]
    if isinstance(feature, fj.FinalReward):
        known = (last["terminated"] or episodic) and not (feature.hide_first and now["time"] == 0)
        inputs.append(np.float32([last["reward"] * known, known]))
    elif isinstance(feature, fj.Window):
        if feature.rewards is not None:
            inputs.append(now["reward"][None])
        reaches = (feature.states or 0, feature.actions or 0, feature.rewards or 0)
        for k in range(max(reaches)):
            if k >= len(rest):
                inputs.append(params["window"]["absent"][0 if last["terminated"] else 1])
                continue
            goes_on = k + 1 < len(rest)
            after = rest[k + goes_on]
            parts = (
                state(rest[k]["next_obs"]),
                action[after["action"]] * goes_on,
                after["reward"][None] * goes_on,
            )
            ended = rest[k]["terminated"]
            entry = [np.float32([ended, not goes_on and not ended])]
            entry += [
                part * (k < reach) for part, reach in zip(parts, reaches, strict=True) if reach
            ]
            inputs.append(jnp.tanh(linear(params["window"]["shared"], jnp.concatenate(entry))))
    elif feature is not None:
        inputs.append(np.float32([sum(step["reward"] for step in rest)]))
    return mlp(params, jnp.concatenate(inputs))[0]


def reward_to_go(trajectory):
    """A user's feature, which `future_value` computes for itself."""

    def backward(total, step):
        total = step[0] + jnp.where(step[1], 0, total)
        return total, total

    steps = (trajectory.reward, trajectory.stops)
    return jax.lax.scan(backward, 0 * trajectory.reward[0], steps, reverse=True)[1]


def actor_objective(actor, step, weight, entropy):
    log_probs = jax.nn.log_softmax(logits(actor, step["obs"]))
    return weight * log_probs[step["action"]] - entropy * (jnp.exp(log_probs) * log_probs).sum()


def add(total, gradient, factor):
    return jax.tree.map(lambda x, g: x + factor * g, total, gradient)


def algorithm_one(agent, params, trajectory):
    """The paper's Algorithm 1, returning gradients for descent, with three changes.

    The critic's loss carries ½, steps after a termination are masked, and y_{T−1} = r_{T−1}.
    """
    steps = steps_of(trajectory, 0)
    horizon, live = len(steps), len(rest_of_episode(steps, 0))

    def f(critic, t):
        return future_value(critic["future"]["params"], agent.critic.feature, steps[t:live], True)

    g_actor, g_critic = jax.tree.map(jnp.zeros_like, params)
    y = 0.0
    for t in reversed(range(live)):
        if steps[t]["terminated"] or t == horizon - 1:
            y = steps[t]["reward"]
        else:
            onward = (1 - agent.lam) * f(params.critic, t + 1) + agent.lam * y
            y = steps[t]["reward"] + agent.gamma * onward
        f_t, slope = jax.value_and_grad(f)(params.critic, t)
        g_critic = add(g_critic, slope, (f_t - y) / horizon)
        ascent = jax.grad(actor_objective)(params.actor, steps[t], f_t, agent.entropy)
        g_actor = add(g_actor, ascent, -1 / horizon)
    return g_actor, g_critic


def streaming(agent, params, trajectory):
    """Both gradients, for descent, of any one-step preset in streaming mode."""
    has_future = isinstance(agent.critic, fj.FutureCritic)

    def v(critic, obs):
        return of_state((critic["value"] if has_future else critic)["params"], obs)[0]

    def f(critic, rest):
        return future_value(critic["future"]["params"], agent.critic.feature, rest, False)

    def critic_loss(critic, rest, y):
        estimates = [v(critic, rest[0]["obs"]), *([f(critic, rest)] if has_future else [])]
        return sum(0.5 * (y - estimate) ** 2 for estimate in estimates)

    g_actor, g_critic = jax.tree.map(jnp.zeros_like, params)
    for n in range(agent.num_envs):
        steps, y = steps_of(trajectory, n), 0.0
        for t in reversed(range(agent.rollout)):
            step, rest = steps[t], rest_of_episode(steps, t)
            v_next = 0.0 if step["terminated"] else v(params.critic, step["next_obs"])
            one_step = step["reward"] + agent.gamma * v_next
            if len(rest) == 1:
                y = one_step
            else:
                estimate = f(params.critic, rest[1:]) if has_future else v_next
                y = step["reward"] + agent.gamma * ((1 - agent.lam) * estimate + agent.lam * y)
            weight = (
                f(params.critic, rest) if has_future else one_step if agent.critic.one_step else y
            )
            weight -= agent.baseline * v(params.critic, step["obs"])
            weight *= agent.gamma ** (int(step["time"]) * agent.discount_weighting)
            size = agent.rollout * agent.num_envs
            g_critic = add(g_critic, jax.grad(critic_loss)(params.critic, rest, y), 1 / size)
            ascent = jax.grad(actor_objective)(params.actor, step, weight, agent.entropy)
            g_actor = add(g_actor, ascent, -1 / size)
    return g_actor, g_critic
