import errno
import os
import random
import signal
import threading
import time
from unittest import mock

import jax
import numpy as np
import optax
import pytest
import xarray as xr
from orbax.checkpoint import v1 as ocp

import fiac_jax as fj
from fiac_jax.results import storage
from fiac_jax.training import checkpoints, loading
from tests.helpers import Counter, assert_close, run_python, start_python, tiny, train
from tests.plain import reward_to_go

GRID = {"learning_rate": [0.1, 0.3]}
JOB = {"agent": fj.one_step_ac(), "env": "HazardGrid", "steps": 400, "seeds": 3, "grid": GRID}


def assert_same(run, other):
    xr.testing.assert_identical(run.metrics, other.metrics)
    jax.tree.map(np.testing.assert_array_equal, *(jax.tree.leaves(x._models) for x in (run, other)))


def at_step(step, act):
    return lambda metrics: act() if metrics["step"] == step else None


def fail():
    raise RuntimeError("the callback failed")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "a run é"


def test_the_same_call_resumes_without_compiling(folder, compilations):
    whole = train(**JOB)
    with pytest.raises(RuntimeError):
        train(**JOB, checkpoint=folder, callback=at_step(200, fail))
    assert fj.load_run(folder).metrics["step"][-1] == 200
    compilations.clear()
    seen = []
    assert_same(train(**JOB, checkpoint=folder, callback=seen.append), whole)
    assert [int(x["step"]) for x in seen] == [300, 400] and not compilations
    assert_same(train(**JOB, checkpoint=folder, callback=lambda _: fail()), whole)
    assert_same(fj.load_run(folder), whole)
    assert len(loading.complete_saves(folder)) == 2


def test_more_steps_extend_at_the_saved_interval(folder):
    train(**JOB, checkpoint=folder)
    longer = JOB | {"steps": 600}
    assert_same(train(**longer, checkpoint=folder), train(**longer, log_points=6))
    steps = train(**JOB | {"steps": 750}, checkpoint=folder).metrics["step"]
    assert steps.values.tolist() == [100, 200, 300, 400, 500, 600, 700, 750]


def test_any_other_change_is_refused_by_name(folder):
    def scheduled(length):
        return fj.one_step_ac(schedule=optax.linear_schedule(1.0, 0.0, length))

    job = JOB | {"agent": scheduled(400)}
    saved = train(**job, checkpoint=folder)
    for change, message in [
        ({"agent": scheduled(400).replace(gamma=0.5)}, "gamma was 0.9 and is now 0.5"),
        ({"agent": scheduled(800)}, "schedule gives other factors"),
        ({"agent": fj.a2c(), "steps": 1000}, "agent was one_step_ac and is now a2c"),
        ({"env": fj.make_env("HazardGrid", reward_noise=1)}, "reward_noise"),
        ({"env": "FrozenLake-v1"}, "was HazardGrid"),
        ({"seeds": 4}, "seeds"),
        ({"grid": {"learning_rate": [0.1, 0.2]}}, "grid"),
        ({"steps": 300}, "can only grow"),
        ({"log_points": 5}, "log_points"),
    ]:
        with pytest.raises(fj.InputError, match=message):
            train(**job | change, checkpoint=folder)
    assert_same(fj.load_run(folder), saved)


@pytest.mark.parametrize(
    ("number", "stop"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_stops_between_log_points(folder, number, stop):
    job, handler = JOB | {"steps": 10**10, "log_points": 1}, signal.getsignal(number)

    def send_once_listening():
        while signal.getsignal(number) == handler:
            time.sleep(0.01)
        os.kill(os.getpid(), number)

    threading.Thread(target=send_once_listening, daemon=True).start()
    with pytest.raises(stop):
        train(**job, checkpoint=folder)
    assert 0 < loading.read_newest(folder)[0].settings["done"] < 10**10
    assert signal.getsignal(number) == handler


def test_a_stop_between_log_points_loses_nothing(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            checkpoints.Checkpoints, "__init__", signalled(checkpoints.Checkpoints.__init__)
        )
        with pytest.raises(SystemExit):
            train(**JOB, checkpoint=folder)
    assert loading.read_newest(folder)[0].settings["done"] == 1
    assert_same(train(**JOB, checkpoint=folder), train(**JOB))


def signalled(initialise):
    def wrapped(self, *arguments):
        initialise(self, *arguments)
        self._note_signal(signal.SIGTERM, None)

    return wrapped


def test_a_second_job_on_a_busy_folder_is_refused(folder):
    with pytest.raises(fj.InputError, match="another job"):
        train(**JOB, checkpoint=folder, callback=lambda _: train(**JOB, checkpoint=folder))


@pytest.mark.parametrize("damage", ["data", "settings", "missing"])
def test_a_damaged_newest_save_falls_back_and_says_so(folder, damage):
    whole = train(**JOB, checkpoint=folder)
    newest = loading.complete_saves(folder)[0]
    header = newest / "_CHECKPOINT_METADATA"
    if damage == "settings":
        header.write_text(header.read_text().replace('"done": 400', '"done": 401'))
    for path in newest.glob("**/d/*") if damage != "settings" else ():
        path.write_bytes(path.read_bytes()[::-1]) if damage == "data" else path.unlink()
    with pytest.warns(UserWarning, match="falling back"):
        assert_same(train(**JOB, checkpoint=folder), whole)
    assert_same(fj.load_run(folder), whole)


def test_an_unwritable_folder_is_found_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="cannot write checkpoints"):
        train(**JOB, checkpoint=tmp_path / "file" / "run", callback=lambda _: fail())


def test_a_full_disk_gives_a_clear_error_and_loses_no_save(folder):
    code = """
        import logging, resource, signal, sys, fiac_jax as fj
        job = (fj.one_step_ac(), fj.make_env("HazardGrid"))
        fj.train(*job, 400, 50, checkpoint=sys.argv[1], progress=False)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
        try:
            fj.train(*job, 800, 50, checkpoint=sys.argv[1], progress=False)
        except OSError as error:
            print(error, logging.root.handlers)
    """
    stdout, stderr = start_python(code, folder).communicate()
    assert "could not save" in stdout and stdout.endswith("File too large []\n")
    assert len(stderr.splitlines()) < 20  # On a busy machine, a late write may still complain.
    assert fj.load_run(folder).metrics["step"][-1] == 400 and not loading.unfinished_saves(folder)


def test_a_users_parts_are_passed_again_and_checked_by_shape(folder):
    class Torso(fj.MLP):
        pass

    agent = tiny(
        fj.fiac, network=Torso((4,)), feature=reward_to_go, optimizer=lambda x: optax.sgd(x)
    )
    run = train(agent, fj.make_env(Counter(), pay=2.0), 64, checkpoint=folder)
    own = {"network": Torso((4,)), "feature": reward_to_go, "env": Counter()}
    loaded = fj.load_run(folder, **own)
    assert_same(loaded, run)
    assert loaded.env.params.pay == 2
    for name in own:
        with pytest.raises(fj.InputError, match=f"pass it again as {name}="):
            fj.load_run(folder, **{key: part for key, part in own.items() if key != name})
    with pytest.raises(fj.InputError, match="does not fit"):
        fj.load_run(folder, **own | {"network": Torso((5,))})


def test_a_default_horizon_is_still_the_time_limit_after_loading(folder):
    train(fj.one_step_ac(), "HazardGrid", 96, grid={"episodic": [False, True]}, checkpoint=folder)
    agent, env, _ = fj.load_run(folder).member(0, episodic=True)
    assert agent.rollout_in(env) == 24


def test_a_newer_format_is_refused(folder, monkeypatch):
    train(**JOB, checkpoint=folder)
    monkeypatch.setattr(storage, "FORMAT_VERSION", 0)
    with pytest.raises(fj.InputError, match="has format 4"):
        fj.load_run(folder)


def test_a_save_that_cannot_be_read_just_now_is_not_set_aside(folder, monkeypatch):
    whole = train(**JOB, checkpoint=folder)
    before = sorted(folder.iterdir())
    for error in (
        OSError(errno.ESTALE, "Stale file handle"),
        ValueError(f"UNKNOWN: Error reading local file [os_error_code='{errno.ESTALE}']"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(ocp, "load", mock.Mock(side_effect=error))
            with pytest.raises(OSError, match=r"could not read .* Stale"):
                train(**JOB, checkpoint=folder)
    assert sorted(folder.iterdir()) == before
    assert_same(fj.load_run(folder), whole)


def test_a_signal_during_compilation_does_not_wait_for_it(folder, monkeypatch):
    released, compiled = threading.Event(), []

    def compile_slowly(lowered):
        if not compiled:
            compiled.append(False)
            time.sleep(2)  # Tracing ends meanwhile.
            os.kill(os.getpid(), signal.SIGINT)
        compiled.append(not released.wait(60))

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_slowly)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        train(**JOB, checkpoint=folder)
    signal.signal(signal.SIGINT, earlier)
    released.set()
    assert not any(compiled)


def test_an_interrupt_that_lands_in_a_finaliser_still_stops_training():
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def drop_one(_):
        Interrupted()
        time.sleep(0.5)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        train(**JOB, callback=drop_one)
    signal.signal(signal.SIGINT, earlier)


SWEEP = """
    import sys, fiac_jax as fj
    from fiac_jax.results import storage
    from fiac_jax.training import checkpoints
    checkpoints._SPACING = 1  # Half of the time goes on saving, so that kills land there too.
    write = storage.write
    storage.write = lambda *arguments: (print("saving", flush=True), write(*arguments))
    agent = fj.ppo(network=fj.MLP((8,)), rollout=8, num_envs=4,
                   reward_model=fj.RewardModel())
    fj.train(agent, fj.make_env("CartPole-v1", reward_noise=1), int(sys.argv[2]), 3, progress=False,
             grid={"lam": [0.5, 0.9]}, checkpoint=sys.argv[1], log_points=int(sys.argv[3]))
"""


@pytest.mark.slow
def test_a_sweep_killed_at_random_ends_bit_for_bit_the_same(tmp_path):
    rng, job, mid_save = random.Random(0), (60_000, 200), 0
    run_python(SWEEP, tmp_path / "whole", *job)
    for kill in range(4):
        with start_python(SWEEP, tmp_path / "killed", *job) as process:
            assert [process.stdout.readline() for _ in range(2)] == ["saving\n"] * 2
            while kill % 2 == 0 and not loading.unfinished_saves(tmp_path / "killed"):
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.3 if kill % 2 else 0.005))
            process.kill()
        mid_save += bool(loading.unfinished_saves(tmp_path / "killed"))
    run_python(SWEEP, tmp_path / "killed", *job)
    assert mid_save
    assert_same(fj.load_run(tmp_path / "killed"), fj.load_run(tmp_path / "whole"))


@pytest.mark.slow
def test_a_sweep_resumes_on_another_number_of_devices(tmp_path):
    for name, devices in (("moved", (1, 4)), ("stayed", (1, 1))):
        for steps, count in zip((128, 256), devices, strict=True):
            run_python(SWEEP, tmp_path / name, steps, 2, devices=count)
    moved, stayed = (fj.load_run(tmp_path / name) for name in ("moved", "stayed"))
    xr.testing.assert_allclose(moved.metrics, stayed.metrics, rtol=1e-3)
    assert_close(moved._models[0].params, stayed._models[0].params, 1e-3)
