"""Tasks from the suites, by name or from an instance."""

import functools
from collections.abc import Hashable
from typing import Any

from fiac_envs import catalogue, checks
from fiac_envs.adapters.own import OwnTask
from fiac_envs.checks import InputError


def suite_task(suite: str, source: Any, **settings: Any) -> OwnTask:
    if not isinstance(source, str):
        for name in settings.keys() - {"time_limit"}:
            raise InputError(f"{name} cannot be set on an instance: pass the environment's name")
        return OwnTask(catalogue.bridge(suite)(source), **settings)
    is_hashable = all(isinstance(value, Hashable) for value in settings.values())
    return (_named if is_hashable else _named.__wrapped__)(suite, source, **settings)


@functools.lru_cache(typed=True)  # Environments compare by identity, so a copy would recompile.
def _named(suite: str, source: str, **settings: Any) -> OwnTask:
    kind, name = catalogue.bridge(suite), source.partition("::")[2]
    keywords = kind.keywords(name)
    for keyword in settings:
        checks.known(f"setting of {name}", keyword, [*keywords, "time_limit"])
    limit = {key: checks.time_limit(x) for key, x in settings.items() if key == "time_limit"}
    if not ("time_limit" in keywords and limit.get("time_limit")):
        settings.pop("time_limit", None)
    try:
        bridge = kind.load(name, **settings)
        bridge.name, bridge.is_built_in = name, True
        return OwnTask(bridge, **limit).replace(settings=keywords)
    except (AssertionError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{suite} cannot build {name}: {checks.short(error, 300)}") from error
