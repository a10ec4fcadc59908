import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import fiac_jax as fj
from fiac_jax.training import machine, placement, program
from fiac_jax.training.log_points import Budget
from tests.helpers import (
    ALL_PRESETS,
    Corridor,
    Counter,
    assert_close,
    random_mdp,
    run_python,
    tiny,
    train,
)

SMALL = fj.make_env(random_mdp(0, time_limit=6)[0])
LAKE = fj.make_env("FrozenLake-v1", is_slippery=False)


def weights(run, seed=0, **settings):
    return run.member(seed, **settings)[2].params


@pytest.mark.parametrize("preset", ALL_PRESETS)
def test_a_preset_keeps_its_seeds_apart_and_compiles_once(preset, compilations):
    env, agent, rate = fj.make_env("HazardGrid"), tiny(preset, gamma=0.9), 2e-3
    run = train(agent.replace(learning_rate=rate), env, 1600, seeds=4)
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
        jax.tree.map(lambda *x: np.sum(x), *infos),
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
    assert run.metrics["step"][-1] == 999 == 2 * run.member(0)[2].normalizer.mean.round(2) + 1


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

    agent = tiny(fj.ppo, optimizer=only_decay, critic_rate_ratio=1, learning_rate=0.01)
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
        ({"grid": {"score_gamma": [0.5, 0.9]}}, "could not be compared"),
        ({"grid": {"seed": [1, 2]}}, "env.seed"),
        ({"grid": {"ent_coef": [0.1]}}, "did you mean entropy"),
        ({"env": LAKE, "grid": {"success_rate": [0.3, 0.9]}}, "success_rate has no effect"),
        ({"checkpoint": "gs://bucket/run"}, "not the URL"),
        ({"steps": 10**14, "log_points": 10**11}, r"needs about [\d,.]+ GB"),
        ({"seeds": 9_000_000}, r"needs about [\d,.]+ GB"),
        ({"agent": fj.fiac(rollout=10**6, num_envs=1000), "steps": 1e9}, r"needs about [\d,.]+ GB"),
    ],
)
def test_bad_requests_are_refused_before_anything_compiles(options, message, compilations):
    with pytest.raises(fj.InputError, match=message):
        fj.train(**{"agent": fj.a2c(), "env": SMALL, "steps": 1000} | options)
    assert not compilations


def test_sums_and_log_points_stay_right_past_32_bits():
    assert Budget.of(2**40, 4, 3).marks_after(0, 3) == [2**38, 2**39, 3 * 2**38, 2**40]
    agent, totals = fj.one_step_ac(), np.zeros((2, 13), np.float32)
    totals[0] = 2**32
    member, state = program.Member(agent, {}, 0), fj.init(agent, SMALL, jax.random.key(0))
    plan = program.Plan(SMALL, np.array([5]), np.array([True]), 1)
    _, report = jax.jit(program.advance)(plan, member, totals, state)
    assert np.float64(report.totals[0]).sum(axis=0)[4] == 2**32 + 5  # The live steps.


def test_a_long_extension_widens_its_log_interval():
    marks = Budget(10**10, 25_600, 100).marks_after(25_600, 256)
    assert 900 < len(marks) <= 1001 and marks[-1] == 10**10
    assert Budget(10**10, 25_600, 100).marks_after(marks[7], 256) == marks[8:]


def test_every_discount_in_a_grid_is_scored_with_one():
    # With its own discount, a policy that has learned nothing at 0.99 would beat any at 0.5.
    env = fj.FiniteMDP(np.ones((1, 2, 1)), [[1.0, 2.0]], time_limit=5)
    agent = fj.one_step_ac(gamma=0.8)
    run = train(agent, env, 2000, grid={"gamma": [0.5, 0.99], "learning_rate": [0.0, 0.1]})
    untrained = run.final().sel(learning_rate=0)
    np.testing.assert_allclose(untrained, 1.5 / (1 - 0.8), rtol=1e-5)
    sampled = run.final("discounted_return").sel(learning_rate=0)
    np.testing.assert_allclose(sampled, 1.5 * (1 - 0.8**5) / (1 - 0.8), rtol=0.05)
    assert run.best()["learning_rate"] == 0.1 and run.score_gamma == 0.8
    assert run.policy(0, gamma=0.5, learning_rate=0).evaluate()["discounted_return"].gamma == 0.8
    other = train(agent.replace(score_gamma=0.5), env, 2000)
    jax.tree.map(np.testing.assert_array_equal, weights(other), weights(train(agent, env, 2000)))


def test_the_final_score_pools_episodes_however_they_fall_between_log_points():
    class Lottery(Corridor):
        time_limit = 100

        def step(self, key, state, action):
            return jnp.int32(1), 1.0, (state == 0) & (jax.random.uniform(key) < 0.9), {}

    coarse, fine = (train(fj.one_step_ac(), Lottery(), 40_000, log_points=n) for n in (20, 400))
    # At 20 log points, the last interval is the last 5%.
    np.testing.assert_allclose(fine.final(), coarse.metrics["episode_return"][:, -1])
    np.testing.assert_allclose(coarse.final(), fine.final())
    xr.testing.assert_equal(*(run.metrics["episodes"].sum("step") for run in (coarse, fine)))
    assert (fine.metrics["episode_return"][:, -20:].mean("step") > 1.5 * fine.final()).all()


def test_a_large_mdp_is_solved_at_fewer_log_points(monkeypatch):
    always = train(fj.one_step_ac(), "FrozenLake8x8-v1", 50, log_points=10).metrics["exact_return"]
    monkeypatch.setattr(program, "_ALWAYS_SOLVED", 10)
    agent = fj.one_step_ac(rollout=1)  # A new program, so that the new limit is traced.
    some = (
        train(agent, "FrozenLake8x8-v1", 50, log_points=10).metrics["exact_return"].dropna("step")
    )
    assert some["step"].values.tolist() == [20, 35, 50]
    xr.testing.assert_allclose(some, always.sel(step=some["step"]))


def test_the_limits_of_a_container_and_of_slurm_are_obeyed(monkeypatch, tmp_path):
    (job := tmp_path / "slice" / "job").mkdir(parents=True)
    (tmp_path / "own").write_text("0::/slice/job\n")
    (job / "memory.max").write_text("max\n")
    (job / "cpu.max").write_text("50000 100000\n")
    (job.parent / "memory.max").write_text("300000000\n")
    (job.parent / "memory.stat").write_text("anon 100000000\nfile 150000000\n")
    with monkeypatch.context() as patch:
        patch.setattr(machine, "_CGROUPS", tmp_path)
        patch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
        assert (machine.cores(), machine.free_bytes()) == (1, 200_000_000)
        with pytest.raises(fj.InputError, match=r"0\.20 GB is free"):
            train(fj.one_step_ac(), "Taxi-v4", 100, seeds=2048)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    assert machine.cores() == 1 and machine.free_bytes() < 100 * 2**20


def test_one_seed_is_not_charged_for_every_core(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 128)
    monkeypatch.setattr(machine, "free_bytes", lambda: 10**10)
    size = placement.Footprint(state=10**6, working=10**9)
    placement.check_fits([size], [1])
    with pytest.raises(fj.InputError, match="needs about 128"):
        placement.check_fits([size], [128])


def test_an_accelerator_takes_all_members_that_fit_in_one_block(monkeypatch):
    monkeypatch.setattr(placement, "on_cpu", lambda: False)
    monkeypatch.setattr(placement, "_device_bytes", lambda: 10**9)
    size = placement.Footprint(state=10**5, working=4 * 10**5)
    fits, too_many = placement.layout(1024, size, 1), placement.layout(5000, size, 1)
    assert (len(placement.threads()), fits.members.shape, fits.resident) == (1, (1, 1024), True)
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


def test_jaxs_default_generator_does_not_matter():
    code = """
        import fiac_jax as fj
        agent = fj.a2c(network=fj.MLP((4,)), rollout=8)
        run = fj.train(agent, fj.make_env("CartPole-v1"), 64, progress=False)
        print(run.final("entropy").item(), run.policy().evaluate()["episode_return"].sum().item())
    """
    assert run_python(code, JAX_DEFAULT_PRNG_IMPL="rbg") == run_python(code)
