"""`fiac audit`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from fiac_envs.checks import InputError
from fiac_jax.cli.options import (
    Assignments,
    Count,
    Task,
    chosen_point,
    own_env,
    saved_in,
    settings_of,
)
from fiac_jax.cli.output import say, show_table


@dataclass(kw_only=True)
class Audit(Task):
    """Check a critic, and the gradient it gives, against dynamic programming or rollouts."""

    saved_run: Annotated[Positional[Path | None], arg(metavar="RUN")] = None
    """A run saved by `fiac train`. Without one, --agent is first trained on --env."""
    seed: int | None = None
    """Which seed to audit. By default, the run's first."""
    at: Assignments = ()
    """Which point of the saved run's grid to audit. By default, the best."""
    episodes: Count | None = None
    """Whole episodes to sample at frozen parameters. By default 8,192, or fewer long ones."""
    agent: str = "fiac"
    """The preset to train, if there is no saved run."""
    steps: Count = 1_000_000
    """Simulated steps to train for, if there is no saved run."""

    def run(self) -> None:
        output = self.output("audit.json", "audit")
        from fiac_jax.auditing.audit import audit, check_request
        from fiac_jax.training.loading import load_run
        from fiac_jax.training.train import train

        if self.saved_run is None:
            if self.at:
                raise InputError("--at picks a point of a saved run, and none was given")
            (agent,), env = self.build(self.env, self.agent)
            check_request(env, self.episodes)
            run = train(agent, env, self.steps, [self.seed or 0])
        else:
            own = own_env(self.env)
            for option in {"env", "reward_noise", "set", "agent", "steps"} - own.keys():
                if getattr(self, option) != getattr(Audit, option):
                    raise InputError(f"--{option.replace('_', '-')} cannot change a saved run")
            run = load_run(saved_in(self.saved_run), **own)
        point = chosen_point(run, self.at)
        seed = run.seeds[0] if self.seed is None else self.seed
        found = audit(run, seed, episodes=self.episodes, **point)
        shares = {
            "the true values' size": found.critic_shares,
            "the true gradient's norm": found.gradient_shares,
        }
        summary = {"seed": seed, "at": point, "verdict": found.verdict, "shares_of": shares}
        output.write_json("audit.json", summary | vars(found))
        output.write_figure("audit", found.plot())
        output.record["settings"] = settings_of(*run.member(seed, **point)[:2])
        say(found.verdict, wrap=False)
        member = ", ".join(f"{name} {value}" for name, value in {"seed": seed, **point}.items())
        rows = [(name, str(x), whole) for whole, some in shares.items() for name, x in some.items()]
        rows += [
            ("cosine with the true gradient", str(found.gradient.cosine), ""),
            ("signal-to-noise of one episode", str(found.gradient.signal_to_noise), ""),
        ]
        show_table(f"\n{found.label}, {member}", ["quantity", "size", "of"], rows, justify="left")
        say(found.method + "\n")
        output.finish()
