"""Throughput against peers on the same work, in one run. Run nothing else meanwhile.

The library is timed through the whole of a public `train` call, with its default logging. The sides
take turns. Compilation is timed apart, and every side's own count of steps is used.
"""

import functools
import itertools
import multiprocessing
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import jax
import numpy as np
import tyro

import fiac_jax as fj
from benchmarks import direct_fiac, peers
from benchmarks.protocol import print_table
from benchmarks.study import PAPER_NETWORK
from fiac_jax.algorithms.presets import IN_TASK_UNITS

LAKE, POLE = "FrozenLake8x8-v1", "CartPole-v1"
PAPER = IN_TASK_UNITS | {
    "network": PAPER_NETWORK,
    "num_envs": 1,
    "baseline": False,
    "max_grad_norm": None,
    "learning_rate": direct_fiac.RATE,
    "critic_rate_ratio": 1,
    "lam": direct_fiac.LAM,
    "entropy": direct_fiac.ENTROPY,
}


def timed(function):
    started = time.perf_counter()
    result = function()
    return result, time.perf_counter() - started


def ours(agent, task, steps, seeds):
    """Each side compiles, and returns the seconds that took and a function that returns steps."""
    env = fj.make_env(task)

    def run(steps=steps):
        return seeds * int(fj.train(agent, env, steps, seeds, progress=False).metrics["step"][-1])

    warm_up = functools.partial(run, agent.batch_in(env))
    return timed(warm_up)[1] - timed(warm_up)[1], run


def compiled(train, seeds, count):
    keys = jax.random.split(jax.random.key(0), seeds)
    program, seconds = timed(lambda: train.lower(keys).compile())
    return seconds, lambda: int(count(jax.block_until_ready(program(keys))))


def peer_ppo(make, agent, task, steps, seeds, **options):
    return compiled(make(task, agent, steps, **options), seeds, lambda result: result[-1].sum())


def direct(agent, task, steps, seeds):
    train = direct_fiac.make(task, agent.rollout, steps // agent.rollout)
    return compiled(train, seeds, lambda result: result[-1].size * agent.rollout)


@functools.cache
def _sharded_rejax(*work):
    return peer_ppo(peers.rejax_train, *work, sharded=True)


def _in_worker(work, run):
    seconds, train = _sharded_rejax(*work)
    return train() if run else seconds


def sharded_rejax(*work):
    """It needs two CPU devices, which only a process of its own can be given."""
    os.environ["JAX_NUM_CPU_DEVICES"] = "2"  # This process has read its settings already.
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    _, task, steps, seeds = work
    ask = functools.partial(worker.submit, _in_worker, (peers.plain_ppo(), task, steps, seeds))
    return ask(False).result(), lambda: ask(True).result()


def numpy_loop(agent, task, steps, seeds):
    """One seed of the lesson's learner in plain NumPy."""
    successor, reward, ends = (table[..., 0] for table in fj.make_env(task).outcomes[1:])

    def run():
        rng, logits, values, cell, t = np.random.default_rng(0), np.zeros((9, 4)), np.zeros(9), 0, 0
        for _ in range(steps):
            probs = np.exp(logits[cell] - logits[cell].max())
            probs /= probs.sum()
            move = cell, min(probs.cumsum().searchsorted(rng.random()), 3)
            delta = reward[move] + 0.9 * (not ends[move]) * values[successor[move]] - values[cell]
            logits[cell] -= 0.1 * 0.9**t * delta * probs
            logits[move] += 0.1 * 0.9**t * delta
            values[cell] += 0.2 * delta
            cell, t = (0, 0) if ends[move] or t == 23 else (successor[move], t + 1)
        return steps

    return 0.0, run


def products(*widths):
    """The floating-point operations of one forward pass through dense layers."""
    return 2 * sum(a * b for a, b in itertools.pairwise(widths))


def workloads():
    """Each has a name, (agent, task, steps, seeds), the other sides, and its own flops a step."""
    rejax = {"rejax": functools.partial(peer_ppo, peers.rejax_train)}
    ajax = {"ajax-rl": functools.partial(peer_ppo, peers.ajax_train)} if find_spec("ajax") else {}
    by_hand = {"rejax on two devices": sharded_rejax} if jax.default_backend() == "cpu" else {}
    pole = products(4, 64, 64, 2) + products(4, 64, 64, 1)
    lake = (products(32, 64, 64, 4) + products(32, 64, 64, 1)) * 64 / 2048
    ppo = peers.plain_ppo
    yield "PPO, CartPole", (ppo(), POLE, 102_400, 32), rejax | ajax | by_hand, 13 * pole
    yield "PPO, FrozenLake", (ppo(num_envs=16), LAKE, 102_400, 32), rejax, 49 * lake
    for name, task, rollout, of_state in (
        ("FrozenLake", LAKE, 200, 7 * products(32, 256, 256, 256) * 64 / 200),
        ("CartPole", POLE, 500, 7 * products(4, 256, 256, 256)),
    ):
        fiac = fj.fiac(rollout=rollout, embed=32, **PAPER)
        flops = of_state + 3 * products(21 * 32, 256, 256, 256)
        yield f"FIAC, {name}", (fiac, task, 40_000, 10), {"direct": direct}, flops
        window_critic = {"fiac": lambda _, *work, fiac=fiac: ours(fiac, *work)}
        factored = fj.factored_fiac(rollout=rollout, **PAPER)
        yield f"factored_fiac, {name}", (factored, task, 40_000, 10), window_critic, of_state
    yield "one_step_ac", (fj.one_step_ac(), "HazardGrid", 100_000, 1024), {"NumPy": numpy_loop}, 0


def matrix_product_peak():
    x = jax.random.normal(jax.random.key(0), (2048, 2048))
    square = jax.jit(lambda x: x @ x)
    return 2 * 2048**3 / min(timed(lambda: square(x).block_until_ready())[1] for _ in range(10))


def compare(name, work, others, flops, peak, repeats):
    jax.clear_caches()
    sides = {label: side(*work) for label, side in ({"fiac_jax": ours} | others).items()}
    rates = {label: [] for label in sides}
    for _, (label, (_, run)) in itertools.product(range(repeats), sides.items()):
        steps, seconds = timed(run)
        rates[label].append(steps / seconds)
    own = np.median(rates["fiac_jax"])
    for label, measured in rates.items():
        low, median, high = np.quantile(measured, [0, 0.5, 1]) / 1e3
        row = [f"{median:,.0f}k ({low:,.0f}–{high:,.0f})", f"{sides[label][0]:.1f}"]
        if label == "fiac_jax":
            yield [name, work[-1], label, *row, "", f"{own * flops / peak:.0%}" * bool(flops)]
        else:
            yield ["", "", label, *row, f"{own / 1e3 / median:.2f}×", ""]


def main(only: str = "", seeds: int | None = None, repeats: int = 3):
    """Print a table of medians and ranges.

    Args:
        only: a regular expression that picks workloads by name.
        seeds: in place of each workload's own number of seeds.
        repeats: how many turns each side takes.
    """
    jax.config.update("jax_enable_compilation_cache", False)
    peak = matrix_product_peak()
    device = jax.devices()[0].device_kind
    print(f"{device}, JAX {jax.__version__}: matrix products peak at {peak / 1e9:.0f} GFLOP/s")
    print(
        "On every side, episodic is off; baseline is on for PPO and one_step_ac, and otherwise off."
    )
    header = ["workload", "seeds", "side", "steps/s", "compile (s)", "ours ÷ theirs", "of peak"]
    for name, work, others, flops in workloads():
        if seeds:
            work = (*work[:-1], seeds)
            others = {label: side for label, side in others.items() if side is not sharded_rejax}
        if re.search(only, name):
            print_table(header, compare(name, work, others, flops, peak, repeats))


if __name__ == "__main__":
    tyro.cli(main)
