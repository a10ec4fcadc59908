"""The cores and the memory that this process may use, in a container or a SLURM job too."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cores() -> int:
    process = psutil.Process()
    limits = [len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()]
    limits.append(_slurm("CPUS_PER_TASK"))
    for folder in _cgroups("cpu"):
        share = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(share) == 2:
            limits.append(math.ceil(share[0] / share[1]))
    return min(filter(None, limits), default=1)


def free_bytes() -> int:
    limits = [psutil.virtual_memory().available]
    cpus = _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE") or 1
    if megabytes := _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * cpus:
        limits.append(megabytes * 2**20 - psutil.Process().memory_info().rss)
    for folder in _cgroups("memory"):
        if limit := _numbers(folder, "memory.max", "memory.limit_in_bytes"):
            # Cached files count as used, but give way.
            used = dict(map(str.split, _text(folder / "memory.stat").splitlines()))
            limits.append(limit[0] - int(used.get("anon") or used.get("total_rss") or 0))
    return max(min(limits), 0)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, in version 1 or 2."""
    for line in _text(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / group for group in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in those of the files that exist. No limit reads "max" or −1, which are none."""
    return [int(word) for name in names for word in _text(folder / name).split() if word.isdigit()]


def _text(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""


def _slurm(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdigit() else 0
