"""`fiac envs`."""

import contextlib
import sys
import warnings
from dataclasses import dataclass
from typing import Annotated

from tyro.conf import Positional, arg

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.cli.output import say, show_table

_HEADER = ("name", "observations", "actions", "time limit")


@dataclass(kw_only=True)
class Envs:
    """List the suites that are installed, and the environments that --env can name."""

    matching: Annotated[Positional[str | None], arg(metavar="TEXT")] = None
    """Show the spaces of each environment with this in its name, such as brax or lunar."""

    def run(self) -> None:
        from fiac_envs import catalogue

        text = (self.matching or "").lower()
        suites = [x for x in catalogue.SUITES if text and text.partition("::")[0] in x]
        if len(suites) == 1 and text.partition("::")[0] in (*suites, *catalogue.EXTRAS.values()):
            text = text.partition("::")[2]
        else:
            suites = list(filter(catalogue.is_installed, catalogue.SUITES))
        with contextlib.redirect_stdout(sys.stderr):  # Some suites print as they load.
            names = {x: [y for y in catalogue.names(x) if text in y.lower()] for x in suites}
        if not any(names.values()):
            raise InputError(f"no environment of an installed suite has {text!r} in its name")
        for suite in filter(names.get, names):
            if self.matching or suite not in catalogue.EXTRAS:
                show_table(suite, _HEADER, map(_row, names[suite]), justify="left")
            else:  # Building all of these would take minutes.
                say(f"{suite} (`fiac envs {suite}` shows their spaces)")
                say("".join(f" {name}\n" for name in names[suite]))
        if not self.matching:
            rows = [
                (x, f"installed, {len(names[x])} environments")
                if x in names
                else (x, f"not installed: {catalogue.install_command(x)}")
                for x in catalogue.SUITES
            ]
            show_table("suites", ("suite", "status"), rows, justify="left")
            say("For your own environment, give --env package.module:name.")


def _row(name: str) -> tuple[str, str, str, int | None]:
    from fiac_envs import catalogue
    from fiac_envs.make import build

    if catalogue.needs_files(name):
        return name, "not shown: it first downloads or renders files", "", None
    try:
        with warnings.catch_warnings(record=True), contextlib.redirect_stdout(sys.stderr):
            env = build(name)
    except Exception as error:  # One environment that cannot be built must not end the list.
        return name, checks.short(error, 150).split(": ", 1)[-1], "", None
    actions = checks.short(env.action_space, 50) + ", masked" * env.is_masked
    return name, checks.short(env.observation_space, 70), actions, env.time_limit
