"""A user's own parts: what they can do, and that their code is read as it stands now."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct

import fiac_jax as fj
from fiac_jax.results import behaviour
from tests.helpers import (
    KEY,
    Corridor,
    Counter,
    assert_close,
    collect,
    random_mdp,
    tiny,
    train,
)
from tests.results.released_jobs import Walk

GLOBALS = {}


@pytest.fixture(autouse=True)
def fresh_globals():
    GLOBALS.update(pay=1.0, rate=1.0, activation=nn.relu, sign=1.0)


class Torso(nn.Module):
    size: int = 4

    @nn.compact
    def __call__(self, x):
        return GLOBALS["activation"](nn.Dense(self.size)(x.reshape(len(x), -1)))


class KLPenalty(struct.PyTreeNode):
    beta: float = 1.0

    def __call__(self, distribution, batch):
        ratio = jnp.exp(distribution.log_prob(batch.action) - batch.log_prob)
        kl = batch.distribution.kl(distribution)
        return self.beta * kl - ratio * batch.advantage, {"kl": kl}


class Scaled(fj.StateCritic):
    factor: float = 1.0

    def loss(self, prediction, target):
        return self.factor * super().loss(prediction, target), {"factor_squared": self.factor**2}


def test_parts_log_their_own_metrics_and_their_fields_are_swept(tmp_path, compilations):
    agent = tiny(fj.ppo, actor_loss=KLPenalty(), critic=Scaled(), learning_rate=0.01)
    grid = {"beta": [0.0, 30.0], "factor": [0.0, 3.0]}
    run = train(agent, "HazardGrid", 320, seeds=3, grid=grid, checkpoint=tmp_path)
    assert sum("block" in x["fun_name"] for x in compilations) == 2
    kl = run.metrics["kl"].mean(["seed", "step", "factor"])
    assert 0 < kl.sel(beta=30) < 0.2 * kl.sel(beta=0)
    assert run.final("factor_squared").sel(seed=0, beta=0).values.tolist() == [0, 9]
    assert not run.final("critic_loss").sel(factor=0).any()
    assert fj.load_run(tmp_path, critic=Scaled()).metrics.identical(run.metrics)


def test_a_loss_of_ones_own_equals_the_built_in_one_as_a_mean_or_step_by_step():
    @dataclasses.dataclass
    class Mean:
        scale: float = 2.0

        def __call__(self, distribution, batch):
            return -self.scale * (batch.advantage * distribution.log_prob(batch.action)).mean(), {}

    def steps(distribution, batch):
        return -batch.advantage * distribution.log_prob(batch.action), {}

    env, agent = fj.make_env("HazardGrid"), tiny(fj.a2c, episodic=True, optimizer=optax.sgd)
    built_in, *own = (
        fj.update(x, env, fj.init(x, env, KEY))[0].model.params
        for x in (agent, agent.replace(actor_loss=steps), agent.replace(actor_loss=Mean(), scale=1))
    )
    assert_close(own, [built_in] * 2, 1e-6)


def test_a_name_that_a_part_and_the_environment_share_must_be_spelled_out():
    class Paid(fj.StateCritic):
        pay: float = 1.0

    agent, env = tiny(fj.a2c, critic=Paid()), fj.make_env(Counter())
    with pytest.raises(fj.InputError, match=r"say critic\.pay or env\.pay"):
        train(agent, env, 64, grid={"pay": [1.0, 2.0]})
    run = train(agent, env, 64, grid={"env.pay": [1.0, 2.0], "critic.pay": [5.0]})
    assert run.final().values.ravel().tolist() == [7, 7, 14, 14]
    assert run.member(0, **{"env.pay": 1.0})[0].critic.pay == 5


class Centred(nn.Module):
    def __call__(self, x):
        return x - x.mean(axis=0, keepdims=True)


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=True)(x)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": nn.RNN(nn.GRUCell(4))}, "one row of a batch changes"),
        ({"network": Centred()}, "one row of a batch changes"),
        ({"network": fj.GRU(4, encoder=Centred())}, "one row of a batch changes"),
        ({"network": Normed()}, "batch norm"),
        ({"actor_loss": lambda policy, batch: (policy.log_probs, {})}, "one for each step"),
        ({"actor_loss": lambda policy, batch: (policy.entropy, 3)}, "a dict"),
        ({"actor_loss": lambda policy, batch: (policy.entropy, {"entropy": 1.0})}, "rename"),
    ],
)
def test_a_part_that_would_be_misread_is_refused(settings, message):
    with pytest.raises(fj.InputError, match=message):
        train(fj.a2c(**settings), "HazardGrid", 256)


class Doubled:
    """A wrapper, so that gymnax's own jitted `step` is called."""

    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)

    def step(self, *arguments):
        obs, state, reward, *rest = self._env.step(*arguments)
        return obs, state, 2 * reward, *rest


class Paying(Counter):
    reward = 1.0

    def step_env(self, key, state, action, params):
        obs, state, _, *rest = super().step_env(key, state, action, params)
        return obs, state, self.reward * GLOBALS["pay"], *rest


def test_a_changed_environment_is_used_and_an_unchanged_one_is_not_recompiled(compilations):
    agent, inner = tiny(fj.a2c), Paying()
    wrapped = Doubled(inner)

    def score(env):
        return train(agent, env, 32, seeds=1, log_points=1).final().item()

    assert score(fj.make_env(wrapped)) == 14
    compilations.clear()
    assert score(env := fj.make_env(wrapped)) == 14 and not compilations
    inner.reward = 2.0
    assert score(fj.make_env(wrapped)) == 28
    GLOBALS["pay"] = 5.0
    assert score(env) == 140


def test_the_pure_layer_follows_a_changed_environment():
    inner, agent = Paying(), tiny(fj.a2c)
    env, returns = fj.make_env(Doubled(inner)), []
    for inner.reward in (1.0, 3.0):
        returns.append(fj.update(agent, env, fj.init(agent, env, KEY))[1].episode_return)
    assert returns == [28, 84]


def test_parts_with_long_reach_arrays_or_the_librarys_own_field_names_fit():
    class Embedding(Torso):
        embed: int = 3
        reads_parts = True

    @dataclasses.dataclass
    class Weighted:
        weights: np.ndarray

        def __call__(self, distribution, batch):
            return distribution.entropy * self.weights.sum(), {}

    def ahead(steps):
        return jnp.stack([jnp.pad(steps.reward[k:], ((0, k), (0, 0))) for k in range(20)], -1)

    agents = [
        fj.fiac(network=Embedding(), embed=5, feature=ahead, actor_loss=Weighted(np.ones(2)))
        for _ in range(2)
    ]
    assert (agents[0].critic.embed, agents[0].network.embed) == (5, 3)
    assert len(set(map(jax.tree.structure, agents))) == 2
    jax.eval_shape(lambda: fj.init(agents[0], fj.make_env("HazardGrid"), KEY))


def test_the_pure_layer_and_policies_follow_changed_globals():
    def schedule(steps):
        return GLOBALS["rate"]

    agent, env = tiny(fj.a2c, network=Torso(), schedule=schedule), fj.make_env("HazardGrid")

    def first_update():
        before = fj.init(agent, env, KEY)
        after = fj.update(agent, env, before)[0]
        moved = optax.tree.norm(optax.tree.sub(after.model.params, before.model.params))
        return moved, fj.Policy.of(agent, env, before.model).probs(0)

    moved, probs = first_update()
    GLOBALS.update(rate=0.0, activation=nn.tanh)
    unmoved, other = first_update()
    assert moved > 0 == unmoved and np.abs(probs - other).max() > 1e-4


class Maze(Corridor):
    """Its secret is too far away for any short episode."""

    observation_space, time_limit = fj.Box(shape=()), 1000

    def __init__(self):
        self.walls, self.names, self.bonus = np.zeros(1000), ["a"], {"coin": 1.0}

    def step(self, key, state, action):
        reward = jnp.asarray(self.walls)[state] + GLOBALS["pay"] * (state == 900)
        return state + action, reward + GLOBALS["sign"] * action, False, {}


def signed_loss(distribution, batch):
    return GLOBALS["sign"] * batch.advantage * distribution.log_prob(batch.action), {}


def late_decay(start, rate):
    return optax.sgd(lambda count: rate * (count < start))


def feature(trajectory):
    return trajectory.reward * GLOBALS["rate"]


def test_a_checkpoint_refuses_changed_code_and_data_and_takes_a_rewrite(tmp_path, monkeypatch):
    def job(env=None, steps=32, **changes):
        own = {"network": Torso(), "schedule": lambda s: 1 - s / 1e5, "feature": feature}
        own |= {"optimizer": functools.partial(late_decay, 999), "actor_loss": signed_loss}
        return train(tiny(fj.fiac, **own | changes), env or Maze(), steps, checkpoint=tmp_path)

    def maze(**attributes):
        vars(env := Maze()).update(attributes)
        return env

    job()
    for message, change, new_globals in [
        ("walls", {"env": maze(walls=np.eye(1000)[999])}, {}),
        ("names", {"env": maze(names=["b"])}, {}),
        ("bonus.coin was 1.0", {"env": maze(bonus={"coin": 2.0})}, {}),
        ("env has other constants", {}, {"pay": 3.0}),
        ("actor_loss gives other .* env gives other rewards", {}, {"sign": -1.0}),
        ("network gives other", {}, {"activation": nn.tanh}),
        ("critic gives other", {}, {"rate": 2.0}),
        ("optimizer has other constants", {"optimizer": functools.partial(late_decay, 9999)}, {}),
        ("schedule gives other", {"schedule": lambda s: 1 + s / 1e5}, {}),
        ("optimizer gives other", {"optimizer": lambda rate: optax.sgd(rate, 0.9)}, {}),
    ]:
        with monkeypatch.context() as patch, pytest.raises(fj.InputError, match=message):
            for name, value in new_globals.items():
                patch.setitem(GLOBALS, name, value)
            job(**change)

    def rewritten(steps):
        return -1e-5 * steps + 1

    class Rewritten(Maze):
        def step(self, key, state, action):
            state, reward, *rest = super().step(key, state, action)
            return state, reward * 8 / 8, *rest

    # Another release of JAX traces other programs for the same behaviour.
    monkeypatch.setattr(behaviour, "_tracer", lambda: "a later JAX")
    assert job(Rewritten(), 64, schedule=rewritten).metrics["step"][-1] == 64


def test_loading_refuses_parts_that_are_not_those_of_the_run(tmp_path):
    mdp, transitions, rewards = random_mdp(0)
    run = train(tiny(fj.a2c, network=Torso()), mdp, 32, checkpoint=tmp_path / "run")
    run.policy(0).save(tmp_path / "policy")
    other = fj.FiniteMDP(transitions, 2 * rewards, terminal=[4])
    with pytest.raises(fj.InputError, match=r"env\.source\.checksum"):
        fj.load_run(tmp_path / "run", env=other, network=Torso())
    assert fj.load_run(tmp_path / "run", env=mdp, network=Torso()).metrics.identical(run.metrics)
    GLOBALS["activation"] = nn.tanh
    with pytest.raises(fj.InputError, match="network gives other"):
        fj.load_run(tmp_path / "run", env=mdp, network=Torso())
    with pytest.raises(fj.InputError, match="network gives other"):
        fj.load_policy(tmp_path / "policy", network=Torso())


def test_frames_stay_bytes_and_a_minibatch_convolves_only_its_own():
    batches = []

    class Eye(nn.Module):
        @nn.compact
        def __call__(self, frames):
            batches.append(len(frames))
            return nn.Dense(20)(frames.reshape(len(frames), -1))

    agent = fj.ppo(critic=fj.FutureCritic(), network=Eye(), num_envs=4, rollout=32)
    env = fj.make_env(Walk())
    state = jax.eval_shape(fj.init, agent, env, KEY)
    batches.clear()
    jax.eval_shape(fj.update, agent, env, state)
    # Once the rollout has been assessed, the loss of a minibatch is traced.
    assert max(batches[-batches[::-1].index(128) :]) == 32
    first_layer = state.model.params.critic["future"]["params"]["joined"]["Dense_0"]["kernel"]
    assert len(first_layer) == 20 + 16 + 20 * 16
    trajectory = jax.eval_shape(collect, agent, env, state)[1]
    assert trajectory.obs.dtype == trajectory.next_obs.dtype == np.uint8
