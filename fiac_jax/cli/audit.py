"""`fiac audit`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from fiac_envs.checks import InputError, known
from fiac_jax.cli.options import Assignments, Count, Task, assignments
from fiac_jax.cli.output import say, show_table


@dataclass(kw_only=True)
class Audit(Task):
    """Check a critic, and the gradient it gives, against exact dynamic programming."""

    saved_run: Annotated[Positional[Path | None], arg(metavar="RUN")] = None
    """A run saved by `fiac train`. Without one, --agent is first trained on --env."""
    seed: int | None = None
    """Which seed to audit. By default, the run's first."""
    at: Assignments = ()
    """Which point of the saved run's grid to audit. By default, the best."""
    episodes: Count = 8192
    """Whole episodes to sample at frozen parameters."""
    agent: str = "fiac"
    """The preset to train, if there is no saved run."""
    steps: Count = 1_000_000
    """Simulated steps to train for, if there is no saved run."""

    def run(self) -> None:
        output = self.output("audit.json", "audit.png")
        from fiac_envs.finite.exact import require_finite
        from fiac_jax.auditing.audit import audit, episodes_per_batch
        from fiac_jax.training.loading import load_run
        from fiac_jax.training.train import train

        episodes_per_batch(self.episodes)
        at = assignments(self.at)
        if self.saved_run is None:
            if at:
                raise InputError("--at picks a point of a saved run, and none was given")
            (agent,), env = self.build(self.agent)
            run = train(agent, require_finite(env, "an audit"), self.steps, [self.seed or 0])
        else:
            source = self.source()
            own = {} if isinstance(source, str) else {"env": source}  # A save holds no code.
            for option in {"env", "reward_noise", "set", "agent", "steps"} - own.keys():
                if getattr(self, option) != getattr(Audit, option):
                    raise InputError(f"--{option.replace('_', '-')} cannot change a saved run")
            inside = self.saved_run / "run"
            run = load_run(inside if inside.is_dir() else self.saved_run, **own)
        for name in at:
            known("setting of the grid", name, run.grid)
        point = (run.best() if run.grid else {}) | at
        seed = run.seeds[0] if self.seed is None else self.seed
        found = audit(run, seed, episodes=self.episodes, **point)
        output.write_json(
            "audit.json", {"seed": seed, "at": point, "verdict": found.verdict, **vars(found)}
        )
        found.plot().savefig(output.path("audit.png"))
        critic, gradient = found.critic, found.gradient
        member = ", ".join(f"{name} {value}" for name, value in {"seed": seed, **point}.items())
        show_table(
            f"{found.label}, {member}: {found.episodes:,} episodes at frozen parameters",
            ["quantity", "value ± standard error"],
            [
                (f"critic: RMS error against the exact {critic.kind}", critic.error),
                ("critic: mean signed error", critic.mean_error),
                ("critic: RMS gap due to the horizon", critic.horizon_gap),
                ("gradient: squared norm of the exact one", gradient.squared_norm),
                ("gradient: squared bias", gradient.squared_bias),
                ("  from the critic", gradient.critic_squared_bias),
                ("  from the time limit (exact)", gradient.time_limit_squared_bias),
                ("  from dropping γᵗ (exact)", gradient.discount_squared_bias),
                ("gradient: variance of one episode", gradient.variance),
                ("gradient: cosine with the exact one", gradient.cosine),
                ("gradient: signal-to-noise of one episode", gradient.signal_to_noise),
            ],
        )
        say(found.verdict + "\n")
        output.finish()
