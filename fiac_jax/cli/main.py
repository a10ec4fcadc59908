"""The entry point. Commands import JAX only when they run, so `--help` is instant."""

import io
import os
import sys
from collections.abc import Sequence
from typing import Any

import platformdirs
import tyro

from fiac_envs.checks import InputError
from fiac_jax.cli.audit import Audit
from fiac_jax.cli.bench import Bench
from fiac_jax.cli.envs import Envs
from fiac_jax.cli.eval import Eval
from fiac_jax.cli.lesson import Lesson
from fiac_jax.cli.options import Writes
from fiac_jax.cli.training import Compare, Train
from fiac_jax.training.interrupts import interruptible


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As standard error does.
    commands: Any = Compare | Train | Eval | Audit | Lesson | Bench | Envs
    command = tyro.cli(
        commands,
        prog="fiac",
        description="Train, compare and audit actor-critic agents.",
        args=arguments,
        config=(tyro.conf.FlagCreatePairsOff,),
    )
    if isinstance(command, Writes):
        command.typed = tuple(sys.argv[1:] if arguments is None else arguments)
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", platformdirs.user_cache_dir("fiac_jax"))
    try:
        with interruptible():
            command.run()
    except (InputError, OSError) as error:
        print(f"fiac: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt as stop:
        print(f"fiac: stopped{': ' * bool(stop.args)}{stop}", file=sys.stderr, flush=True)
        # A process that ends in the usual way first waits for any compilation.
        (os._exit if arguments is None else sys.exit)(130)
