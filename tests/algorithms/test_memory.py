"""Recurrent networks, against a loop that takes one step of one environment at a time."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fiac_jax as fj
from fiac_jax.algorithms.minibatches import minibatches
from fiac_jax.algorithms.update import gradients, policy_on
from fiac_jax.networks.network import initial_memory
from tests import plain
from tests.helpers import (
    KEY,
    Corridor,
    Signs,
    assert_close,
    collect,
    learn,
    random_mdp,
    random_params,
    shaken,
    shaken_state,
    tiny,
    train,
    trajectory_with,
)

GRU = fj.GRU(3, encoder=fj.MLP((4,)))
ENV = random_mdp(0, states=6, actions=3)[0]


def every_pattern_of_ends():
    """81 environments: each of four steps goes on, terminates, or meets the time limit."""
    ends = np.array(list(itertools.product(range(3), repeat=4))).T
    trajectory = trajectory_with(ends == 1, ends == 2)
    time = np.zeros((4, 81), np.int32)
    time[0] = np.arange(81) % 2  # Half of them carry on an episode from the rollout before.
    for t in range(3):
        time[t + 1] = np.where(ends[t] > 0, 0, time[t] + 1)
    following = np.where(trajectory.stops, trajectory.next_obs, np.roll(trajectory.obs, -1, 0))
    return trajectory.replace(time=jnp.asarray(time), next_obs=jnp.asarray(following))


def plain_loss(params, memory, step_of, gamma, lam, entropy):
    """The loss of one environment's four steps, for `a2c` or for `q_td_ac`."""
    has_q = "future" in params.critic
    v_params = (params.critic["value"] if has_q else params.critic)["params"]
    actor = params.actor["params"] | params.actor["params"]["output"]
    h_actor, (h_q, h_v) = memory.actor, memory.critic if has_q else (0, memory.critic)
    rows = []
    for t in range(4):
        step = jax.tree.map(lambda x, t=t: x[t], step_of)
        h_actor, h_q, h_v = (jnp.where(step["time"] == 0, 0, h) for h in (h_actor, h_q, h_v))
        h_actor, logits = plain.gru(actor, h_actor, step["obs"])
        h_v, v = plain.gru(v_params, h_v, step["obs"])
        _, next_v = plain.gru(v_params, h_v, step["next_obs"])
        row = step | {
            "log_probs": jax.nn.log_softmax(plain.linear(actor["head"], logits)),
            "v": plain.linear(v_params["head"], v)[0],
            "next_v": plain.linear(v_params["head"], next_v)[0],
        }
        if has_q:
            f = params.critic["future"]["params"]
            h_q, history = plain.gru(f, h_q, step["obs"])
            joined = jnp.concatenate([history, f["actions"]["embedding"][step["action"]]])
            row["q"] = plain.mlp(f | {"torso": f["joined"]}, joined)[0]
        rows.append(row)
    total, y = 0, 0
    for t, row in reversed(list(enumerate(rows))):
        onward = row["next_v"]
        if t < 3:
            estimate = rows[t + 1]["q" if has_q else "v"]
            onward = jnp.where(row["truncated"], onward, (1 - lam) * estimate + lam * y)
        y = jax.lax.stop_gradient(row["reward"] + gamma * jnp.where(row["terminated"], 0, onward))
        advantage = jax.lax.stop_gradient(row.get("q", y) - row["v"])
        total += sum(0.5 * (y - row[name]) ** 2 for name in row.keys() & {"v", "q"})
        total -= advantage * row["log_probs"][row["action"]]
        total += entropy * (jnp.exp(row["log_probs"]) * row["log_probs"]).sum()
    return total / 4, (h_q, h_v) if has_q else h_v


@pytest.mark.parametrize("preset", [fj.a2c, fj.q_td_ac])
def test_gradients_equal_a_step_by_step_loop_for_every_pattern_of_ends(preset):
    agent = preset(network=GRU, gamma=0.9, lam=0.6, entropy=0.1, num_envs=81, rollout=4)
    trajectory, params = every_pattern_of_ends(), random_params(agent, ENV)
    shapes = jax.eval_shape(fj.init, agent, ENV, KEY).memory
    memory = shaken(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "time")
    steps = {name: getattr(trajectory, name) for name in names}

    def mean_loss(params):
        one = lambda memory, steps: plain_loss(params, memory, steps, 0.9, 0.6, 0.1)  # noqa: E731
        losses, last = jax.vmap(one, (0, 1))(memory, steps)
        return losses.mean(), last

    found, (last, _) = jax.jit(gradients)(agent, params, trajectory, memory)
    assert_close((found, last), jax.jit(jax.grad(mean_loss, has_aux=True))(params))


@pytest.mark.parametrize("network", [GRU, nn.LSTMCell(3)], ids=["GRU", "LSTM"])
def test_a_cue_from_the_previous_episode_changes_nothing_in_this_one(network):
    agent, trajectory = fj.fiac(network=network, window=2), every_pattern_of_ends()
    params = random_params(agent, ENV)

    @jax.jit
    def outputs(trajectory):
        memory = initial_memory(network, ENV.observation_space, 81)
        policy = policy_on(agent, params.actor, trajectory, memory)
        return jnp.stack(
            [policy.entropy, *agent.critic.predict(params.critic, network, trajectory)[:3:2]]
        )

    other = trajectory.replace(obs=trajectory.obs.at[0].set((trajectory.obs[0] + 1) % 6))
    has_changed = np.array(outputs(trajectory) != outputs(other))
    in_first_episode = np.cumsum(np.array(trajectory.first.at[0].set(False)), axis=0) == 0
    np.testing.assert_array_equal(has_changed, [in_first_episode] * 3)


def test_memory_carries_across_rollouts_as_it_does_in_a_policy():
    agent, env = tiny(fj.a2c, network=GRU, rollout=3, learning_rate=0), fj.make_env(Corridor())
    state = shaken_state(agent, env)
    policy, seen = fj.Policy.of(agent, env, state.model), []
    for _ in range(5):
        state, trajectory, ended = collect(agent, env, state)
        state, _ = learn(agent, state, trajectory, ended)
        seen.append(trajectory)
    whole = jax.tree.map(lambda *x: jnp.concatenate(x), *seen)
    assert whole.first[1:, 0].any() and (whole.time[::3, 0] > 0).any()
    for t in range(15):
        memory = policy.start() if whole.first[t, 0] else memory  # noqa: F821
        assert_close(policy.probs(whole.obs[t, 0], memory), whole.distribution.probs[t, 0])
        _, memory = policy.step(KEY, whole.obs[t, 0], memory)
    at_once = agent.critic.predict(state.model.params.critic, GRU, whole)
    assert_close(state.memory.critic, at_once.memory)


def logs_the_ratio(distribution, batch):
    loss, _ = fj.PPOLoss()(distribution, batch)
    gap = jnp.abs(distribution.log_prob(batch.action) - batch.log_prob)
    return loss, {
        "gap": gap,
        "kl": batch.distribution.kl(distribution),
        "share": batch.weight.mean(),
    }


class LongerSigns(Signs):
    time_limit = 5

    def step(self, key, state, action):
        return self.reset(key), super().step(key, state, action)[1], False, {}


@pytest.mark.parametrize(
    "settings",
    [
        {"network": GRU, "num_envs": 4},
        {"network": fj.GRU(3, fj.CNN((2,), 3)), "num_envs": 3, "critic": fj.FutureCritic()},
        {"network": fj.MLP((4,))},
    ],
)
def test_ppos_ratio_starts_at_one_with_memory_masks_and_a_moving_normaliser(settings):
    # At a rate of zero, every minibatch is like the first.
    agent = tiny(fj.ppo, actor_loss=logs_the_ratio, learning_rate=0, **settings)
    env = fj.make_env(LongerSigns())
    state = shaken_state(agent, env)
    for _ in range(3):
        state, info = fj.update(agent, env, state)
        assert info.metrics["gap"] < 1e-5 and abs(info.metrics["kl"]) < 1e-5
        assert info.metrics["share"] == pytest.approx(1)
    assert fj.update(agent.replace(learning_rate=0.01), env, state)[1].metrics["gap"] > 1e-3


@pytest.mark.parametrize("num_envs", [8, 3, 2])
def test_minibatches_are_whole_sequences_and_use_each_step_once_an_epoch(num_envs):
    steps = trajectory_with(*np.zeros((2, 4, num_envs), bool))
    number = jnp.arange(4.0 * num_envs).reshape(4, num_envs)
    batch = fj.Batch(**vars(steps), returns=number, advantage=number, weight=0 * number + 1)
    order, minibatch = minibatches(KEY, batch, number[0], 2, 4, in_sequences=True)
    for epoch in order.reshape(2, 4, -1):
        chosen = [minibatch(indices) for indices in epoch]
        for part, memory in chosen:
            np.testing.assert_array_equal(part.returns, number[:, np.int32(memory)])
        used = np.concatenate([part.returns[part.weight > 0] for part, _ in chosen])
        assert sorted(used) == list(range(4 * num_envs))
        assert np.mean([x.mean(x.returns) for x, _ in chosen]) == pytest.approx(number.mean())


def test_a_run_with_memory_resumes_and_its_policy_is_saved(tmp_path):
    agent = tiny(fj.ppo, network=GRU, critic=fj.FutureCritic(), window=2, minibatches=2)
    whole = train(agent, "HazardGrid", 128)
    train(agent, "HazardGrid", 64, checkpoint=tmp_path / "run", log_points=2)
    resumed = train(agent, "HazardGrid", 128, checkpoint=tmp_path / "run", log_points=2)
    jax.tree.map(np.testing.assert_array_equal, resumed.member(1)[2], whole.member(1)[2])
    policy = fj.load_run(tmp_path / "run").policy(1)
    policy.save(tmp_path / "policy")
    loaded, cells = fj.load_policy(tmp_path / "policy"), np.arange(6).reshape(2, 3)
    assert_close(*(x.step(KEY, cells, x.start(2, 3)) for x in (policy, loaded)))
    assert np.isfinite(loaded.evaluate(episodes=3)["episode_return"]).all()
    assert whole.metric().name == "episode_return"
    for call, message in [
        (lambda: whole.metric("exact_return"), "has memory"),
        (lambda: policy.act(KEY, 0), "policy.step"),
        (lambda: policy.probs(0), r"policy.start\(\)"),
        (lambda: policy.step(KEY, [0, 1], policy.start(3)), "does not fit"),
        (lambda: train(fj.factored_fiac(network=GRU), "HazardGrid", 256), "reward_model"),
    ]:
        with pytest.raises(fj.InputError, match=message):
            call()


def test_a_critic_that_drops_its_memory_is_named():
    class Forgetful(fj.StateCritic):
        def predict(self, *arguments):
            return fj.Prediction(*super().predict(*arguments)[:2])

    with pytest.raises(fj.InputError, match=r"Prediction\.memory"):
        fj.init(fj.a2c(network=GRU, critic=Forgetful()), ENV, KEY)
