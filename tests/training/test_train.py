import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import fiac_jax as fj
from fiac_jax.agents.learner import Info
from fiac_jax.training import placement, program
from fiac_jax.training.budget import Budget
from fiac_jax.training.metrics import measure
from tests.helpers import ALL_PRESETS, Counter, assert_close, random_mdp, run_python, tiny, train

SMALL = fj.make_env(random_mdp(0, time_limit=6)[0])


def weights(run, seed=0, **settings):
    return run.member(seed, **settings)[2].params


@pytest.mark.parametrize("preset", ALL_PRESETS)
def test_a_preset_learns_and_keeps_its_seeds_apart(preset, compilations):
    env, agent = fj.make_env("HazardGrid"), tiny(preset, gamma=0.9, critic_learning_rate=0.03)
    rate = 0.1 if preset is fj.one_step_ac else 2e-3
    run = train(agent.replace(learning_rate=rate), env, 48_000, seeds=4)
    assert fj.iqm(run.final())["iqm"] > 4
    probs = run.policy(2).probs(np.arange(9))
    exact = fj.evaluate_exact(env, probs, 0.9).discounted_return
    assert run.metrics["exact_return"].sel(seed=2)[-1] == pytest.approx(exact)

    compilations.clear()
    noisy = fj.make_env(env, reward_noise=0.5)
    grid = {"learning_rate": [rate, 3e38]}
    short = train(agent, noisy, 160, seeds=[5, 1], grid=grid, log_points=5)
    other_batch = train(agent.replace(learning_rate=rate), noisy, 160, seeds=4, log_points=1)
    assert not compilations
    assert_close(weights(short, 1, learning_rate=rate), weights(other_batch, 1))
    assert not short.metrics["diverged"][0].any()


def test_train_equals_a_loop_over_the_pure_layer():
    agent = tiny(fj.fiac, window=2)
    state = fj.init(agent, SMALL, jax.random.key(3))
    infos = []
    for _ in range(4):
        state, info = fj.update(agent, SMALL, state)
        infos.append(info)
    run, total = (
        train(agent, SMALL, 64, seeds=[0, 1, 2, 3, 4], log_points=1),
        Info(*np.sum(infos, 0)),
    )
    assert_close(weights(run, 3), state.model.params)
    logged = run.metrics.sel(seed=3, step=64)
    assert logged["episode_return"] == pytest.approx(total.episode_return / total.episodes, 1e-4)
    assert logged["critic_loss"] == pytest.approx(total.critic_loss / 64, 1e-4)
    assert logged["grad_norm"] == pytest.approx(total.grad_norm / 4, 1e-4)


def test_episodes_are_logged_when_they_end_and_free_of_noise():
    agent = tiny(fj.a2c, rollout=3, num_envs=1, gamma=0.5, normalize_obs=True)
    metrics = train(agent, fj.make_env(Counter(), reward_noise=5.0), 23, log_points=100).metrics
    assert metrics["step"].values.tolist() == [3, 6, 9, 12, 15, 18, 21]
    ended = np.array([np.nan, np.nan, 1, np.nan, 1, np.nan, 1])
    for name, value in (
        ("episode_return", 7),
        ("episode_length", 7),
        ("discounted_return", 2 - 0.5**6),
    ):
        np.testing.assert_allclose(metrics[name], [value * ended] * 2)
    assert (metrics["live_steps"] == metrics["step"]).all()

    # The environment observes its own counter, so the normaliser's mean tells how far it got.
    run = train(agent, fj.make_env(Counter(), length=10**6), 1000)
    assert run.metrics["step"][-1] == 999 == 2 * run.member(0)[2].view.mean.round(2) + 1


def test_the_number_of_log_points_does_not_change_the_weights():
    few, many = (train(fj.one_step_ac(), SMALL, 500, log_points=n) for n in (1, 37))
    jax.tree.map(np.testing.assert_array_equal, weights(few), weights(many))


def test_a_diverged_seed_is_flagged_at_its_step_and_leaves_the_others_alone():
    class Cursed(Counter):
        def step_env(self, key, state, action, params):
            obs, state, _, *rest = super().step_env(key, state, action, params)
            return obs, state, jnp.where(jax.random.uniform(key) < params.pay, jnp.nan, 1.0), *rest

    env = fj.make_env(Cursed())
    run = train(tiny(fj.a2c), env, 320, seeds=8, grid={"pay": [0.0, 0.004]}, log_points=10)
    sound, cursed = run.metrics.sel(pay=0, drop=True), run.metrics.sel(pay=0.004, drop=True)
    lost = cursed["diverged"][:, -1]
    assert (
        0 < lost.sum() < 8
        and cursed["diverged"].sum("step").max() > cursed["diverged"].sum("step").where(lost).min()
    )
    kept = ~cursed["diverged"]
    xr.testing.assert_equal(cursed.where(kept), sound.where(kept))
    assert fj.iqm(run.final("episode_return"))["diverged"].values.tolist() == [0, lost.sum()]
    legend = fj.plot_curves(run).legends[0].texts
    assert f"{int(lost.sum())} of 8 seeds diverged" in legend[1].get_text()


def test_a_grid_equals_separate_runs_and_compiles_once_for_each_shape(compilations):
    grid = {"reward_noise": [0.0, 2.0], "rollout": [3, 2], "learning_rate": [0.5, 0.01]}
    agent = fj.one_step_ac(critic_learning_rate=None)
    run = train(agent, SMALL, 101, seeds=3, grid=grid)
    assert len(compilations) == 4
    assert run.metrics["entropy"].dims == (*grid, "seed", "step")
    assert run.metrics["live_steps"][0, :, 0, 0, -1].values.tolist() == [99, 100]
    alone = fj.one_step_ac(rollout=2, learning_rate=0.5, critic_learning_rate=0.5)
    alone = train(alone, fj.make_env(SMALL, reward_noise=2.0), 101, seeds=[2])
    point = {"reward_noise": 2.0, "rollout": 2, "learning_rate": 0.5}
    assert_close(weights(run, 2, **point), weights(alone, 2))
    assert run.final().sel(seed=2, **point) == pytest.approx(alone.final().item(), 1e-4)
    scores = fj.iqm(run.final())["iqm"]
    assert scores.sel(run.best()) == scores.max()
    losses = fj.iqm(run.final("critic_loss"))["iqm"]
    assert losses.sel(run.best("critic_loss")) == losses.min()
    with pytest.raises(fj.InputError, match="say which reward_noise"):
        run.policy(0)


def test_a_grid_over_tables_and_over_the_entropy_bonus():
    env = fj.make_env("FrozenLake-v1")
    run = train(fj.one_step_ac(), env, 8, grid={"success_rate": [0.5, 0.9], "entropy": [0, 0.1]})
    assert run.metrics["policy_entropy"].sel(entropy=0.1).notnull().all()
    probs = run.policy(0, success_rate=0.9, entropy=0).probs(np.arange(16))
    exact = fj.evaluate_exact(fj.make_env(env, success_rate=0.9), probs, 0.9).discounted_return
    assert run.metrics["exact_return"][1, 0, 0, -1] == pytest.approx(exact)


def test_the_callback_gets_every_log_point_and_a_log_file_gets_plain_lines(capsys):
    seen = []
    run = train(fj.one_step_ac(), SMALL, 500, callback=seen.append, progress=True)
    xr.testing.assert_equal(xr.concat(seen, "step").transpose("seed", "step"), run.metrics)
    printed = capsys.readouterr()
    assert not printed.out and "\x1b" not in printed.err and "500 of 500 steps" in printed.err


def test_any_optimiser_fits():
    def only_decay(rate):
        decay = optax.add_decayed_weights(1.0)
        return optax.chain(optax.scale_by_adam(), optax.set_to_zero(), decay, optax.scale(-rate))

    agent = tiny(fj.ppo, optimizer=only_decay, learning_rate=0.01)
    first, third = (weights(train(agent, SMALL, 16 * updates)) for updates in (1, 3))
    assert_close(third, optax.tree.scale(0.99 ** (2 * 16), first))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 255}, "less than one update"),
        ({"steps": 1000.5}, "whole number"),
        ({"seeds": 0}, "seeds"),
        ({"seeds": [1, 1]}, "repeats 1"),
        ({"seeds": [-1]}, "a seed"),
        ({"seeds": []}, "empty"),
        ({"log_points": 0}, "log_points"),
        ({"grid": {"lam": []}}, "empty"),
        ({"grid": {"lam": 0.5}}, "list of values"),
        ({"grid": {"gamma": [0.5, 1.5]}}, "gamma"),
        ({"grid": {"learning_rat": [0.1]}}, "learning_rate"),
        ({"grid": {"window": [3]}}, "unknown setting of a2c"),
        ({"agent": fj.a2c(optimizer=lambda: optax.adam(0.1))}, "optimizer must map"),
        ({"agent": fj.a2c(schedule=optax.linear_schedule)}, "schedule must map"),
        ({"agent": fj.one_step_ac(), "grid": {"lam": [0, 1]}}, "no effect"),
        ({"callback": 3}, "callback"),
        ({"agent": fj.a2c}, "brackets"),
        ({"env": "HazardGrid"}, "make_env"),
        ({"seeds": 9_000_000}, r"needs about [\d,.]+ GB"),
        ({"agent": fj.fiac(rollout=10**6, num_envs=1000), "steps": 1e9}, r"needs about [\d,.]+ GB"),
    ],
)
def test_bad_requests_are_refused_before_anything_compiles(options, message, compilations):
    with pytest.raises(fj.InputError, match=message):
        fj.train(**{"agent": fj.a2c(), "env": SMALL, "steps": 1000} | options)
    assert not compilations


def test_tallies_and_log_points_stay_right_past_32_bits():
    assert Budget.of(2**40, 4, 3).marks_after(0, 3) == [2**38, 2**39, 3 * 2**38, 2**40]
    agent, tally = fj.one_step_ac(), program.empty_tally(1)[0]
    tally[0] = 2**32
    member, state = program.Member(agent, {}, 0), fj.init(agent, SMALL, jax.random.key(0))
    _, report = jax.jit(program.advance)(program.plan(SMALL, [5]), member, tally, state)
    assert measure(np.array(report.tally)[:1], np.array([True]), None, 5)["live_steps"] == 2**32 + 5


def test_an_accelerator_takes_all_members_that_fit_in_one_block(monkeypatch):
    monkeypatch.setattr(placement, "on_cpu", lambda: False)
    monkeypatch.setattr(placement, "_device_bytes", lambda: 10**9)
    size = placement.Footprint(state=10**5, working=4 * 10**5)
    fits, too_many = placement.layout(1024, size, 1), placement.layout(5000, size, 1)
    assert (len(placement.lanes()), fits.members.shape, fits.resident) == (1, (1, 1024), True)
    assert (too_many.members.shape, too_many.resident) == ((3, 1667), False)


PEAK_MEMORY = """
    import resource, sys, fiac_jax as fj
    agent, env = getattr(fj, sys.argv[1])(), fj.make_env("FrozenLake8x8-v1")
    fj.train(agent, env, int(sys.argv[2]), int(sys.argv[3]), progress=False)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.slow
def test_memory_does_not_grow_with_the_steps():
    short, long = (int(run_python(PEAK_MEMORY, "a2c", steps, 8)) for steps in (50_000, 500_000))
    assert long < 1.1 * short
