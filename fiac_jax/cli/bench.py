"""`fiac bench`."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Any

from tyro.conf import arg

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.cli.options import Count, Repeatable, Task, joined
from fiac_jax.cli.output import show_table

_PANELS = {
    "steps_per_second": "Steps per second, all seeds together",
    "compile_s": "Compile time (s)",
    "peak_memory_mb": "Peak memory (MB)",
}


@dataclass(kw_only=True)
class Bench(Task):
    """Measure steps/s, compile time and peak memory on this machine, by number of seeds."""

    agent: str = "fiac"
    """The preset to time."""
    seeds: Annotated[Repeatable[Count], arg(metavar="COUNT ...")] = ()
    """The numbers of seeds to try: by default 1, 8 and 64."""
    seconds: float = 3.0
    """About how long to train for, each time."""

    def run(self) -> None:
        output = self.output("bench.json", "bench")
        checks.number("seconds", self.seconds, 0, 3600)
        counts = sorted(
            {checks.integer("seeds", count) for count in joined(self.seeds, (1, 8, 64))}
        )
        if not counts:
            raise InputError("--seeds needs at least one number")
        # A new process for each count, so that it compiles from cold and has its own peak.
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
        ) as pool:
            rows = [pool.submit(self.measure, count).result() for count in counts]
        title = f"{self.agent} on {self.env}, {rows[0]['hardware']}"
        task = {"agent": self.agent, "env": self.env, "set": joined(self.set)}
        output.write_json("bench.json", {**task, "rows": rows})
        output.write_figure("bench", _plot(title, rows))
        show_table(
            title,
            ["seeds", "steps/s", "compile (s)", "peak memory (MB)"],
            ([row["seeds"], *(f"{row[name]:,}" for name in _PANELS)] for row in rows),
        )
        output.finish()

    def measure(self, seeds: int) -> dict[str, Any]:
        import resource

        import jax

        from fiac_jax.training.machine import cores
        from fiac_jax.training.train import train

        jax.config.update("jax_enable_compilation_cache", False)
        (agent,), env = self.build(self.env, self.agent)
        steps = agent.batch_in(env)
        run = train(agent, env, steps, seeds, progress=False)
        compile_s = run.timing.compile_s
        while run.timing.train_s < self.seconds / 2:
            steps = int(steps * min(self.seconds / run.timing.train_s, 100))
            del run  # Its models would count towards the peak.
            run = train(agent, env, steps, seeds, progress=False)
        device = jax.local_devices()[0]
        unit = 1 if sys.platform == "darwin" else 1024
        host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        peak = (device.memory_stats() or {}).get("peak_bytes_in_use", host_peak)
        kind = f"{cores()} CPU cores" if device.platform == "cpu" else device.device_kind
        return {
            "seeds": seeds,
            "steps_per_seed": int(run.metrics["step"][-1]),
            "steps_per_second": round(run.steps_per_second),
            "compile_s": round(compile_s, 1),
            "peak_memory_mb": round(peak / 1e6),
            "hardware": f"{kind}, JAX {jax.__version__}",
        }


def _plot(title: str, rows: list[dict[str, Any]]) -> Any:
    from matplotlib.ticker import EngFormatter

    from fiac_jax.results.style import COLOURS, Figure, plain, tidy

    figure = Figure(width=11, height=3.8)
    figure.suptitle(plain(title))
    seeds = [row["seeds"] for row in rows]
    for axes, (name, label) in zip(figure.subplots(1, 3), _PANELS.items(), strict=True):
        values = [row[name] for row in rows]
        axes.plot(seeds, values, "o-", color=COLOURS[0])
        axes.set(xscale="log", ylim=(0, 1.1 * max(values)))
        axes.set_xticks(seeds, map(str, seeds))
        axes.minorticks_off()
        if name == "steps_per_second":
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        tidy(axes, "Seeds", label)
    return figure
