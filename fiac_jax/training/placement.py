"""How members are split into blocks, to keep cores and devices busy and to fit the memory."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.extend.core import jaxprs_in_params

from fiac_envs.checks import InputError
from fiac_jax.training import machine

# On a CPU, a block is fastest while its arrays stay in cache.
_CPU_BLOCK_BYTES = 24 * 2**20
# An update holds about this many arrays as large as its largest.
_LIVE_ARRAYS = 8


class Footprint(NamedTuple):
    """The bytes that one member needs."""

    state: int  # at all times
    working: int  # in addition, during an update
    reports: int = 0  # for its log, and for what each call of the program returns


class Layout(NamedTuple):
    members: np.ndarray  # [blocks, block size]: this process's, and then some padding
    share: int  # how many members each process has
    resident: bool  # whether all blocks stay on their devices between turns


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def is_first_process() -> bool:
    return jax.process_index() == 0


def is_only_process() -> bool:
    return jax.process_count() == 1


def threads() -> list[jax.Device]:
    """The device of each thread. One program leaves CPU cores idle, so each core gets a thread."""
    devices = jax.local_devices()
    count = max(machine.cores(), len(devices)) if on_cpu() else len(devices)
    return [devices[thread % len(devices)] for thread in range(count)]


def footprint(state: Any, update: Any, reports: int) -> Footprint:
    """Estimate a member's needs from the shapes of its state and the jaxpr of its update."""
    state_bytes = size_in_bytes(state)
    working = 2 * state_bytes + _LIVE_ARRAYS * max(_array_sizes(update))
    return Footprint(state_bytes, working, reports)


def check_fits(footprints: list[Footprint], counts: list[int]) -> None:
    """Refuse groups of `counts` members that cannot fit, however they are split."""
    groups = list(zip(footprints, counts, strict=True))
    # Gathering the results copies about half of the state.
    held = sum((1.5 * size.state + size.reports) * count for size, count in groups)
    working = max(size.working for size in footprints)
    at_once = min(len(threads()), math.ceil(sum(counts) / jax.process_count()))
    needs = [(held + working * at_once * on_cpu(), machine.free_bytes(), "memory")]
    if not on_cpu():
        needs.append((working, _device_bytes(), "device memory"))
    for needed, available, kind in needs:
        if needed > available:
            raise InputError(
                f"this run needs about {needed / 1e9:,.2f} GB of {kind}, and "
                f"{available / 1e9:,.2f} GB is free: {sum(counts):,} members and their logs hold "
                f"{held / 1e9:,.2f} GB, and one update takes {working / 1e9:,.2f} GB. "
                "Use fewer seeds, settings or log points, or a smaller network or batch"
            )


def layout(count: int, size: Footprint, groups: int) -> Layout:
    """Split `count` members evenly over the processes, and this one's into equal blocks."""
    workers, share = len(threads()), math.ceil(count / jax.process_count())
    resident = True
    if on_cpu():
        widest = _CPU_BLOCK_BYTES // size.working
    else:
        widest = _device_bytes() // groups // sum(size)
        resident = share <= workers * widest
    turns = math.ceil(share / (workers * max(widest, 1)))
    width = math.ceil(share / (turns * workers))
    blocks = jax.process_index() * share + np.arange(math.ceil(share / width) * width)
    return Layout(np.minimum(blocks, count - 1).reshape(-1, width), share, resident)


def from_all_processes(local: Any) -> Any:
    """Concatenate every process's arrays along their leading axis."""
    return local if is_only_process() else multihost_utils.process_allgather(local, tiled=True)


def largest_anywhere(*local: float) -> list[float]:
    """Each number's maximum over the processes, so that they all take the same decision."""
    return from_all_processes(np.array([local], np.float32)).max(axis=0).tolist()


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Wait for every process after the block. If one raised, all do, and none is left waiting."""
    try:
        yield
    except Exception:
        largest_anywhere(True)
        raise
    if largest_anywhere(False)[0]:
        raise InputError("another process stopped this run; its error names the cause")


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _device_bytes() -> int:
    stats = jax.local_devices()[0].memory_stats()
    if not stats:  # Some allocators keep no count.
        return machine.free_bytes()
    return int(0.8 * (stats["bytes_limit"] - stats["bytes_in_use"]))


def _array_sizes(jaxpr: Any) -> Iterator[int]:
    for equation in jaxpr.eqns:
        yield from (
            size_in_bytes(out.aval) for out in equation.outvars if hasattr(out.aval, "shape")
        )
        for inner in jaxprs_in_params(equation.params):
            yield from _array_sizes(inner)
