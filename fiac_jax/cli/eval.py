"""`fiac eval`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional, arg

from fiac_envs.checks import InputError
from fiac_jax.cli.options import Assignments, Count, chosen_point, own_env, saved_in
from fiac_jax.cli.output import say, show_table

if TYPE_CHECKING:
    from fiac_jax.results.policy import Policy


@dataclass(kw_only=True)
class Eval:
    """Play fresh episodes with a saved policy, print its scores, and record it if asked."""

    saved: Annotated[Positional[Path], arg(metavar="RUN")]
    """A run saved by `fiac train`, or a saved policy."""
    seed: int | None = None
    """Which seed's policy to play. By default, that of every seed."""
    at: Assignments = ()
    """Which point of the run's grid to take. By default, the best."""
    best: bool = False
    """Take the policy with the best evaluation in training, and not the final one."""
    episodes: Count = 100
    """How many episodes each policy plays."""
    greedy: bool = False
    """Take the likeliest action, and not a sampled one."""
    max_steps: Count | None = None
    """Cut episodes off here."""
    env: str | None = None
    """package.module:name, if it was trained in your own environment."""
    record: Annotated[Path | None, arg(metavar="FILE.gif")] = None
    """Write one episode of the first policy there."""
    overwrite: bool = False
    """Replace the file that --record names."""

    def run(self) -> None:
        from fiac_jax.results.recording import gif_path

        if self.record and gif_path(self.record).exists() and not self.overwrite:
            raise InputError(f"{self.record} exists: pass --overwrite to replace it")
        title, policies = self._policies()
        playable = {label: x for label, x in policies.items() if not x.diverged} or policies
        options: dict[str, Any] = {"greedy": self.greedy}
        options |= {} if self.max_steps is None else {"max_steps": self.max_steps}
        played = {k: x.evaluate(episodes=self.episodes, **options) for k, x in playable.items()}
        names = list(dict.fromkeys(str(name) for x in played.values() for name in x))
        rows = (
            [
                label,
                *(_mean(played[label].get(x)) if label in played else "diverged" for x in names),
            ]
            for label in policies
        )
        how = f"{self.episodes:,} {'greedy' if self.greedy else 'sampled'} episodes"
        show_table(f"{title}: the mean over {how}, ± its standard error", ["policy", *names], rows)
        if self.record:
            next(iter(playable.values())).record(self.record, **options)
            say(f"Wrote {self.record}")

    def _policies(self) -> "tuple[str, dict[str, Policy]]":
        from fiac_jax.results.plots import describe
        from fiac_jax.results.policy_loading import load_policy
        from fiac_jax.training.loading import complete_saves, load_run

        own, folder = own_env(self.env), saved_in(self.saved)
        if self.env and not own:
            raise InputError("--env cannot change a saved run: it only gives your own again")
        if not complete_saves(folder):
            if self.seed is not None or self.at or self.best:
                raise InputError(
                    f"--seed, --at and --best pick from a run, and {folder} holds none"
                )
            return str(self.saved), {"saved": load_policy(folder, **own)}
        run = load_run(folder, **own)
        point, at = chosen_point(run, self.at), "best" if self.best else "final"
        title = ", ".join(filter(None, [f"{run.agent.preset} on {run.env.name}", describe(point)]))
        seeds = run.seeds if self.seed is None else [self.seed]
        return title, {f"seed {seed}": run.policy(seed, at=at, **point) for seed in seeds}


def _mean(values: Any) -> str | None:
    if values is None:
        return None
    count = int(values.count())
    error = f" ± {float(values.std(ddof=1)) / count**0.5:.2g}" if count > 1 else ""
    return f"{float(values.mean()):z.4g}{error}"
