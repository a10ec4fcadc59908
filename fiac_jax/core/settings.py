"""Settings: each is declared once, as a field of the part that it belongs to.

Keywords, grids, `--set`, saves and the manual's table all follow from the fields, those of a
user's own part included.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import struct

from fiac_envs import checks
from fiac_envs.checks import InputError

Check = Callable[[str, Any], Any]
Path = tuple[str, ...]

non_negative: Check = functools.partial(checks.number, low=0)
fraction: Check = functools.partial(checks.number, low=0, high=1)


def setting(default: Any, check: Check, doc: str, static: bool = False) -> Any:
    """Declare a field. A static one changes the compiled program; the others are just inputs."""
    return struct.field(
        pytree_node=not static, default=default, metadata={"check": check, "doc": doc}
    )


def internal(default: Any) -> Any:
    """Declare a field that is not a setting."""
    return struct.field(pytree_node=False, default=default, metadata={"internal": True})


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def instance(kind: Any, description: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kind) or isinstance(value, type):
            raise InputError(f"{name} must be {description}, not {checks.short(value)}")
        return value

    return check


def fields_of(part: Any) -> dict[str, dataclasses.Field]:
    """The settings that `part` itself holds. Every Flax module has a `parent` and a `name`."""
    if not dataclasses.is_dataclass(part) or isinstance(part, type):
        return {}
    return {
        field.name: field
        for field in dataclasses.fields(part)
        if field.init and field.name not in ("parent", "name") and "internal" not in field.metadata
    }


def values_of(part: Any) -> dict[str, Any]:
    return {name: getattr(part, name) for name in fields_of(part)}


def paths_in(part: Any) -> Iterator[Path]:
    """The path of every setting in `part`, and in the parts inside it."""
    for name, value in values_of(part).items():
        yield (name,)
        yield from ((name, *inner) for inner in paths_in(value))


def changed(part: Any, changes: dict[Path, Any]) -> Any:
    """A copy of `part` with new values at some paths, and with all of its settings checked."""
    values = {}
    for name, field in fields_of(part).items():
        earlier = getattr(part, name)
        value = changes.get((name,), earlier)
        inner = {path[1:]: x for path, x in changes.items() if path[0] == name and path[1:]}
        if inner or any("check" in x.metadata for x in fields_of(value).values()):
            value = changed(value, inner)
        is_batched = isinstance(value, jax.core.Tracer) or (
            isinstance(value, jax.Array | np.ndarray) and value.ndim
        )
        check = field.metadata.get("check") or _check_like(earlier)
        values[name] = value if is_batched else check(name, value)
    return dataclasses.replace(part, **values)


def _check_like(earlier: Any) -> Check:
    """A field of a user's part keeps its kind."""
    if isinstance(earlier, bool):
        return checks.flag
    if isinstance(earlier, float):
        return lambda name, value: value if value is earlier else checks.number(name, value)
    return lambda _, value: value
