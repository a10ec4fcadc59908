import functools
import json
import socket

import jax
import numpy as np
import pytest
import xarray as xr

import fiac_jax as fj
from fiac_jax.core.keys import SHARDABLE
from tests.helpers import assert_close, output_of, run_python, start_python

FIVE_SEEDS = """
    import sys, jax, fiac_jax as fj
    if len(sys.argv) > 2:
        address = f"127.0.0.1:{sys.argv[2]}"
        jax.distributed.initialize(
            address, 2, int(sys.argv[3]), coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    agent = fj.fiac(network=fj.MLP((8,)), rollout=8, window=3)
    callback = id if jax.process_index() == 0 else None
    for steps in (128, 256):
        run = fj.train(agent, fj.make_env("HazardGrid", reward_noise=1), steps, 5,
                       checkpoint=sys.argv[1], log_points=8, progress=False, callback=callback)
    if jax.process_index() == 0:  # The other process does not join in.
        assert fj.load_run(sys.argv[1]).metrics.identical(run.metrics)
    print("result", jax.device_count(), run.metrics["critic_loss"].values.tobytes().hex())
"""


def result(stdout):
    return stdout.partition("result")[2].split()[:2]


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    printed = result(run_python(FIVE_SEEDS, folder))
    return fj.load_run(folder), printed


def assert_matches(folder, expected):
    run = fj.load_run(folder)
    xr.testing.assert_allclose(run.metrics, expected.metrics, rtol=1e-4)
    assert_close(run._models, expected._models)


@pytest.mark.slow
def test_another_process_agrees_bit_for_bit(tmp_path, on_one_device):
    assert result(run_python(FIVE_SEEDS, tmp_path)) == on_one_device[1]


@pytest.mark.slow
def test_four_devices_match_one(tmp_path, on_one_device):
    assert result(run_python(FIVE_SEEDS, tmp_path, devices=4))[0] == "4"
    assert_matches(tmp_path, on_one_device[0])


@pytest.mark.slow
def test_two_processes_match_one(tmp_path, on_one_device):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    processes = [start_python(FIVE_SEEDS, tmp_path, port, rank) for rank in range(2)]
    try:
        first, second = (result(output_of(process)) for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert first == second and first[0] == "2"
    assert_matches(tmp_path, on_one_device[0])


def test_the_shardable_generator_gives_the_bits_of_jaxs_philox():
    @functools.partial(jax.jit, static_argnums=0)
    def draws(impl):
        keys = jax.random.split(jax.random.fold_in(jax.random.key(7, impl=impl), 2**31), (2, 3))
        return jax.random.key_data(keys), jax.random.bits(keys[1, 2], (50, 3))

    jax.tree.map(np.testing.assert_array_equal, draws(SHARDABLE), draws("philox4x32"))


@pytest.mark.slow
def test_a_user_can_shard_the_update_and_gets_what_one_device_gives():
    code = """
        import jax, numpy as np, fiac_jax as fj
        agent, env = fj.ppo(network=fj.MLP((4,)), rollout=8), fj.make_env("CartPole-v1")
        mesh, seeds = jax.sharding.Mesh(np.array(jax.devices()), "seed"), jax.P("seed")
        keys = jax.random.split(jax.random.key(0), 4)
        update = jax.vmap(lambda key: fj.update(agent, env, fj.init(agent, env, key))[1].grad_norm)
        keys = jax.device_put(keys, jax.NamedSharding(mesh, seeds))
        by_hand = jax.shard_map(update, mesh=mesh, in_specs=seeds, out_specs=seeds, check_vma=False)
        print([jax.jit(x)(keys).tolist() for x in (update, by_hand)])
    """
    assert_close(*(np.array(json.loads(run_python(code, devices=n))) for n in (1, 2)))
