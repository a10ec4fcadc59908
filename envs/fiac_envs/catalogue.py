"""The environments that can be named. A suite is imported only when it is asked for."""

import importlib
import importlib.util
import re
from typing import Any

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.finite import tasks

# Each suite's package, which is also the prefix of its names, and the extra that installs it.
EXTRAS = {
    "brax": "brax",
    "jumanji": "jumanji",
    "navix": "navix",
    "craftax": "craftax",
    "mujoco_playground": "playground",
}
SUITES = ("built-in", "gymnax", "gymnasium", *EXTRAS)


def is_installed(suite: str) -> bool:
    return suite not in EXTRAS or importlib.util.find_spec(suite) is not None


def install_command(suite: str) -> str:
    return f'pip install ".[{EXTRAS[suite]}]"'


def bridge(suite: str) -> Any:
    """The `Bridge` class of one of the `EXTRAS`."""
    try:
        return importlib.import_module(f"fiac_envs.suites.{EXTRAS[suite]}").Suite
    except ImportError as error:
        raise InputError(
            f"{suite} is not installed in full ({checks.short(error, 80)}): "
            f"in fiac_jax's folder, run {install_command(suite)}"
        ) from error


def names(suite: str) -> list[str]:
    """A suite's environments, as `make_env` knows them."""
    if suite == "built-in":
        return list(tasks.NAMES)
    if suite == "gymnax":
        return list(importlib.import_module("gymnax").registered_envs)
    own = importlib.import_module(suite).registry if suite == "gymnasium" else bridge(suite).names()
    return [f"{suite}::{name}" for name in own]


def needs_files(name: str) -> bool:
    """Whether an environment first downloads or renders files, which can take minutes."""
    suite, _, own = name.partition("::")
    return bridge(suite).needs_files(own) if suite in EXTRAS else name.startswith("MNISTBandit")


def canonical(name: str) -> str:
    """A name in any case. After a suite's, the version and navix's prefix may be left out."""
    prefix, has_suite, own = name.rpartition("::")
    if not has_suite:
        return _without_suite(name)
    suite = suite_named(prefix)
    known = {x.rpartition("::")[2]: x for x in names(suite)}
    short = re.compile(rf"(navix-)?{re.escape(own)}(-v\d+)?", re.IGNORECASE)
    newest = max(filter(short.fullmatch, known), key=lambda x: (len(x), x), default=own)
    try:
        return known[
            checks.known(f"environment of {suite}", own if own in known else newest, known)
        ]
    except InputError as error:
        raise InputError(f"{error} (if a package registers it, import that first)") from None


def suite_named(word: str) -> str:
    by_extra = {extra: suite for suite, extra in EXTRAS.items()}
    return checks.named("suite", by_extra.get(word.lower(), word), SUITES)


def suite_of(source: Any) -> str | None:
    """The suite among the `EXTRAS` that a canonical name or an instance is from."""
    if isinstance(source, str):
        packages = [source.partition("::")[0]]
    else:
        packages = [kind.__module__.partition(".")[0] for kind in type(source).__mro__]
    return next((package for package in packages if package in EXTRAS), None)


def registered(name: Any) -> Any:
    """Import the module in `gymnasium::module:Id`, which registers the id, and leave it out."""
    found = isinstance(name, str) and re.fullmatch(r"(?i)(gymnasium::)([\w.]+):(.+)", name)
    if not found:
        return name
    try:
        importlib.import_module(found[2])
    except ImportError as error:
        raise InputError(f"cannot import {found[2]}: {error}") from error
    return found[1] + found[3]


def _without_suite(name: str) -> str:
    known: list[str] = []
    for suite in ("built-in", "gymnax", "gymnasium"):  # gymnax is slow to import, and starts JAX.
        for full in names(suite):
            if full.rpartition("::")[2].lower() == name.lower():
                return full
        known += names(suite) if suite != "gymnasium" else []
    try:
        return checks.known("environment", name, known)
    except InputError as error:
        raise InputError(f"{error} (`fiac envs` lists other suites, such as brax::ant)") from None
